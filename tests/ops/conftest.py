from contextlib import ExitStack

import httpx
import pytest

from lowtide.jobs.policy import apply
from lowtide.settings import load_settings
from lowtide.web.server import WebServer
from tests.core.fleet import Fleet
from tests.ops.scenes import SETTINGS, TOKENS


@pytest.fixture
def fleet(store, clock):
    return Fleet(store, clock)


@pytest.fixture
def serve(tmp_path, store, monkeypatch):
    """Starts web servers in this process, on free loopback ports."""
    for name, token in TOKENS.items():
        monkeypatch.setenv(f"{name.upper()}_TOKEN", token)
    with ExitStack() as stack:

        def start(text="", store=store):
            (file := tmp_path / "lowtide.toml").write_text(text)
            settings = load_settings(file)
            if text:
                apply(store, settings.policy, by="tester")
            return stack.enter_context(WebServer(settings, store, listen="127.0.0.1:0"))

        yield start


@pytest.fixture
def web(serve):
    return serve(SETTINGS)


@pytest.fixture
def client_of(web):
    """An HTTP client with the token of that name, or with none."""
    with ExitStack() as stack:

        def connect(name=None):
            headers = {"Authorization": f"Bearer {TOKENS[name]}"} if name else {}
            client = httpx.Client(base_url=web.url, headers=headers, verify=False, timeout=30)
            return stack.enter_context(client)

        yield connect
