"""What keeps the first member of the pools from working, and whether jobs left it only then."""

import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from math import inf

from lowtide.admission.audit import read_audit
from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.jobs.control.resume import resume
from lowtide.store import Store
from tests.chaos.faults import LONGER, SHORT, Fault, Target
from tests.chaos.history import Closure, History
from tests.chaos.judge import CUTTING, Violation
from tests.chaos.processes import insist
from tests.chaos.thrifty.customer import FIRST, POOL, SECOND
from tests.chaos.thrifty.story import Story
from tests.chaos.thrifty.vendor import DOWN, OUT_OF_CREDIT, Vendor

Span = tuple[float, float]

_TOLD_WITHIN_S = 30  # A worker that was refused may be frozen before it can say so.


class Troubles:
    """Those of the first provider. A resume lifts a pause as well as a hold, so they take turns."""

    def __init__(self, store: Store, vendor: Vendor) -> None:
        self._store, self._vendor = store, vendor
        self._pauses: list[Span] = []
        self._resumes: list[Span] = []
        self.faults = {
            "pause first": Fault(self._pause, FIRST, LONGER, 3),
            "outage of first": Fault(partial(self._sulk, DOWN), FIRST, SHORT, 3),
            "first out of credit": Fault(partial(self._sulk, OUT_OF_CREDIT), FIRST, SHORT, 2),
        }

    def resume(self) -> None:
        asked_at = time.time()
        insist(lambda: resume(self._store, Scope.of(FIRST)), "a resume")
        self._resumes.append((asked_at, time.time()))

    def shut_times(self, history: History) -> list[Span]:
        """A hold counts until the next resume, and only if the provider gave cause for it."""
        causes = [(at, at) for at, _ in self._vendor.refusals]
        causes += [(it.began, it.ended) for it in history.strikes if it.kind in CUTTING]
        holds = [
            entry.at.timestamp()
            for entry in read_audit(self._store, 10**6)
            if (entry.action, entry.scope) == ("hold", f"provider:{FIRST}")
        ]
        return self._pauses + [
            (at, min((done for asked, done in self._resumes if asked > at), default=inf))
            for at in holds
            if _meets((at - _TOLD_WITHIN_S, at + 0.001), causes)
        ]

    def _pause(self, target: Target) -> Iterator[None]:
        asked_at = time.time()
        insist(lambda: pause(self._store, Scope.of(FIRST)), "a pause")
        target.history.closures.append(closure := Closure("pause", FIRST))
        yield
        closure.ended = time.time()
        self.resume()
        self._pauses.append((asked_at, time.time()))

    def _sulk(self, mood: tuple[int, str], target: Target) -> Iterator[None]:
        self._vendor.mood = mood
        yield
        self._vendor.mood = None
        self.resume()


def check_move(story: Story, first: Vendor, shut_times: list[Span]) -> Iterator[Violation]:
    case = story.case
    where = case.order.request.target.partition("_")[2]
    visits = _visits(story)
    if where != POOL:
        if strayed := {provider for _, provider in visits} - {where}:
            yield story.violates("called another provider", str(strayed))
    elif moved_at := min((at for at, provider in visits if provider == SECOND), default=None):
        span = case.order.sent_at, moved_at
        # One job's outage holds nobody else. Behind a cut cable, the provider cannot know of it.
        has_met_outage = any(name == case.name for _, name in first.refusals) or (
            any("outage" in (run.error or "") for run in case.runs)
            and _meets(
                span, [(s.began, s.ended) for s in story.history.strikes if s.kind in CUTTING]
            )
        )
        if not (has_met_outage or _meets(span, shut_times)):
            yield story.violates("moved without a cause", f"added at {span[0]:.2f}")


def count_moves(story: Story) -> Counter[str]:
    providers = {provider for _, provider in _visits(story)}
    if not (story.case.order.request.target.endswith(POOL) and SECOND in providers):
        return Counter()
    has_both = len({purchase.provider for purchase in story.purchases}) > 1
    return Counter({"moves": 1, "moves in mid-work": int(has_both)})


def _visits(story: Story) -> list[tuple[float, str]]:
    bought = [(purchase.sent_at, purchase.provider) for purchase in story.purchases]
    return bought + [(talk.began, talk.provider) for talk in story.talks]


def _meets(span: Span, others: list[Span]) -> bool:
    return any(since <= span[1] and until >= span[0] for since, until in others)
