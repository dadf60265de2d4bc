"""Jobs that were added together: how they stand, their results, and the tally at their end."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import compress
from typing import Any, cast

from lowtide.admission.spending import cost_by_tier
from lowtide.base.errors import LowtideError
from lowtide.base.units import LONGEST_DURATION, format_money, from_micros, from_ms, to_micros
from lowtide.jobs.model.sheet_row import load_row
from lowtide.jobs.query.records import ENDED, STATES, Fields, load_result, money, why_not_found
from lowtide.store import Script, Store, keys

GONE = "gone"  # in the place of the state of a row's job that is no longer kept

_MOST_WATCHED = 200
_READ = Script("jobs/read_batch")
_CONTROL = Script("jobs/control_batch")


class NoSuchBatch(LowtideError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"There is no batch {name!r:.80}; {why_not_found(name)}. "
            "`lowtide batch` lists the batches."
        )


@dataclass(frozen=True, slots=True)
class Tally:
    """Every job of a batch has ended."""

    id: str
    at: datetime
    counts: dict[str, int]  # by state
    cost: Decimal | None
    batch: str | None = None

    @classmethod
    def parse(cls, event_id: str, at: datetime, fields: Fields) -> "Tally":
        states = (name.partition("state:")[2] for name in fields)
        counts = {state: int(fields[f"state:{state}"]) for state in states if state}
        return cls(event_id, at, counts, money(fields, "spent"), fields.get("batch"))


@dataclass(frozen=True)
class BatchStatus:
    name: str
    created_at: datetime
    rows: int
    total: int  # of jobs, with their children
    states: dict[str, int]
    has_ended: bool
    cost: Decimal  # so far
    projected_cost: Decimal | None  # at the end; None if nothing tells
    budget: Decimal | None
    unpriced: int  # jobs that were added without an estimate
    time_left: timedelta | None  # at the pace of its latest ends; None if it has none yet
    columns: list[str]  # the rows' own
    first_waiting: str | None  # the id of the job to ask `why` about
    tiers: dict[str, Decimal]  # the cost of the runs that are over, by tier
    saved: Decimal  # by those, through the cheap hours and tiers

    @property
    def ended(self) -> int:
        return sum(self.states[state] for state in ENDED)


@dataclass(frozen=True, slots=True)
class RowResult:
    id: str  # of its job
    row: dict[str, Any]  # its own columns
    state: str
    result: Any
    error: str | None
    cost: Decimal | None


def read_batch(store: Store, name: str) -> BatchStatus:
    found = _read(store, name)
    states, spent = Counter[str](found["states"]), max(0, int(found.get("spent", 0)))
    left = sum(states[state] for state in STATES if state not in ENDED)
    cost = spent + found.get("running_cost", 0)
    each = _cost_of_each(found, states, spent) if left else 0
    return BatchStatus(
        name=name,
        created_at=from_ms(int(found["created"])),
        rows=found["rows"],
        total=sum(states[state] for state in STATES),
        states={state: states[state] for state in STATES},
        has_ended=not left and not found["is_filling"],
        cost=from_micros(cost),
        projected_cost=None if each is None else from_micros(max(round(spent + left * each), cost)),
        budget=money(found, "budget"),
        unpriced=int(found.get("unpriced", 0)),
        time_left=_time_left(found, left),
        columns=json.loads(found.get("columns", "[]")),
        first_waiting=found.get("waiting"),
        tiers=cost_by_tier(from_micros(spent), found),
        saved=money(found, "saved") or Decimal(0),
    )


def list_batches(store: Store, limit: int) -> list[BatchStatus]:
    """The latest to change come first."""
    with store.errors():
        names = cast(list[bytes], store.redis.zrevrange(keys.BATCHES, 0, limit - 1))
    found = []
    for name in names:
        with suppress(NoSuchBatch):
            found.append(read_batch(store, name.decode()))
    return found


def names_with_budgets(store: Store) -> list[str]:
    """Among the latest batches to change."""
    with store.errors(), store.redis.pipeline(transaction=False) as pipeline:
        names = cast(list[bytes], store.redis.zrevrange(keys.BATCHES, 0, _MOST_WATCHED - 1))
        for name in names:
            pipeline.hexists(f"{keys.SHARED}batch:{name.decode()}", "limit")
        return [name.decode() for name in compress(names, pipeline.execute())]


def read_results(store: Store, name: str, skip: int = 0) -> Iterator[RowResult]:
    """In input order, read a page at a time."""
    for row in _rows(store, name, skip, with_results=True):
        result = load_result(row.get("result", ""))
        state = row.get("lt_state", GONE)
        error = "its job is no longer kept" if state == GONE else row.get("lt_error") or None
        own = load_row(row["own"])
        yield RowResult(row["id"], own, state, result, error, money(row, "lt_spent"))


def first_handlers(store: Store, name: str) -> list[str]:
    """Those of its first page of rows."""
    rows = _read(store, name, skip=0)["rows"]
    return list(dict.fromkeys(row["lt_handler"] for row in rows if "lt_handler" in row))


def set_budget(store: Store, name: str, budget: Decimal, by: str) -> None:
    request = {"name": name, "by": by, "budget": to_micros(budget), "note": format_money(budget)}
    if not (outcome := store.run(_CONTROL, request)):
        raise NoSuchBatch(name)
    if outcome == "unnamed":
        raise LowtideError(
            f"Batch {name} was added without a name or a budget, so its jobs share no count of "
            f"their cost. `lowtide edit --batch {name} --max-cost X` caps each of them."
        )


def delete_batch(store: Store, name: str, by: str) -> None:
    """With its jobs and their results."""
    if not (outcome := store.run(_CONTROL, {"name": name, "by": by})):
        raise NoSuchBatch(name)
    while outcome == "more":
        outcome = store.run(_CONTROL, {"name": name, "by": by})
    if outcome == "busy":
        raise LowtideError(
            f"Batch {name} has jobs that have not ended, or are unknown. Cancel or resolve them."
        )


def _read(store: Store, name: str, **request: Any) -> Fields:
    if not (found := store.run(_READ, {"name": name, **request})):
        raise NoSuchBatch(name)
    return cast(Fields, found)


def _rows(store: Store, name: str, skip: int = 0, **request: Any) -> Iterator[Fields]:
    page: Fields = {}
    while not page.get("is_last"):
        page = _read(store, name, skip=skip, **request)
        skip += len(page["rows"])
        yield from page["rows"]


def _cost_of_each(found: Fields, states: Counter[str], spent: int) -> float | None:
    """The mean cost of the attempts that have ended. Before any has, the jobs' mean estimate."""
    ran = states["succeeded"] + states["failed"] + states["unknown"] + int(found.get("retried", 0))
    if spent and ran:
        return spent / ran
    priced = int(found.get("priced", 0))
    return int(found.get("estimate", 0)) / priced if priced else None


def _time_left(found: Fields, left: int) -> timedelta | None:
    if not left:
        return timedelta()
    if not (pace := found.get("pace")) or not pace["ends"]:
        return None
    seconds = max(found["now_ms"] - pace["since_ms"], 0) / 1000 * left / pace["ends"]
    return timedelta(seconds=min(seconds, LONGEST_DURATION.total_seconds()))
