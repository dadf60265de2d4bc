"""`lowtide init`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from lowtide.base.errors import UsageError
from lowtide.cli.output import say
from lowtide.cli.setup.agent_starter import AGENT_TODO, agent_settings, next_steps
from lowtide.host.given import settings_path
from lowtide.jobs.policy.handlers import AgentName

_SETTINGS = """\
# lowtide's settings. A limit that is left out is no limit.

[providers.default]
qps = 1                    # launches a second, across all workers
concurrency = 2

# A handler is a named way to run jobs. This one is free: it answers with the job's own text.
[handlers.echo]
kind = "command"
argv = ["cat"]

[sources.todo]
kind = "file"
path = "todo.md"
handler = "echo"
{run}

# To give to-dos to an agent, off peak and within a budget, uncomment the two tables below,
# set handler = "agent" above, and export DEEPSEEK_API_KEY.

# [providers.deepseek]
# api = "deepseek"         # every call is metered, and stops at the budget
# price = {{ input = 0.15, cached = 0.003, output = 0.60 }}   # dollars for a million tokens of
#                          # deepseek-flash, off peak; "published" knows every model's
# concurrency = 2
# budget = {{ daily = 2.00 }}
# default_cost = 0.05      # reserved for each job until its real cost is known
# peak = {{ preset = "deepseek", margin = "30m" }}

# [handlers.agent]
# kind = "agent"
# agent = "dsh"            # or "claude", "codex"
# provider = "deepseek"
"""
_RUN = "run = true                 # false: only list the tasks"
_LIST = "run = false                # true: run the tasks, and tick them off"
_TODO = """\
# To do

Each box runs once, and is ticked when its job succeeds. Add lines at any time.

- [ ] Say hello
- [ ] Wait for the right day due:2099-01-01
"""


def init(
    agent: Annotated[
        AgentName | None, typer.Option(help="Give the to-dos to this agent, overnight.")
    ] = None,
    repo: Annotated[
        Path | None, typer.Option(help="The git repository on which the agent works, in branches.")
    ] = None,
) -> None:
    """Write a starter lowtide.toml and todo.md. Files that exist are kept."""
    if repo and not agent:
        raise UsageError("Say who works on the repository, like --agent dsh.")
    settings = settings_path()
    if os.path.lexists(settings):
        say(f"{settings.name} exists already, so nothing was written. Next: `lowtide up`.")
        return
    todo = settings.with_name("todo.md")
    # Somebody's real to-dos would be ticked off without being done, or be paid for unasked.
    has_own_list = os.path.lexists(todo)
    run = _LIST if has_own_list else _RUN
    _create(settings, agent_settings(agent, run, repo) if agent else _SETTINGS.format(run=run))
    if has_own_list:
        say(f"Kept your {todo.name}. Its tasks are only listed until you set run = true.")
    else:
        _create(todo, AGENT_TODO if agent else _TODO)
    if agent:
        say("\n".join(next_steps(agent)))
    else:
        say(f"Next: run `lowtide up`, and add a line like `- [ ] Try this` to {todo.name}.")


def _create(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    say(f"Wrote {path.name}.")
