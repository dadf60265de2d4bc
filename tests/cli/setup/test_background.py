"""With a temporary home, and stand-ins for the system's programs. Nothing real is installed."""

import json
import os
import plistlib
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lowtide.host import background
from lowtide.host.background import Daemon

KEY = "hush'\"$(false) `x` \\ #%\nsecond line 好"
SETTINGS = """
receipts.notify = "${NOTIFY_URL}"
providers.deepseek.api = "deepseek"
handlers.agent = { kind = "agent", agent = "codex", env = ["OWN"], timeout = "2h" }
"""
STAND_IN = """#!/bin/sh
line="${0##*/} $*"
echo "$line" >> "$HOME/calls"
case "$line" in *"${REFUSE:-print gui/*/}"* | *"print gui/"*/*) echo "Denied" >&2; exit 1; esac
"""
ANALYZE = shutil.which("systemd-analyze")


@pytest.fixture
def host(tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    for name in ("systemctl", "loginctl", "launchctl", "redis-server"):
        (programs / name).write_text(STAND_IN)
        (programs / name).chmod(0o755)
    (folder := tmp_path / 'my "50%" $tide').mkdir()
    (folder / "lowtide.toml").write_text(SETTINGS)
    monkeypatch.chdir(folder)
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    secrets = {"DEEPSEEK_API_KEY": KEY, "NOTIFY_URL": "hush-url", "OWN": "", "CODEX_HOME": "/c"}
    for name, value in {"HOME": tmp_path, "PATH": programs, "UNRELATED": "x", **secrets}.items():
        monkeypatch.setenv(name, str(value))
    # It plays Python, and prints what `up` would be started with.
    (python := programs / "python").write_text(
        f"#!{sys.executable} -S\nimport json, os, sys\n"
        "print(json.dumps([os.getcwd(), sys.argv[1:], dict(os.environ)]))"
    )
    python.chmod(0o755)
    system = SimpleNamespace(platform="linux", executable=str(python))
    monkeypatch.setattr(background, "sys", system)
    name = Daemon(folder / "lowtide.toml", folder).name
    return SimpleNamespace(
        system=system,
        folder=folder,
        name=name,
        keys=folder / ".lowtide" / "service.env",
        unit=tmp_path / ".config/systemd/user" / f"{name}.service",
        plist=tmp_path / "Library/LaunchAgents" / f"{name}.plist",
        calls=lambda: (tmp_path / "calls").read_text().splitlines(),
    )


def started_with(host):
    arguments = plistlib.loads(host.plist.read_bytes())["ProgramArguments"]
    return json.loads(subprocess.run(arguments, env={}, cwd="/", capture_output=True).stdout)


def test_a_unit_is_installed_with_lingering_and_removed(host, command):
    said = command("service", "install")
    assert host.calls()[1:] == [
        "systemctl --user daemon-reload",
        f"systemctl --user enable {host.unit.name}",
        f"systemctl --user restart {host.unit.name}",
        "loginctl --no-ask-password enable-linger",
    ]
    assert "TimeoutStopSec=infinity" in host.unit.read_text()
    assert 'my \\"50%%\\" $$tide' in host.unit.read_text()
    assert "hush" not in said + host.unit.read_text() + "".join(host.calls())
    assert host.keys.stat().st_mode & 0o777 == 0o600

    command("service", "uninstall")
    assert f"systemctl --user disable --now {host.unit.name}" in host.calls()
    assert not host.unit.exists() and not host.keys.exists()
    assert "has no service" in command("service", "uninstall")


@pytest.mark.services
def test_systemd_accepts_the_unit(host, command, tmp_path):
    command("service", "install")
    env = {"XDG_RUNTIME_DIR": str(tmp_path), "HOME": str(tmp_path)}
    done = subprocess.run([ANALYZE, "--user", "verify", host.unit], env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_keys_reach_up_whole_and_outlast_a_shell_without_them(host, command, monkeypatch):
    host.system.platform = "darwin"
    monkeypatch.setenv("EXTRA", "more")
    command("service", "install", "--env", "EXTRA")
    for name in ("DEEPSEEK_API_KEY", "EXTRA"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("OWN", "new")
    said = command("service", "install", "--slots", "9", "--listen", "127.0.0.1:9000")
    assert "logging out stops it" in said
    assert host.calls()[-1] == f"launchctl bootstrap gui/{os.getuid()} {host.plist}"
    assert b"hush" not in host.plist.read_bytes()

    folder, arguments, env = started_with(host)
    assert folder == str(host.folder)
    assert arguments[3:] == [
        *("up", "--config", f"{folder}/lowtide.toml", "--slots=9", "--listen=127.0.0.1:9000")
    ]
    wanted = {"DEEPSEEK_API_KEY": KEY, "EXTRA": "more", "OWN": "new", "CODEX_HOME": "/c"}
    assert wanted.items() <= env.items() and "UNRELATED" not in env

    command("service", "uninstall")
    assert f"launchctl bootout gui/{os.getuid()}/{host.name}" in host.calls()[-2:]
    assert not host.plist.exists() and not host.keys.exists()


def test_launchd_is_not_asked_to_stop_it_while_jobs_run(host, command, tmp_path, monkeypatch):
    host.system.platform = "darwin"
    command("service", "install")
    up = subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE)
    with (tmp_path / "bin/launchctl").open("a") as launchctl:
        launchctl.write(f'[ "$1" != kickstart ] || echo {up.pid}')
    asked_meanwhile = []

    def let_jobs_end(_):
        asked_meanwhile.append(host.calls()[-1])
        up.communicate()

    monkeypatch.setattr(background.time, "sleep", let_jobs_end)
    command("service", "uninstall")
    assert asked_meanwhile == [f"launchctl kill SIGHUP gui/{os.getuid()}/{host.name}"]
    assert "bootout" in host.calls()[-2]


def test_what_cannot_work_writes_nothing(host, command, monkeypatch):
    assert "hush" not in command("service", "install", "--env", "KEY=hush", status=2)
    assert "not an address" in command("service", "install", "--listen", "x", status=2)
    monkeypatch.setenv("REFUSE", "systemctl")
    said = command("service", "install", status=1)
    assert "failed: Denied" in said and "Log in directly" in said
    monkeypatch.delenv("DEEPSEEK_API_KEY")
    monkeypatch.delenv("NOTIFY_URL")
    assert "lack DEEPSEEK_API_KEY, NOTIFY_URL" in command("service", "install", status=2)
    assert not host.unit.exists() and not host.keys.exists()


def test_without_lingering_it_does_not_promise_the_night(host, command, monkeypatch):
    monkeypatch.setenv("REFUSE", "enable-linger")
    said = command("service", "install", status=1)
    assert "stop when you log out" in said and "sudo loginctl enable-linger" in said
    assert host.unit.exists()
