import os
import tempfile

import pytest

from lowtide.admission.store import Store
from tests.support import Clock, Project, RedisServer


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in os.environ:
        if name.startswith("LOWTIDE_") and not name.startswith("LOWTIDE_TEST"):
            monkeypatch.delenv(name)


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


@pytest.fixture
def server(start_redis):
    return start_redis()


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
