"""What a real agent keeps of a job goes when that is deleted."""

import re
import sqlite3
from contextlib import closing

from lowtide import Client
from tests.jobs.kinds.agent import real_agents
from tests.jobs.kinds.agent.real_agents import receipt_of
from tests.support import wait_until
from tests.support.dump import files_with
from tests.support.mock_model import Say, Shell

agent, home, model, run = real_agents.agent, real_agents.home, real_agents.model, real_agents.run
pytestmark = real_agents.pytestmark

MARKER = "Zq7marker"


def test_its_session_goes_with_its_job(run, home, project, server):
    def left():
        found = files_with(home, MARKER) | files_with(project.folder, MARKER)
        # Those keep a deleted row's bytes for a while, so their rows are read instead.
        return {name for name in found if not re.match(r"\.codex/\w+\.sqlite", name)}

    job = run(Shell(f"echo {MARKER} > note.txt"), Say(f"{MARKER}\nDONE"), task=MARKER)
    assert receipt_of(job).state == "succeeded", job.logs()
    assert len(left()) > 1
    with Client(server.url) as tide:
        assert tide.delete(handler="agent").changed == 1
    wait_until(lambda: not left())
    for path in home.glob(".codex/*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            assert MARKER not in "".join(database.iterdump())
