"""`lowtide demo`: the real commands, run in a throwaway folder, with a word on each step."""

import os
import shlex
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from rich.text import Text

from lowtide.base.errors import LowtideError
from lowtide.cli.context import on_stop_signals
from lowtide.cli.demo import agent as demo_agent
from lowtide.cli.output import render, say
from lowtide.host.private_redis import PrivateServer, find_program
from lowtide.jobs.query.records import fetch, read_log
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.query.status import read_status
from lowtide.store import Store

_LOWTIDE = (sys.executable, "-m", "lowtide")
_PATIENCE_S = 60
_SETTINGS = """\
timezone = "UTC"
web = {{ listen = "127.0.0.1:0" }}

[providers.api]
qps = 1

[providers.llm]
concurrency = 1
default_cost = 0.40
price = {{ peak_ratio = 2 }}
peak = {{ windows = ["{peak}"] }}

[handlers.shout]
kind = "command"
provider = "api"
argv = ["tr", "a-z", "A-Z"]

[handlers.essay]
kind = "command"
provider = "llm"
argv = ["echo", "The tide goes out twice a day."]

[providers.model]
api = {{ anthropic = "{model}", key_env = "DEMO_KEY" }}
price = {{ input = 0, output = 100 }}
default_cost = 0.10
budget = {{ daily = 1.00 }}

[handlers.agent]
kind = "agent"
agent = "dsh"
program = "./make-believe-agent"
shut_off = false  # It runs no commands, and the demo must work where bubblewrap does not.
provider = "model"
park = ["budget"]

[sources.todo]
kind = "file"
path = "todo.md"
handler = "shout"
run = true
interval = "200ms"
settle = 0
"""
_DUE = ["Summarise the inbox", "Translate the release notes", "Tag the photos", "Check the links"]
_NOT_DUE = "Renew the passport due:2099-01-01"
_NEXT = """\
The server and its folder are gone. To try it for yourself, in a new folder:

    {lowtide} init      # writes lowtide.toml and todo.md
    {lowtide} up        # runs them, until Ctrl-C

Then add a line to todo.md. `lowtide --help` lists the commands."""


def demo() -> None:
    """Show the whole flow on a throwaway server. It needs no key, and spends nothing."""
    find_program()
    on_stop_signals(lambda: sys.exit(1))  # which unwinds, and so stops what was started
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lowtide-demo-")))
        fleet = _DemoFleet(folder, stack)
        for number, scene in enumerate(
            [_start, _pause, _resume, _tick, _peak, _cap, _park, _reply], 1
        ):
            render(Text(f"\n{number}. {scene.__doc__}", "bold"))
            scene(fleet)
    render(Text("\nWhat next", "bold"))
    say(_NEXT.format(lowtide=_how_to_call_lowtide()))


class _DemoFleet:
    """A folder in which lowtide runs apart from the user's own settings and server."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.server = PrivateServer(folder / ".lowtide")
        self.store = stack.enter_context(closing(Store.connect(self.server.url)))
        self.model_url = stack.enter_context(demo_agent.serve_model())
        self.job_id = ""  # the job that the next scene goes on with
        self._stack = stack
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}
        env = {k: v for k, v in os.environ.items() if not k.upper().startswith("LOWTIDE_")}
        env["TZ"] = "UTC"  # as in its settings, so that all the times it shows agree
        env |= {"DEMO_KEY": "make-believe", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        env["XDG_STATE_HOME"] = str(folder)  # so that it is never taken for the user's own fleet
        self._apart: dict[str, Any] = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL}

    def start(self, command: str) -> None:
        """Start a daemon, whose stdout and stderr go to COMMAND.out and COMMAND.log."""
        _show_command(f"lowtide {command} &")
        path = self.folder / command
        with path.with_suffix(".out").open("wb") as out, path.with_suffix(".log").open("wb") as log:
            daemon = subprocess.Popen([*_LOWTIDE, command], stdout=out, stderr=log, **self._apart)
        self._daemons[command] = daemon
        self._stack.callback(daemon.wait)
        self._stack.callback(daemon.terminate)

    def run(self, *arguments: str) -> str:
        _show_command(shlex.join(["lowtide", *arguments]))
        done = subprocess.run(
            [*_LOWTIDE, *arguments], capture_output=True, text=True, **self._apart
        )
        _show_output(done.stdout + done.stderr)
        if done.returncode:
            raise LowtideError(f"The demo stops, since `lowtide {arguments[0]}` failed.")
        return str(done.stdout)

    def read(self, name: str) -> str:
        return (self.folder / name).read_text(encoding="utf-8")

    def cat(self, name: str) -> None:
        _show_command(f"cat {name}")
        _show_output(self.read(name))

    def wait_for(self, what: str, has_happened: Callable[[], object]) -> None:
        give_up_at = time.monotonic() + _PATIENCE_S
        while not has_happened():
            has_died = any(daemon.poll() is not None for daemon in self._daemons.values())
            if has_died or time.monotonic() > give_up_at:
                logs = "".join(self.read(f"{command}.log") for command in self._daemons)
                raise LowtideError(f"The demo waited in vain for {what}. The logs say:\n{logs}")
            time.sleep(0.05)


def _start(fleet: _DemoFleet) -> None:
    """Start a private Redis, a dispatcher and two workers."""
    hour = datetime.now(UTC).replace(minute=0)
    peak = f"{hour - timedelta(hours=1):%H:%M}-{hour + timedelta(hours=3):%H:%M}"
    (fleet.folder / "lowtide.toml").write_text(_SETTINGS.format(peak=peak, model=fleet.model_url))
    agent = fleet.folder / "make-believe-agent"
    agent.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-I', demo_agent.__file__])}\n")
    agent.chmod(0o700)
    (fleet.folder / "todo.md").write_text("")
    fleet.start("up")
    fleet.wait_for("the server", lambda: "lowtide is up" in fleet.read("up.log"))
    fleet.start("worker")
    fleet.wait_for("two workers", lambda: len(read_status(fleet.store).workers) == 2)


def _pause(fleet: _DemoFleet) -> None:
    """Pause the fleet, then write some to-dos. They become jobs, and none starts."""
    fleet.run("pause", "--reason", "release freeze")
    draft = fleet.folder / "draft.md"
    draft.write_text("".join(f"- [ ] {task}\n" for task in [*_DUE, _NOT_DUE]))
    draft.replace(fleet.folder / "todo.md")
    fleet.cat("todo.md")
    fleet.wait_for("the jobs", lambda: len(list_jobs(fleet.store, "waiting")) == len(_DUE))
    fleet.run("status")


def _resume(fleet: _DemoFleet) -> None:
    """Resume. Both workers share one rate limit, qps = 1, so receipts come a second apart."""
    shown = fleet.read("up.out")
    fleet.run("resume")

    def show_new_receipts() -> bool:
        nonlocal shown
        printed = "".join(fleet.read("up.out").rpartition("\n")[:2])
        _show_output(printed.removeprefix(shown))
        shown = printed
        return all(task.upper() in shown for task in _DUE)

    fleet.wait_for("the receipts", show_new_receipts)


def _tick(fleet: _DemoFleet) -> None:
    """Each box is ticked, with its outcome. What is not due yet is left alone."""
    fleet.wait_for("the ticks", lambda: fleet.read("todo.md").count("[x]") == len(_DUE))
    fleet.cat("todo.md")


def _peak(fleet: _DemoFleet) -> None:
    """Another provider is in its peak hours, at twice the price. Its jobs wait, and say why."""
    job_id = fleet.run("add", "essay", "Explain the tides").strip()
    fleet.run("why", job_id)
    fleet.run("plan", "llm", "--days", "2")
    fleet.run("add", "essay", "This one is urgent", "--allow-peak", "--wait")


def _cap(fleet: _DemoFleet) -> None:
    """A make-believe agent is stuck in a loop, at 0.10 a step. Its cap stops it."""
    job_id = fleet.run("add", "agent", "Fix the flaky test", "--max-cost", "0.50").strip()
    fleet.wait_for("the cap", lambda: fetch(fleet.store, job_id).receipt)
    _show_output(read_log(fleet.store, job_id).decode())


def _park(fleet: _DemoFleet) -> None:
    """The next one uses up the day's budget halfway. It parks, and goes on once there is money."""
    fleet.job_id = fleet.run("add", "agent", "Translate 8 pages").strip()
    fleet.wait_for("the budget", lambda: fetch(fleet.store, fleet.job_id).history)
    fleet.run("why", fleet.job_id)
    raised = fleet.read("lowtide.toml").replace("daily = 1.00", "daily = 2.00")
    (fleet.folder / "lowtide.toml").write_text(raised)
    fleet.run("apply")
    fleet.wait_for("the question", lambda: fetch(fleet.store, fleet.job_id).receipt)
    _show_output(read_log(fleet.store, fleet.job_id).decode())


def _reply(fleet: _DemoFleet) -> None:
    """It has a question. The answer goes to the same session, so no step is paid twice."""
    fleet.run("reply", fleet.job_id, "Ada", "--wait")


def _show_command(line: str) -> None:
    render(Text(f"   $ {line}", "cyan"))


def _show_output(text: str) -> None:
    if text.strip():
        say(textwrap.indent(text.rstrip(), "     "))


def _how_to_call_lowtide() -> str:
    """By its whole path if it is in a virtual environment that the shell has not activated."""
    program = Path(sys.prefix, "bin", "lowtide")
    is_inactive = sys.prefix != sys.base_prefix and os.environ.get("VIRTUAL_ENV") != sys.prefix
    return shlex.quote(str(program)) if is_inactive and program.exists() else "lowtide"
