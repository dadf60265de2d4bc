import logging
import os
import tempfile
from contextlib import ExitStack, closing
from uuid import uuid4

import httpx
import pytest
from redis.connection import AbstractConnection

from lowtide.host.settings import load_settings
from lowtide.jobs.policy.fleet import apply
from lowtide.store import Store
from lowtide.web.server import WebServer
from tests.support import Clock, Project, RedisServer
from tests.support.fleet import Fleet
from tests.support.repositories import Repo
from tests.support.scenes import SETTINGS, TOKENS
from tests.support.servers import KEEPS_DATA, SharedServer

# The tests start hundreds of processes, and each would compile the whole package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path_factory):
    # `up` notes its fleet there, and the other commands would find the developer's own.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / uuid4().hex))
    for name in os.environ:
        if name.startswith("LOWTIDE_") and not name.startswith("LOWTIDE_TEST"):
            monkeypatch.delenv(name)
    # An `up` that runs in this process silences that logger, also for the tests after it.
    monkeypatch.setattr(logging.getLogger("lowtide.worker.outcomes"), "disabled", False)
    monkeypatch.setattr(logging.getLogger("lowtide.worker"), "filters", [])
    monkeypatch.setattr("lowtide.cli.context._HEAD_START_S", 0)


@pytest.fixture
def start_redis():
    """Starts servers with the given options. pytest's own folders are too long for a socket."""
    servers = []
    with tempfile.TemporaryDirectory(prefix="lowtide-") as root:

        def start(*options):
            servers.append(RedisServer(tempfile.mkdtemp(dir=root), *options))
            return servers[-1]

        yield start
        for server in servers:
            server.kill()


@pytest.fixture(scope="session")
def _shared_server():
    with (
        tempfile.TemporaryDirectory(prefix="lowtide-") as root,
        closing(SharedServer(root)) as shared,
    ):
        yield shared


@pytest.fixture
def server(_shared_server, request):
    """It has no data, but may have scripts from earlier tests, unless the test is so marked."""
    if request.node.get_closest_marker("new_server"):
        yield request.getfixturevalue("start_redis")(*KEEPS_DATA)
        return
    with _shared_server.lent() as server:
        yield server


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def store(server, clock):
    """A real server under the test's clock."""
    store = Store.connect(server.url, clock)
    yield store
    store.close()


@pytest.fixture
def project(server, tmp_path):
    """The same server under the real clock, with a folder to run `lowtide` in."""
    project = Project(tmp_path, server.url)
    yield project
    project.close()


@pytest.fixture
def fleet(store, clock):
    return Fleet(store, clock)


@pytest.fixture
def round_trips(monkeypatch):
    """Gives how many requests to Redis an action waits for."""
    sent, send = [], AbstractConnection.send_packed_command

    def counting(connection, *args, **kwargs):
        sent.append(connection)
        send(connection, *args, **kwargs)

    def count(action):
        sent.clear()
        action()
        return len(sent)

    monkeypatch.setattr(AbstractConnection, "send_packed_command", counting)
    return count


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


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """A repository with one commit on `main`, under no git settings of this machine's."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    return Repo(tmp_path / "shop")
