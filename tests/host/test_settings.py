import os
from datetime import timedelta
from pathlib import Path

import pytest

from lowtide.base.errors import RedisUnavailable, UsageError
from lowtide.host.private_redis import PrivateServer
from lowtide.host.settings import load_settings

SETTINGS = """\
lease = "20s"  # 租约

[providers.Deep-Seek]
qps = 2
burst = 4

[handlers.report]
kind = "command"
provider = "Deep-Seek"
argv = ["cat"]

[sources.todo]
kind = "file"
path = "lists/todo.md"
handler = "report"
"""


@pytest.fixture(autouse=True)
def _alone_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("LOWTIDE_")]:
        monkeypatch.delenv(name)


def load(text):
    Path("lowtide.toml").write_text(text, encoding="utf-8")
    return load_settings()


def test_without_a_file_no_default_port_is_tried(tmp_path):
    settings = load_settings()
    assert (settings.path, settings.home) == (None, tmp_path / ".lowtide")
    with pytest.raises(RedisUnavailable, match="run `lowtide up`"):
        settings.server_url()


def test_the_private_server_is_found_unless_a_url_is_set(monkeypatch):
    server = PrivateServer(load_settings().home)
    with server.running():
        assert load_settings().server_url() == server.url
        monkeypatch.setenv("LOWTIDE_REDIS_URL", "unix:///elsewhere")
        assert load_settings().server_url() == "unix:///elsewhere"


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig"])
def test_paths_are_relative_to_the_file_however_it_is_saved(tmp_path, monkeypatch, codec):
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    (folder / "my.toml").write_text(SETTINGS, encoding=codec, newline="\r\n")
    monkeypatch.setenv("LOWTIDE_CONFIG", "elsewhere/my.toml")
    settings = load_settings()
    assert settings.policy.lease == timedelta(seconds=20)
    assert settings.dispatcher.sources["todo"].path == folder / "lists/todo.md"
    assert settings.home == folder / ".lowtide"


@pytest.mark.parametrize("codec", ["utf-16", "gb18030"])
def test_a_file_in_another_encoding_is_refused(tmp_path, codec):
    (tmp_path / "lowtide.toml").write_text(SETTINGS, encoding=codec)
    with pytest.raises(UsageError, match=r"lowtide\.toml is not text in utf-8. Save it as UTF-8\."):
        load_settings()


def test_a_named_file_must_exist():
    with pytest.raises(UsageError, match=r"gone\.toml: No such file"):
        load_settings(Path("gone.toml"))


def test_variables_override_single_keys_and_others_are_ignored(tmp_path, monkeypatch):
    for name, value in {
        "LEASE": "30",
        "HOME": "state",
        "REDIS_URL": "",
        "PROVIDERS__DEEP_SEEK__QPS": "0.5",
        "HANDLERS__REPORT__ARGV": '["wc", "-c"]',
        "SOURCES__TODO__RUN": "true",
        "REPORT": "/a/job's/report",
        "JOB_ID": "17",
    }.items():
        monkeypatch.setenv(f"LOWTIDE_{name}", value)
    settings = load(SETTINGS)
    provider = settings.policy.providers["Deep-Seek"]
    assert (provider.qps, provider.burst) == (0.5, 4)
    assert settings.policy.lease == timedelta(seconds=30)
    assert list(settings.policy.handlers["report"].argv) == ["wc", "-c"]
    assert settings.dispatcher.sources["todo"].run is True
    assert (settings.home, settings.redis_url) == (tmp_path / "state", None)


def test_a_bad_variable_is_blamed_rather_than_the_file(monkeypatch):
    monkeypatch.setenv("LOWTIDE_PROVIDERS__DEEP_SEEK__QPS", "fast")
    with pytest.raises(UsageError, match=r"^LOWTIDE_PROVIDERS__DEEP_SEEK__QPS: must be a number"):
        load(SETTINGS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[providers.", "[provider.", "unknown setting 'provider'. Did you mean 'providers'?"),
        ("burst", "brust", "providers.Deep-Seek: unknown setting 'brust'. Did you mean 'burst'?"),
        ("burst = 4", 'lease = "9s"', "'lease'. It belongs at the top of the file"),
        ('lease = "20s"', 'timezone = "CST"', 'not a time zone. Write it like "Asia/Shanghai".'),
        ('lease = "20s"', 'timezone = "Shanghai"', "Did you mean 'Asia/Shanghai'?"),
        ("burst = 4", "burst = 1.5", "providers.Deep-Seek.burst: must be a whole number."),
        ('"20s"', '"soon"', "lease: 'soon' is not a duration"),
        ('"20s"', "“20s”", "(at line 1, column 9). Replace its typographic quotes"),
        ("lists/todo", "lists\\my", "'single quotes'"),
        ('path = "lists/todo.md"', "", "sources.todo: `path` is missing."),
        ('handler = "report"', 'handler = "repot"', "no handler 'repot'. Did you mean 'report'?"),
        ("argv", 'workspace = "."\nargv', "lowtide.toml, so a job could hand itself work"),
        ("argv", 'workspace = "lists"\nargv', "todo.md, so a job could hand itself work"),
        ("argv", 'workspace = ".lowtide"\nargv', ".lowtide, so a job could hand itself work"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(UsageError) as raised:
        load(SETTINGS.replace(old, new))
    assert str(raised.value).startswith(str(tmp_path / "lowtide.toml"))
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)
