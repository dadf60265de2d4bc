"""What level two answers."""

import math
from dataclasses import dataclass
from typing import Protocol

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True, slots=True)
class Score:
    value: float  # from 0 to 1
    evidence: list[str]  # in words, the weightiest first


class Scorer(Protocol):
    """A scorer that is free and answers at once, as the LLM does not."""

    @property
    def name(self) -> str: ...

    @property
    def threshold(self) -> float:
        """Where the settings give none."""

    def score(self, text: str, credibility: float = 0) -> Score: ...


def from_log_odds(log_odds: float) -> float:
    # Rounded, so that what is shown is what is compared with the threshold.
    return round(0.5 + math.tanh(log_odds / 2) / 2, 4)
