"""How much of a rate limit three workers use, and whether they ever pass it."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from benchmarks import field
from benchmarks.field import Contestant
from benchmarks.figures import Figure, Finding, Target
from benchmarks.rig import Rig, wait_until
from lowtide.jobs.query.selection import list_jobs

_WORKERS, _BURST = 3, 2
_WARM_UP_S, _MEASURED_S, _LASTING_S = 2.5, 6, 9.5


def rate(rig: Rig) -> Iterator[Finding]:
    """Share of the allowed rate that 3 workers use"""
    for limit in (10, 200):
        for who in (field.LOWTIDE, field.CELERY, field.BULLMQ):
            starts = _starts(rig, who, limit)
            name, share = f"{who.name} at {limit} a second", _share(starts, limit)
            yield Figure(f"{name}: used", "%", [share])
            yield Figure(f"{name}: busiest second", "jobs", [_busiest_second(starts)])
            if who is field.LOWTIDE:
                targets = [
                    Target(f"used of {limit} a second", share, "%", at_least=99),
                    Target(
                        "most ahead of that rate", _most_ahead(rig, limit), "jobs", at_most=_BURST
                    ),
                ]
        yield from targets


def _starts(rig: Rig, who: Contestant, limit: int) -> list[float]:
    """When the jobs started, by their own clocks. There are enough for a limit on each worker."""
    rig.reset(qps=limit, burst=_BURST)
    jobs = round(limit * (_LASTING_S + 1) * _WORKERS)
    with who.working(
        rig, jobs=jobs, mark_every=1, concurrency=4, workers=_WORKERS, rate=limit
    ) as starts:
        wait_until(starts, f"{who.name} to start a job")
        time.sleep(_LASTING_S)
        return starts()


def _share(starts: Sequence[float], limit: int) -> float:
    """Between two starts a whole number of seconds apart, which is fair to a limiter by windows."""
    times = [*starts, max(starts[-1], starts[0] + _LASTING_S)]  # in case they stalled
    first = bisect_left(times, times[0] + _WARM_UP_S)
    last = min(bisect_left(times, times[first] + _MEASURED_S - 0.5 / limit), len(starts))
    return 100 * (last - first) / max(times[last] - times[first], 1) / limit


def _busiest_second(starts: Sequence[float]) -> int:
    return max(bisect_left(starts, start + 1) - index for index, start in enumerate(starts))


def _most_ahead(rig: Rig, limit: int) -> float:
    """The smallest burst that explains every admission, by Redis's clock."""
    times = sorted(job.started_at.timestamp() for job in list_jobs(rig.store) if job.started_at)
    leads = [count - limit * (at - times[0]) for count, at in enumerate(times)]
    most = max(lead - least for lead, least in zip(leads, accumulate(leads, min), strict=True)) + 1
    return most - limit / 1000  # the times are cut to milliseconds
