"""What a row finds: figures with their spread, and how they stand against a target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, quantiles


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    samples: Sequence[float]

    @property
    def median(self) -> float:
        return median(self.samples)

    def __str__(self) -> str:
        """The spread is the range of a few rounds, or the middle half of many samples."""
        line = f"  {self.name:<58}{number(self.median):>8} {self.unit:<9}"
        if len(self.samples) >= 10:
            low, _, high = quantiles(self.samples)
        else:
            low, high = min(self.samples), max(self.samples)
        return line.rstrip() if low == high else f"{line} {number(low)} to {number(high)}"


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    unit: str = "times"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool:
        if self.at_least is not None:
            return self.value >= self.at_least
        return self.at_most is not None and self.value <= self.at_most

    def __str__(self) -> str:
        bound = (
            f"at most {self.at_most:g}" if self.at_least is None else f"at least {self.at_least:g}"
        )
        verdict = "met" if self.is_met else "MISSED"
        return f"> {self.name:<58}{number(self.value):>8} {self.unit:<9} {verdict}: {bound}"


Finding = Figure | Target


def number(value: float) -> str:
    return (
        f"{value:,.0f}"
        if abs(value) >= 200 or value == round(value)
        else f"{value:.{1 if value >= 10 else 2}f}"
    )


def in_turn(rounds: int, unit: str, trials: Mapping[str, Callable[[], float]]) -> dict[str, Figure]:
    """Each trial once a round, so that a slow spell of the machine falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            samples[name].append(trial())
    return {name: Figure(name, unit, taken) for name, taken in samples.items()}
