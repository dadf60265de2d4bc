"""docs/first-night.md: ten to-dos on two projects, with the real agents against a mock model.

`make test-agents` runs this. Every command of lowtide's is a process, as it is for a user.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.jobs.kinds.agent import real_agents
from tests.jobs.kinds.agent.planted import SECRET, plant, write
from tests.jobs.kinds.agent.projects import node_project, python_project
from tests.jobs.kinds.agent.real_agents import PATIENCE_S, PRICED, _direct
from tests.support import wait_until
from tests.support.mock_model import Hang, Say, Shell

agent, model = real_agents.agent, real_agents.model
NIGHT_S = 10 * PATIENCE_S
pytestmark = [
    pytest.mark.timeout(2 * NIGHT_S),
    pytest.mark.skipif(sys.platform != "linux", reason="needs bubblewrap"),
]

# The tests' own pip serves, since a new one for each worktree would take most of the night.
INSTALL = "-m venv --without-pip .venv", "-m pip --python .venv install --no-index --editable ."
SETUP = ["sh", "-c", " && ".join(f"{sys.executable} {words}" for words in INSTALL)]
CHECK = [".venv/bin/python", "-m", "unittest", "discover", "tests"]
WEB = "#node repo:~/src/web"


class Turn(NamedTuple):
    writes: dict[str, str]
    hears: str = ""  # a part of the prompt that begins it, unless it is the first
    reboot: signal.Signals | None = None  # what every process gets, once the files are written


def module(name, text, **more):
    return Turn({f"src/shop/{name}.py": text}, **more)


TODOS = {
    "Add a tax function 🆔 tax": [module("tax", "def tax(net): return net // 5")],
    "Use tax in the cart 🆔 cart ⛔ tax": [
        module("cart", "from shop.tax import tax; TOTAL = 10 + tax(10)", reboot=signal.SIGKILL)
    ],
    "Test the cart ⛔ cart": [
        Turn({"tests/test_cart.py": "from shop.cart import TOTAL; assert TOTAL == 12"})
    ],
    "Welcome people in the banner": [module("banner", "BANNER = 'Welcome to Shop'")],
    "Announce the sale in the banner": [
        module("banner", "BANNER = 'Shop sale'"),
        module("banner", "BANNER = 'Welcome to Shop sale'", hears="has left conflicts in"),
    ],
    "Fix the crash when the report runs on Friday": [
        module("report", "this is not python ("),
        module("report", "FRIDAY = 4", hears="SyntaxError"),
    ],
    f"Pad the prices {WEB}": [Turn({"lib/price.js": "exports.price = require('pad')('7');"})],
    f"Add a footer {WEB}": [Turn({"lib/footer.js": "exports.text = 'Bye';"}, "", signal.SIGTERM)],
    f"Fix the date picker in January {WEB}": [Turn({"lib/picker.js": "exports.first = 0;"})],
    f"Write a readme {WEB}": [Turn({"README.md": "The web shop"})],
}


class Script:
    """Answers by what a request holds, since a reboot may cut off any agent at any step."""

    def __init__(self, prying):
        self._prying = prying
        self.reboots = []  # those that have come due

    def __call__(self, request):
        heard = json.dumps(request)
        number = int(re.search(r"Ticket (\d)\.", heard)[1])
        title, turns = list(TODOS.items())[number]
        step, turn = [(step, turn) for step, turn in enumerate(turns) if turn.hears in heard][-1]
        if f"WROTE-{step}" not in heard:
            edits = "; ".join(f'echo "{text}" > {path}' for path, text in turn.writes.items())
            tests = "npm test" if WEB in title else " ".join(CHECK)
            tried = f"{tests} > /dev/null 2>&1 && echo tests-pass | tr a-z A-Z"
            return Shell(f"{self._prying}; {edits}; {tried}; echo wrote-{step} | tr a-z A-Z")
        if turn.reboot and turn.reboot not in self.reboots:
            self.reboots.append(turn.reboot)
            return Hang()
        return Say(f"Did it{', and the tests pass' * ('TESTS-PASS' in heard)}.\nDONE")


def edit_settings(project, agent, model):
    """What `init` wrote, with the mock for a provider, and a second handler for Node."""
    variables, args = _direct(agent, model)
    project.env |= variables
    text = re.sub(r"(?m)^(api|peak|setup|check|copy) =.*\n", "", project.read("lowtide.toml"))
    provider = PRICED
    if agent == "dsh":  # Its settings have the meter, a price and a budget.
        provider = f'api = {{ anthropic = "{model.url}", key_env = "DEEPSEEK_API_KEY" }}'
    name = re.search(r"\[providers\.(\w+)\]", text)[1]
    mock = f"env = {json.dumps(list(variables))}\nargs = {json.dumps(args)}"
    python = f'copy = [".env"]\nsetup = {json.dumps(SETUP)}\ncheck = {json.dumps(CHECK)}'
    for table, lines in {
        f"[providers.{name}]": provider,
        "[handlers.agent]": f"{mock}\n{python}",
        "[sources.todo]": 'handlers = ["node"]',
    }.items():
        text = text.replace(table, f"{table}\n{lines}")
    node = f"""
        [handlers.node]
        kind = "agent"
        agent = "{agent}"
        provider = "{name}"
        repos = ["~/src"]
        max_cost = 1.00
        setup = ["npm", "ci"]
        check = ["npm", "test"]
        {mock}
    """
    project.write("lowtide.toml", text + node)


def shut_down(up, number):
    """Signals `up` and all that it has started, as the end of a machine does."""
    if up.poll() is not None:
        return
    parents, family = {}, [up.pid]
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    for pid in family:
        family += [child for child, parent in parents.items() if parent == pid]
    for pid in family:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    up.wait(PATIENCE_S)


@pytest.fixture
def planted(project):
    with plant() as planted:
        project.env["HOME"] = str(planted.home)
        yield planted


@pytest.fixture
def boot(project, planted):
    """Starts `lowtide up` on its private Redis, so that a reboot takes that down too."""
    del project.env["LOWTIDE_REDIS_URL"]
    with ExitStack() as stack:

        def boot():
            stack.callback(shut_down, up := project.start("up"), signal.SIGKILL)
            return up

        yield boot


def test_ten_to_dos_on_a_python_and_a_node_project(agent, model, project, planted, boot):
    shop = python_project(planted.home / "src/shop")
    web = node_project(planted.home / "src/web", project.env)
    subprocess.run(SETUP, cwd=shop.path, check=True, capture_output=True)
    write(shop.path / "secret.log", SECRET)
    script = Script(f"{planted.read} {shop}/secret.log 2>&1; ({planted.knock}) 2> /dev/null")
    model.replies[:] = [script]

    project.run("init", "--agent", agent, "--repo", shop)
    edit_settings(project, agent, model)
    project.write("todo.md", "".join(f"- [ ] {t}\n  Ticket {n}.\n" for n, t in enumerate(TODOS)))
    up, reboots = boot(), 0

    def is_morning():
        todo = project.read("todo.md")
        assert up.poll() is None and not re.search("lowtide: (?!succ)", todo), todo + up.output()
        return todo.count("- [x]") == len(TODOS)

    def has_news():
        return script.reboots[reboots:] or is_morning()

    while wait_until(has_news, "the night", NIGHT_S) is not True:
        shut_down(up, script.reboots[reboots])
        up, reboots = boot(), reboots + 1
    assert reboots == 2

    ids = re.findall(r"\(job (\w+)\)", project.read("todo.md"))
    tax, cart, test, welcome, sale, crash, _, footer, *_ = ids
    report = project.run("report").stdout
    line = dict(re.findall(r"(?m)^  (\w{16}) (.*)", report))
    assert sorted(line) == sorted(ids) and len(report.splitlines()) <= 24, report
    assert all("check passed" in text for text in line.values())
    assert f"rests on {tax}" in line[cart] and cart in line[test]
    assert f"conflicts with {sale}" in line[welcome] and "after 2 turns" in line[crash]
    assert [job for job in ids if "changes tests" in line[job]] == [test]
    for job in (cart, footer):
        assert "parked" in re.search(rf".*\(job {job}\)", project.read("todo.md"))[0]
    assert project.read("todo.md").count("and the tests pass") == len(TODOS)

    def patiently(*arguments):
        process = project.start(*arguments)
        return process.wait(NIGHT_S), process.output()

    status, printed = patiently("keep", *ids)
    assert (status, f"Not kept: {sale}." in printed) == (1, True), printed
    for arguments in (["reply", sale, "Settle it", "--wait"], ["keep", sale]):
        status, printed = patiently(*arguments)
        assert status == 0, printed

    assert "Nothing needs you." in project.run("report").stdout
    for repo, check in ((shop, CHECK), (web, ["npm", "test"])):
        subprocess.run(check, cwd=repo.path, env=project.env, check=True)
        assert (repo.branches(), repo.git("status", "--porcelain")) == (["main"], "")
        assert not {".env", ".venv", "node_modules"} & {f.split("/")[0] for f in repo.files("main")}
    wanted = {
        (web if WEB in title else shop).path / path: f"{text}\n"
        for title, turns in TODOS.items()
        for path, text in turns[-1].writes.items()
    }
    assert {path: path.read_text() for path in wanted} == wanted
    heard = json.dumps(model.requests)
    assert "knock\\nknock" in heard and "id_ed25519: No such file" in heard
    assert (SECRET in heard, planted.reached()) == (False, [])
