"""How well scores agree with labels, so that nobody has to guess a threshold."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lowtide.dispatcher.router.message import Example
from lowtide.dispatcher.router.triage.phrases import UNSPACED, fold, joined, tokens_of

_READ_AT_MOST = 2000


@dataclass(frozen=True, slots=True)
class Figures:
    threshold: float
    accepted: int
    precision: float
    recall: float
    f1: float


class Evaluation:
    """A score of None is a message that was dropped as noise, which no threshold brings back."""

    def __init__(self, examples: Sequence[Example], scores: Sequence[float | None]) -> None:
        self._rows = list(zip(examples, scores, strict=True))
        self._scores = sorted(score for score in scores if score is not None)
        self._wanted_scores = sorted(s for e, s in self._rows if e.label and s is not None)
        self.wanted = sum(example.label for example in examples)
        self.lost = self.wanted - len(self._wanted_scores)  # wanted, but dropped as noise

    def at(self, threshold: float) -> Figures:
        accepted = len(self._scores) - bisect_left(self._scores, threshold)
        right = len(self._wanted_scores) - bisect_left(self._wanted_scores, threshold)
        return Figures(
            threshold,
            accepted,
            precision=_share(right, accepted),
            recall=_share(right, self.wanted),
            f1=_share(2 * right, accepted + self.wanted),
        )

    def at_each_tenth_and(self, threshold: float) -> list[Figures]:
        return [self.at(step) for step in sorted({n / 10 for n in range(1, 10)} | {threshold})]

    def for_recall(self, recall: float) -> Figures | None:
        """At the highest threshold that reaches it. None if too much was dropped as noise."""
        candidates = map(self.at, reversed(self._wanted_scores))
        return next((figures for figures in candidates if figures.recall >= recall), None)

    def missed_phrases(self, threshold: float, most: int = 10) -> list[tuple[str, int]]:
        """What is common in wanted messages that were missed and rare in unwanted ones."""
        missed, unwanted = Counter[str](), Counter[str]()
        misses = 0
        for example, score in self._rows:
            if not example.label:
                unwanted.update(_phrases(example.text))
            elif score is None or score < threshold:
                missed.update(_phrases(example.text))
                misses += 1
        others = len(self._rows) - self.wanted
        lead = {
            phrase: count / misses - 3 * _share(unwanted[phrase], others)
            for phrase, count in missed.items()
            if count > 1
        }
        chosen: list[str] = []
        for phrase in sorted(lead, key=lambda phrase: (-lead[phrase], -len(phrase), phrase)):
            if lead[phrase] <= 0 or len(chosen) == most:
                break
            if not any(_overlap(phrase, other) for other in chosen):
                chosen.append(phrase)
        return [(phrase, missed[phrase]) for phrase in chosen]


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def _overlap(phrase: str, other: str) -> bool:
    """Whether they share half of the shorter one's tokens, and so tell the same."""
    first, second = set(tokens_of(phrase)), set(tokens_of(other))
    return 2 * len(first & second) >= min(len(first), len(second))


def _phrases(text: str) -> set[str]:
    tokens = tokens_of(fold(text[:_READ_AT_MOST]))
    sizes = range(
        1, 7 if re.search(f"[{UNSPACED}]", text) else 4
    )  # A Chinese token is half a word.
    runs = (tokens[at : at + size] for size in sizes for at in range(len(tokens) - size + 1))
    return {phrase for run in runs if len(phrase := joined(run)) > 1 and not phrase.isdigit()}
