"""The whole night, from what the agents printed."""

import json
import shlex

import pytest

from tests.cli import conftest
from tests.jobs.kinds.agent.night import LIMIT, TODOS, play_night
from tests.jobs.kinds.agent.test_agents import AGENTS, RECORDED

command = conftest.command


def stand_in(agent, folder):
    """A program that takes the turn which its prompt asks for."""
    cases = []
    for number, turn in enumerate(turn for turns in TODOS.values() for turn in turns):
        recording = "429-after-work" if turn.says is LIMIT else "done"
        events = (RECORDED / f"{agent}-{recording}.jsonl").read_text()
        said = json.dumps("Wrote note.txt.\n\nDONE")
        (path := folder / f"{number}.jsonl").write_text(events.replace(said, json.dumps(turn.says)))
        cases.append(f"*{shlex.quote(turn.hears)}*) {turn.runs}; cat {path};;")
    (program := folder / "agent").write_text(
        "\n".join(["#!/bin/sh", 'case "$(cat)" in', *cases, "esac"])
    )
    program.chmod(0o755)
    return program


@pytest.mark.parametrize("agent", AGENTS)
def test_five_to_dos_on_one_repository(agent, command, repo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOCK_KEY", "make-believe")
    nowhere = 'api = { anthropic = "http://127.0.0.1:9", key_env = "MOCK_KEY" }'
    handler = f'program = "{stand_in(agent, tmp_path)}"'
    report = play_night(command, repo, agent, provider=nowhere * (agent == "dsh"), handler=handler)
    assert report["states"] == {"succeeded": 6, "failed": 1}
