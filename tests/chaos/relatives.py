"""Jobs that wait for others: chains, and documents that merge their pages."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from lowtide.base.errors import LowtideError
from lowtide.jobs.control import control
from lowtide.jobs.query.records import fetch_many
from lowtide.jobs.query.selection import list_jobs
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import Case, Judge, Violation
from tests.chaos.ledger import Line, read_ledger

_HAS_FAILED = ("failed", "expired")


def cancel_the_hopeless(fleet: Fleet, history: History) -> None:
    """As a person must. Any other job that still waits has been stranded."""
    ledger = read_ledger(fleet.folder)
    for job in list_jobs(fleet.store, "waiting"):
        if not (order := history.orders.get(job.title)):
            continue
        awaited = [history.orders[name].id or "" for name in order.after]
        awaited += [line.note for page in order.pages for line in ledger[page] if line.is_spawn]
        troubles = ("unknown", *(() if order.runs_anyway else _HAS_FAILED))
        if any(other.state in troubles for other in fetch_many(fleet.store, awaited)):
            history.cancels_asked.add(job.id)
            with suppress(LowtideError):
                control.cancel(fleet.store, job.id)


def check_relatives(judge: Judge, history: History) -> Iterator[Violation]:
    cases = {case.name: case for case in judge.cases}
    for case in judge.cases:
        order = case.order
        for page in order.pages:
            if len(ids := judge.ids_by_title[page]) > 1:
                yield case.violates("child doubled", f"{page} is {sorted(ids)}")
        releases = [line for line in case.lines if line.event == "inputs"]
        runs = Counter(line.attempt if order.is_idempotent else 0 for line in releases)
        if max(runs.values(), default=0) > 1:
            yield case.violates("released twice", f"{len(releases)} times")
        if order.id in history.damaged_ids:
            continue
        if (order.after or order.pages) and case.is_done and not releases:
            yield case.violates("wrong inputs", "it ended without any")
        for release in releases:
            yield from _check_release(case, release, cases, history)


def relative_figures(cases: list[Case]) -> dict[str, object]:
    def released(among: list[Case]) -> str:
        count = sum(any(line.event == "inputs" for line in case.lines) for case in among)
        return f"{count} of {len(among)}"

    return {
        "chained jobs that were released": released([c for c in cases if c.order.after]),
        "documents that were merged": released([c for c in cases if c.order.pages]),
        "pages": sum(bool(case.order.parent) for case in cases),
    }


def _check_release(
    case: Case, release: Line, cases: dict[str, Case], history: History
) -> Iterator[Violation]:
    admitted_at = max((at for at in case.admitted_at if at <= release.at), default=0)
    enough = ("succeeded", *(_HAS_FAILED if case.order.runs_anyway else ()))
    inputs = json.loads(release.note)
    awaited = case.order.after or case.order.pages
    if len(inputs) != len(awaited) or not cases.keys() >= {*awaited}:
        yield case.violates("wrong inputs", f"{inputs} for {awaited}")
        return
    for name, given in zip(awaited, inputs, strict=True):
        other = cases[name]
        # A record that is damaged counts as failed at once, and may get its receipt only later.
        if other.order.id in history.damaged_ids:
            continue
        ends = zip(other.receipts, other.ended_at, strict=True)
        if not any(receipt.state in enough and at <= admitted_at for receipt, at in ends):
            yield case.violates("released too early", f"{other.name} ended at {other.ended_at}")
        elif (given and given.strip()) != other.result:
            yield case.violates("wrong inputs", f"{given!r} for {other.name}")
