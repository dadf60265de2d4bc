"""Whether memory levels off under a load without faults."""

import re
from pathlib import Path
from typing import Any

from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.submit.enqueue import Enqueuer
from tests.chaos.fleet import Fleet
from tests.chaos.judge import Violation
from tests.chaos.network import Network
from tests.chaos.processes import wait_for
from tests.chaos.servers import Alone
from tests.chaos.trial import Findings, running_fleet

_BATCH = 250
_MOST_GROWTH = 1.05


def run_steady(network: Network, folder: Path, jobs: int) -> Findings:
    settings = folder / "lowtide.toml"
    settings.write_text(f"max_ended_jobs = 500\n{settings.read_text()}")
    with running_fleet(network, folder, Alone) as fleet:
        enqueuer, samples = Enqueuer(fleet.store), []
        for quarter in range(4):
            for batch in range(jobs // 4 // _BATCH):
                enqueuer.enqueue([_job(f"job{quarter}-{batch}-{n}") for n in range(_BATCH)])
                wait_for(lambda: not fleet.store.redis.exists("lowtide:jobs:waiting"), "the jobs")
            fleet.wait_until_heard()
            samples.append(_megabytes(fleet))

    findings = Findings({"jobs": jobs})
    for name in samples[0]:
        sizes = [sample[name] for sample in samples]
        findings.figures[f"{name}, MB after each quarter"] = [round(size, 1) for size in sizes]
        if sizes[3] > sizes[1] * _MOST_GROWTH + 0.5:
            findings.violations.append(Violation("memory grows", name))
    return findings


def _job(name: str) -> JobRequest:
    if name.endswith("0"):
        return JobRequest(target="command", args=[name])
    return JobRequest(target="function", args=[name, 0])


def _megabytes(fleet: Fleet) -> dict[str, float]:
    memory: Any = fleet.store.redis.info("memory")
    sizes = {"Redis": memory["used_memory"] / 1e6}
    for member in fleet.members:
        status = Path(f"/proc/{member.process.pid}/status").read_text()
        sizes[f"{member.role} {member.site.name}"] = (
            int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1e3
        )
    return sizes
