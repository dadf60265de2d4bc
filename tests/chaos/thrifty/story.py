"""One job as the bill, the ledger and its customer tell it, and why it may have paid again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import inf

from lowtide.jobs.query.history import HistoryEntry
from tests.chaos.history import History
from tests.chaos.judge import LINGERS_S, Case, Violation, life_of
from tests.chaos.ledger import Line
from tests.chaos.thrifty.customer import Act
from tests.chaos.thrifty.vendor import Purchase

# These keep a worker from Redis or from its provider.
_DELAYING = {
    *("freeze worker", "freeze worker long", "cut off", "cut off long", "lose replies"),
    *("few descriptors", "restart Redis", "freeze Redis", "read-only Redis"),
}
# Neither a job's end nor its lease gives up on a call any sooner.
_LEAST_WAIT_S = 3


@dataclass
class Talk:
    """One run of a function, as it wrote that down."""

    id: str
    provider: str
    began: float
    ended: float
    answers: list[Line] = field(default_factory=list)  # each has the answer as its note
    end: str = ""  # "done", "fail", "died", or what refused it; empty if it was killed


def read_talks(lines: list[Line]) -> list[Talk]:
    talks: dict[str, Talk] = {}
    for line in lines:
        run, _, detail = line.note.strip().partition(" ")
        talk = talks.setdefault(run, Talk(run, detail, line.at, line.at))
        talk.ended = line.at
        if line.event == "got":
            talk.answers.append(line._replace(note=detail))
        elif line.event != "start":
            talk.end = detail if line.event == "refused" else line.event
    return list(talks.values())


@dataclass
class Story:
    case: Case
    talks: list[Talk]
    purchases: list[Purchase]  # in the order of their sending
    acts: list[Act]
    history: History

    @property
    def is_row(self) -> bool:
        return self.case.order.request.target.startswith("row")

    def violates(self, rule: str, detail: str) -> Violation:
        bought = [(p.answer, p.prompt, p.tier, round(p.sent_at, 2), p.flaw) for p in self.purchases]
        return self.case.violates(rule, f"{detail}; bought {bought}; {self.acts}")

    def repeats(self) -> Iterator[tuple[Purchase, Purchase]]:
        """Each purchase that is not the first for its prompt, after the one before it."""
        for prompt in {purchase.prompt for purchase in self.purchases}:
            same = [purchase for purchase in self.purchases if purchase.prompt == prompt]
            for place, again in enumerate(same[1:], 1):
                # An answer of this very provider's is the one that should have been replayed.
                here = [it for it in same[:place] if it.provider == again.provider]
                yield (here or same[:place])[-1], again

    def why_again(self, earlier: Purchase, again: Purchase) -> str | None:
        """The first of the manual's reasons for which a job pays twice that applies."""
        since = self._asked_for(earlier)
        asked = [a.kind for a in self.acts if a.asked_at < again.sent_at and a.done_at > since]
        if earlier.flaw == "dropped":
            return "its reply broke off"
        if "fresh" in asked:
            return "retry --fresh"
        if self._has_failed_after(earlier, again.sent_at):
            return "the last answer before its own failure"
        if earlier.provider != again.provider and (not self.is_row or "retry" in asked):
            return "another provider"
        if self.was_lost(earlier) or self._overtook(earlier, again):
            return "in flight when its worker was lost"
        return None

    def was_lost(self, purchase: Purchase) -> bool:
        """An answer reaches the journal before the next call of its run is admitted."""
        later = (it for it in self.purchases if it.sent_at > purchase.sent_at)
        if purchase.tier == "batch" or (purchase.run and purchase.run in {it.run for it in later}):
            return False
        runs = [run for run in self.lost_runs if _began(run) <= purchase.sent_at]
        since = self._asked_for(purchase)
        return any(run.at.timestamp() >= since for run in runs)

    @cached_property
    def lost_runs(self) -> list[HistoryEntry]:
        """Those whose worker was killed, or was held up for so long that they were given up."""
        return [run for run in self.case.runs if run.started_at and self._is_lost(run)]

    def admissions_behind(self, moment: float) -> list[float]:
        """Those that may have led to what happened then. A lost run may go on beside a newer."""
        latest = max((at for at in self.case.admitted_at if at <= moment), default=None)
        lost = [_began(run) for run in self.lost_runs if _began(run) <= moment]
        return [latest, *lost] if latest else []

    def overlaps(self) -> Iterator[tuple[Talk, Talk]]:
        return ((a, b) for a, b in pairwise(self.talks) if b.began < a.ended)

    def _is_lost(self, run: HistoryEntry) -> bool:
        life, since, until = life_of(run.worker or ""), _began(run), run.at.timestamp()
        if self.history.killed_at.get(life, inf) < until + LINGERS_S:
            return True
        # A run that parks in a provider batch is long by itself.
        is_parked = any(since <= p.sent_at <= until and p.tier == "batch" for p in self.purchases)
        is_held_up = self.history.struck(_DELAYING, life, since - LINGERS_S, until)
        is_held_up |= bool(self.history.stalled_s(since, until))
        return until - since >= _LEAST_WAIT_S and is_held_up and not is_parked

    def _overtook(self, newer: Purchase, late: Purchase) -> bool:
        """A worker that was frozen after a call's admission sends it when it wakes."""
        if late.tier == "batch":
            return False
        if late.run:
            return self._asked_for(late) < newer.sent_at and bool(self.lost_runs)
        return any(run.at.timestamp() < newer.sent_at for run in self.lost_runs)

    def _asked_for(self, purchase: Purchase) -> float:
        """No later than when its call was made."""
        for talk in (talk for talk in self.talks if talk.id == purchase.run):
            return max([talk.began, *(it.at for it in talk.answers if it.at < purchase.sent_at)])
        return max((at for at in self.case.admitted_at if at <= purchase.sent_at), default=0)

    def _has_failed_after(self, purchase: Purchase, until: float) -> bool:
        if self.is_row:
            return purchase.flaw == "filtered"
        return any(
            talk.end in ("fail", "cut", "over") and talk.answers[-1].note == purchase.answer
            for talk in self.talks
            if talk.answers and talk.ended < until
        )


def _began(run: HistoryEntry) -> float:
    return run.started_at.timestamp() if run.started_at else inf
