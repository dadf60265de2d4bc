"""Jobs on a repository, through the real scripts and the worker's own code."""

from contextlib import closing
from pathlib import Path

import pytest

from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.worker.heartbeat import Heartbeat
from lowtide.jobs.worker.settlement import settle_call
from lowtide.jobs.worker.slots import Slots
from lowtide.service import Service
from tests.support.executions import Bench

DONE = Path(__file__).parents[1] / "jobs/kinds/agent/recorded/dsh-done.jsonl"
DAY_S = 86_400


class Night:
    def __init__(self, fleet, repo, bench):
        self.fleet, self.repo, self.bench = fleet, repo, bench
        self.perform = bench.perform
        self.service = Service(fleet.store, FleetPolicy())
        self.review = self.service.review
        self.apply()

    def apply(self, more=""):
        self.fleet.apply(f"""
            [providers.p]
            [handlers.plain]
            kind = "command"
            provider = "p"
            argv = ["sh", "-e"]
            [handlers.code]
            kind = "command"
            provider = "p"
            argv = ["sh", "-e"]
            repo = "{self.repo}"
            {more}
        """)

    def apply_agent(self, more=""):
        """Its agent saves the prompt in `prompt.log`, and runs the first line, if that is yours."""
        program = self.repo.path.parent / "bin" / "agent"
        program.parent.mkdir(exist_ok=True)
        program.write_text(
            "#!/bin/sh\ncat > prompt.log; head -n 1 prompt.log | grep -v ^The | sh -e >&2 || exit\n"
            f"cat <<'END'\n{DONE.read_text()}END\n"
        )
        program.chmod(0o755)
        is_exposed = bool(sandbox.why_agents_are_exposed())
        self.apply(f"""
            [handlers.agent]
            kind = "agent"
            agent = "dsh"
            provider = "p"
            program = "{program}"
            repo = "{self.repo}"
            {"shut_off = false" * is_exposed}
            {"check_unconfined = true" * is_exposed}
            {more}
        """)

    def reply(self, job_id, script):
        reply = self.service.jobs.reply(job_id, script)
        self.work()
        return self.fleet.job(reply.id)

    def add(self, script, target="code", **options):
        return self.fleet.add(target=target, args=[script], **options)

    def work(self):
        while claims := self.fleet.claim():
            self.fleet.store.run(*settle_call([self.perform(claim) for claim in claims]))

    def run(self, script, **options):
        job_id = self.add(script, **options)
        self.work()
        return job_id

    def beat(self, job):
        heartbeat = Heartbeat("worker", None, Slots(1, None, None))
        self.fleet.store.run(*heartbeat.call([job], [], {}, is_draining=False, host_fault=None))

    def pass_days(self, days):
        self.fleet.clock.advance(seconds=days * DAY_S)
        self.fleet.pass_time(2)


@pytest.fixture
def night(fleet, repo, tmp_path):
    with closing(Bench(fleet.store, tmp_path / "home")) as bench:
        yield Night(fleet, repo, bench)
