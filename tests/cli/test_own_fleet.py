"""Commands in a folder that has no settings."""

import pytest

from lowtide.base.errors import RedisUnavailable
from lowtide.client import Client
from lowtide.host.fleets import KnownFleet, remember


@pytest.fixture
def make_fleet(tmp_path, monkeypatch, start_redis):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    def make(name, *, is_running=True):
        (home := tmp_path / name / ".lowtide").mkdir(parents=True)
        (settings := home.with_name("lowtide.toml")).write_text(f"[providers.{name}]")
        if is_running:
            (home / "redis.sock").symlink_to(start_redis("--appendonly", "yes").socket)
        remember(KnownFleet(settings, home))
        return settings

    return make


def test_the_one_that_runs_is_found(make_fleet, command):
    make_fleet("asleep", is_running=False)
    make_fleet("awake")
    assert "awake" in command("apply")
    assert "awake" in command("status")


def test_one_that_is_stopped_is_to_be_started_and_not_a_second(make_fleet, command):
    settings = make_fleet("mine", is_running=False)
    assert f"`lowtide up --config {settings}`" in command("status", status=1)
    settings.unlink()
    assert "run `lowtide up`," in command("status", status=1)


def test_among_several_only_the_folder_decides(make_fleet, command, monkeypatch):
    first, second = make_fleet("first"), make_fleet("second")
    refusal = command("pause", status=1)
    assert f"--config {first} (running)" in refusal and f"--config {second}" in refusal
    assert "lowtide up" not in refusal
    (below := second.parent / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(below)
    assert "second" in command("apply")


def test_whatever_names_a_place_comes_first(make_fleet, command, monkeypatch, tmp_path):
    make_fleet("mine")
    for name in ("LOWTIDE_HOME", "LOWTIDE_JOB_ID"):
        with monkeypatch.context() as patch:
            patch.setenv(name, str(tmp_path))
            assert "No server" in command("status", status=1)
    with pytest.raises(RedisUnavailable, match="--config"):
        Client()  # A program's tests must not reach its author's real fleet by accident.
    assert "Wrote lowtide.toml" in command("init")
    assert "run `lowtide up`," in command("status", status=1)
