"""A command that does not go by the settings finds Redis without checking them."""

import pytest

from lowtide.admission.scope import Scope
from lowtide.base.errors import UsageError
from lowtide.cli.context import open_service
from lowtide.host.given import find_server
from lowtide.host.private_socket import PrivateSocket
from lowtide.host.settings import load_settings


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "shop").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWTIDE_CONFIG", "shop/lowtide.toml")
    return tmp_path / "shop/lowtide.toml"


@pytest.mark.parametrize("variable", ["", "LOWTIDE_HOME", "LOWTIDE_REDIS_URL"])
@pytest.mark.parametrize(
    "text", ["", 'home = "../data"', 'home = "~/x"', 'redis_url = "redis://a"']
)
def test_it_finds_the_server_that_the_checked_settings_name(file, monkeypatch, text, variable):
    monkeypatch.setattr(PrivateSocket, "is_listening", lambda _: True)
    monkeypatch.setattr(PrivateSocket, "url", property(lambda it: str(it.socket_path)))
    if variable:
        monkeypatch.setenv(variable, "elsewhere")
    file.write_text(text)
    assert find_server() == load_settings().server_url()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('redis_ulr = "redis://a"', "unknown setting 'redis_ulr'"),
        ('[providers.p]\nredis_url = "redis://a"', "belongs at the top"),
        ("redis_url = 6379", "redis_url: must be text"),
        ("home = []", "home: must be text"),
        ("home = ", "not valid TOML"),
    ],
)
def test_a_mistake_that_hides_the_server_is_named(file, text, words):
    file.write_text(text)
    with pytest.raises(UsageError, match=words):
        open_service()


def test_another_mistake_stops_no_pause(file, project, server):
    project.apply("[providers.p]")
    file.write_text(f'redis_url = "{server.url}"\n[providers.p]\nqsp = 1')
    service = open_service()
    service.fleet.pause(Scope.of("p"), "", None)
    assert len(service.fleet.status()[0].pauses) == 1
    with pytest.raises(UsageError, match="unknown setting 'qsp'"):
        service.jobs.submit([])
