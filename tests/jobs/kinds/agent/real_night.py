"""The whole night with the real agents, against a mock model. `make test-agents` runs this."""

import json

import pytest

from tests.cli import conftest
from tests.jobs.kinds.agent import real_agents
from tests.jobs.kinds.agent.night import LIMIT, TODOS, play_night
from tests.jobs.kinds.agent.real_agents import PATIENCE_S, PRICED, _direct
from tests.support.mock_model import Refuse, Say, Shell

agent, home, model = real_agents.agent, real_agents.home, real_agents.model
command = conftest.command

pytestmark = pytest.mark.timeout(6 * PATIENCE_S)


def test_five_to_dos_on_one_repository(agent, home, model, command, repo, tmp_path, monkeypatch):
    begun = []

    def answer(request):
        """Only a session that has gone on holds both its task and a later turn's prompt."""
        heard = json.dumps(request)
        (turns,) = (turns for title, turns in TODOS.items() if title in heard)
        turn = [turn for turn in turns if turn.hears in heard][-1]
        if turn not in begun:
            begun.append(turn)
            return Shell(turn.runs)
        if turn.says is LIMIT:
            return Refuse(429, "Usage limit reached", {"Retry-After": "600"})
        return Say(turn.says)

    model.replies[:] = [answer]
    variables, args = _direct(agent, model)
    monkeypatch.chdir(tmp_path)
    for name, value in {**variables, "HOME": str(home)}.items():
        monkeypatch.setenv(name, value)
    provider, handler = PRICED, f"env = {json.dumps(list(variables))}\nargs = {json.dumps(args)}"
    if agent == "dsh":  # Its settings have the meter.
        provider += f'\napi = {{ anthropic = "{model.url}", key_env = "DEEPSEEK_API_KEY" }}'

    report = play_night(command, repo, agent, provider=provider, handler=handler)

    # Nine turns of two steps, but for the one that was refused.
    assert len(model.charges) == 17
    assert sum(job["tokens"] for job in report["latest"]) == 17 * 147
    if agent != "claude":  # which states a cost of its own
        assert report["cost"] == pytest.approx(float(model.bill))
