"""A job's executions, and people's decisions about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from lowtide.base.loose_json import parse_object
from lowtide.base.units import format_duration, format_money, from_micros, from_ms


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """`event` is "ran", or a decision: cancel, retry, resolve, attach, edit, correct or reply.

    Past 100 entries, the oldest are summed up as one "left_out".
    """

    event: str
    at: datetime  # when the execution ended, or the decision was made
    # How it ended or was said to have; "put_back", "parked" or "waited_for_children" if it went on.
    state: str | None
    started_at: datetime | None
    cost: Decimal | None  # of a correction, the difference that it made
    summary: str | None
    error: str | None
    workspace: str | None
    worker: str | None
    by: str | None
    note: str | None

    @classmethod
    def parse(cls, entry: Mapping[str, Any]) -> "HistoryEntry":
        return cls(
            event=entry["event"],
            at=from_ms(entry["ended"]),
            started_at=from_ms(entry["started"]) if "started" in entry else None,
            cost=from_micros(int(entry["cost"])) if "cost" in entry else None,
            workspace=(parse_object(entry.get("details", "{}")) or {}).get("workspace"),
            **{n: entry.get(n) for n in ("state", "summary", "error", "worker", "by", "note")},
        )

    def describe(self) -> str:
        if self.event not in ("ran", "left_out"):
            return (
                self.event
                + (f" by {self.by}" if self.by else "")
                + (f": {self.note}" if self.note else "")
            )
        facts = [(self.state or "earlier entries").replace("_", " ")]
        if self.started_at and self.event == "ran":
            facts.append(f"took {format_duration(abs(self.at - self.started_at))}")
        if self.cost is not None:
            facts.append(f"cost {format_money(self.cost)}")
        if self.workspace:
            facts.append(f"in {self.workspace}")
        return ", ".join(facts) + (f": {said}" if (said := self.error or self.summary) else "")
