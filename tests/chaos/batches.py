"""Holds each batch against its jobs, and the selectors' indexes against all the jobs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from lowtide.jobs.query.batches import Tally, read_batch, read_results
from lowtide.jobs.query.records import STATES
from lowtide.jobs.query.selection import Selection, list_jobs, select
from lowtide.store import keys
from tests.chaos.fleet import Fleet
from tests.chaos.history import Batch, History
from tests.chaos.judge import Case, Judge, Violation


def check_batches(fleet: Fleet, history: History, judge: Judge) -> Iterator[Violation]:
    cases = {case.name: case for case in judge.cases}
    for name, batch in history.batches.items():
        rows = [cases[row] for row in batch.rows]
        results = list(read_results(fleet.store, name))
        found = [(result.row.get("name"), result.id) for result in results]
        if found != [(case.name, case.order.id) for case in rows]:
            yield Violation("rows of a batch", f"{name} has {found}")
        elif history.damaged_ids.isdisjoint(case.order.id for case in rows):
            for case, result in zip(rows, results, strict=True):
                job = case.record
                if not job or (result.state, result.result, result.cost or 0) != (
                    job.state,
                    case.result,
                    job.cost or 0,
                ):
                    yield case.violates("result of a row", str(result))
            yield from _check_totals(fleet, batch, rows, judge.tallies[name])
            yield from _check_retry(batch, rows)


def batch_figures(history: History, cases: list[Case]) -> dict[str, object]:
    rows = [case for case in cases if case.order.request.options.get("batch")]
    canceled = sum(bool(case.record and case.record.state == "canceled") for case in rows)
    retried = sum(len(case.starts) > 1 for case in rows)
    of_rows = f"{len(rows)} rows, of which {retried} were retried and {canceled} canceled"
    return {"batches": f"{len(history.batches)}, with {of_rows}"}


def check_indexes(fleet: Fleet, history: History) -> Iterator[Violation]:
    """A damaged record cannot say where it was listed, so its entries may stay for a while."""
    jobs = {job.id: job for job in list_jobs(fleet.store) if job.id not in history.damaged_ids}
    expected = defaultdict(set)
    for job in jobs.values():
        for selector in ("provider", "tenant", "handler", "batch"):
            if value := getattr(job, selector):
                expected[selector, value].add(job.id)
    for (selector, value), ids in expected.items():
        selected = select(fleet.store, Selection(**{selector: value}))
        found = [job["id"] for job, _ in selected if job["id"] not in history.damaged_ids]
        if sorted(found) != sorted(ids):
            detail = f"{selector} {value} gives {len(found)} of {len(ids)}: {ids ^ {*found}}"
            yield Violation("selector against the jobs", detail[:300])

    # A selector reads past a stale entry, but a batch and a count would believe it.
    redis: Any = fleet.store.redis
    for state in STATES:
        for key in redis.keys(f"{keys.INDEX}{state} *"):
            for job_id in {*map(bytes.decode, redis.zrange(key, 0, -1))} - history.damaged_ids:
                if job_id not in jobs or jobs[job_id].state != state:
                    yield Violation("stale index entry", f"{job_id} in {key.decode()}")


def _check_totals(
    fleet: Fleet, batch: Batch, rows: list[Case], tallies: list[Tally]
) -> Iterator[Violation]:
    status = read_batch(fleet.store, batch.name)
    states = Counter(case.record.state for case in rows if case.record)
    cost = sum(case.record.cost or 0 for case in rows if case.record)
    if (+Counter(status.states), status.cost, status.has_ended) != (states, cost, True):
        yield Violation("totals of a batch", f"{status}, but its jobs are {states} for {cost}")
    # A job that runs again ends its batch once more. An outcome that comes late does not.
    ends = sum(not receipt.corrects for case in rows for receipt in case.receipts)
    most = 1 + ends - len(rows)
    if not 1 <= len(tallies) <= most or tallies[-1].counts != _states_at(tallies[-1], rows):
        yield Violation("tally of a batch", f"{batch.name} is {states}, but has {tallies}")


def _states_at(tally: Tally, rows: list[Case]) -> Counter[str]:
    ends = (zip(case.receipts, case.ended_at, strict=True) for case in rows)
    so_far = ([r.state for r, at in own if at <= tally.at.timestamp()] for own in ends)
    return Counter(states[-1] if states else "open" for states in so_far)


def _check_retry(batch: Batch, rows: list[Case]) -> Iterator[Violation]:
    for case in rows if batch.retried_at else ():
        has_failed = case.receipts and case.receipts[0].state == "failed"
        if has_failed and case.ended_at[0] < batch.retried_at[-1] - 0.001 and not case.receipts[1:]:
            yield case.violates("not retried", f"its batch was, at {batch.retried_at}")
