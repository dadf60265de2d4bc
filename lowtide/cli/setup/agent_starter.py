"""What `lowtide init --agent` writes and says."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from lowtide.base.errors import UsageError
from lowtide.cli.output import say
from lowtide.cli.setup.project_starter import project_settings
from lowtide.jobs.git.command import Git, GitError
from lowtide.jobs.git.repository import Repository
from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.policy.handlers import AgentName

AGENT_TODO = """\
# To do

Each unticked box that you add here goes to the agent once, and is paid for.
"""

_SETTINGS = """\
# lowtide's settings. After an edit, run `lowtide apply`.

{provider}
[handlers.agent]
kind = "agent"
agent = "{agent}"
{handler}
[sources.todo]
kind = "file"
path = "todo.md"
handler = "agent"
{run}

# One message each morning, with what ran and what needs you:
# [receipts]
# notify = "${{NOTIFY_URL}}"
# digest = "07:00"
"""
_DEEPSEEK = """\
[providers.deepseek]
api = "deepseek"           # every call is metered, and stops at the budget
# Dollars for a million tokens of deepseek-flash, off peak; "published" knows every model's.
price = { input = 0.15, cached = 0.003, output = 0.60 }
budget = { daily = 2.00 }
default_cost = 0.05        # reserved for each job until its real cost is known
concurrency = 2
peak = { preset = "deepseek", margin = "30m" }
"""
_ON_DEEPSEEK = """\
provider = "deepseek"
max_cost = 1.00            # for one job
park = ["hold", "budget", "peak"]    # it stops for these, and later goes on where it was
"""
# A key is never taken up unasked: it would move the bill from a subscription to the API.
_LOGIN = """\
[providers.{api}]
concurrency = 2
# The agent runs on your login, and no budget applies. To pay by the call within a budget, export
# {key}, and uncomment these:
# api = "{api}"
# price = "published"
# budget = {{ daily = 10.00 }}
# default_cost = 0.50
"""
_ON_LOGIN = """\
provider = "{api}"
subscription_share = 0.8   # the rest of your plan's limits is left to you
park = ["hold", "budget"]  # it stops for these, and later goes on where it was
"""
_REPO = """\
# Each job gets a branch of its own here, for `lowtide diff`, `keep` and `drop`.
repo = {path}
"""
_UNCONFINED = """\
{off}shut_off = false           # the agent can read your files and logins, and use the network
{off}check_unconfined = true    # and so can a `check`, which runs what the agent wrote
"""
_API_OF = {"claude": "anthropic", "codex": "openai"}


def agent_settings(agent: AgentName, run: str, repo: Path | None) -> str:
    provider, handler = _DEEPSEEK, _ON_DEEPSEEK
    if api := _API_OF.get(agent):
        provider = _LOGIN.format(api=api, key=f"{api.upper()}_API_KEY")
        handler = _ON_LOGIN.format(api=api)
    if repo:
        # JSON's escapes are TOML's too.
        handler += _REPO.format(path=json.dumps(top := str(_top_of(repo)), ensure_ascii=False))
        handler += project_settings(Repository.open(top))
    if cause := sandbox.why_agents_are_exposed():
        handler += _UNCONFINED.format(off="" if _may_run_unconfined(cause) else "# ")
    return _SETTINGS.format(agent=agent, provider=provider, handler=handler, run=run)


def next_steps(agent: AgentName) -> Iterator[str]:
    if agent == "dsh":
        yield "It may spend $2.00 a day and $1.00 a job, outside DeepSeek's peak hours."
    else:
        yield "It runs on your login, with no budget. If that is billed by the call, set one first."
    yield "Next:"
    if not shutil.which(agent):
        yield f"  Install {agent}, which is not on your PATH."
    if agent == "dsh" and not os.environ.get("DEEPSEEK_API_KEY"):
        yield "  Export DEEPSEEK_API_KEY."
    yield "  Read lowtide.toml, and run `lowtide doctor`, which tries any `setup` and `check`."
    yield "  Run `lowtide up`, or `lowtide service install` to keep it running."
    yield "  Add a line like `- [ ] Fix the typos in the README` to todo.md."
    yield "  In the morning, run `lowtide report`."


def _may_run_unconfined(cause: str) -> bool:
    say(
        f"lowtide cannot confine an agent on this host: {cause}.\n"
        "Unconfined, it can read your files and logins, and use the network."
    )
    if sys.stdin.isatty() and typer.confirm("Let it run like that?"):
        return True
    say("Its jobs will wait until that is mended, or you uncomment `shut_off = false`.")
    return False


def _top_of(repo: Path) -> Path:
    if not shutil.which("git"):
        raise UsageError("--repo needs git, which is not on your PATH. Install it.")
    try:
        top = Git(str(repo.expanduser()))("rev-parse", "--show-toplevel")
    except GitError as error:
        raise UsageError(f"--repo {repo} is no git checkout: {error}") from None
    try:
        Repository.open(top).fresh_base(None)
    except GitError as error:
        raise UsageError(f"No job could start from --repo {repo}: {error}.") from None
    return Path(top)
