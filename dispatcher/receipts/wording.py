"""Events in words, for notifications and for notes on tasks."""

import re
from collections.abc import Mapping
from decimal import Decimal

from lowtide.base.text import count_of, counted, one_line
from lowtide.base.units import format_duration, format_money
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.query.batches import Tally
from lowtide.jobs.query.events import Ended, Event, Held

# Look-alikes for what chat services read as a mention or as markup.
_LOOK_ALIKES = str.maketrans("@<>`*", "＠‹›ˋ∗")
# Links, character references and doubled marks stop working with a space in them.
_JOINTS = re.compile(r"\](?=[(\[])|&(?=#?\w+;)|([_~|])(?=\1)")
_HEADING = re.compile(r"^#", re.MULTILINE)
_VERDICT_WORDS = {"later": "not due yet", "listed": "seen but not to run now"}


def defuse(text: str) -> str:
    """A job's words, such that no chat service takes them for a mention or for markup."""
    return _HEADING.sub("＃", _JOINTS.sub(r"\g<0> ", text.translate(_LOOK_ALIKES)))


def is_quiet(event: Event) -> bool:
    """Whether it is the routine of a job that lowtide runs for itself, such as a score."""
    if isinstance(event, Tally | Held) or (isinstance(event, Ended) and event.receipt.error):
        return False
    origin = event.receipt.origin if isinstance(event, Ended) else event.origin
    return bool(origin and origin.get("is_quiet"))


def outcome(receipt: Receipt) -> str:
    """The state, with what a person must know about it: "failed (needs you)"."""
    remarks = [
        *(["needs you"] if receipt.needs_person else []),
        *([f"was reported as {receipt.corrects}"] if receipt.corrects else []),
    ]
    state = "asks" if receipt.question and receipt.needs_person else receipt.state
    return f"{state} ({'; '.join(remarks)})" if remarks else state


def explanation(receipt: Receipt) -> list[str]:
    """The error, the summary, the branch and a person's decision: a line for each that it has."""
    error, summary = one_line(receipt.error), one_line(receipt.summary)
    branch, diffstat = receipt.details.get("branch"), receipt.details.get("diffstat")
    change = one_line(f"{branch}: {diffstat}") if branch and diffstat else ""
    if receipt.question and not receipt.resolved_by:  # It stays whole.
        question = [one_line(line, len(line)) for line in receipt.question.splitlines()]
        return list(filter(None, [*question, summary, change]))
    is_repeated = error == summary or error.endswith(f": {summary}")
    decision = receipt.resolved_by and f"resolved as {receipt.state} by {receipt.resolved_by}"
    lines = [error, "" if is_repeated else summary, change, decision]
    return list(dict.fromkeys(filter(None, lines)))


def figures(receipt: Receipt) -> list[str]:
    """Its time, its cost and its attempts, where they say anything."""
    replayed = f"{receipt.replayed:,} replayed, saving {format_money(receipt.replay_saved)}"
    return [
        *([f"took {format_duration(receipt.duration)}"] if receipt.duration is not None else []),
        *_cost(receipt.cost, " (estimate)" if receipt.cost_basis == "estimate" else ""),
        *([count_of(receipt.calls, "call")] if receipt.calls else []),
        *([replayed] if receipt.replayed else []),
        *([count_of(receipt.tokens, "token")] if receipt.tokens else []),
        *([f"parked {count_of(receipt.times_parked, 'time')}"] if receipt.times_parked else []),
        *([f"attempt {receipt.attempts}"] if receipt.attempts > 1 else []),
    ]


def tally(batch: Tally) -> str:
    ranked = sorted(batch.counts.items(), key=lambda item: (item[0] != "succeeded", item[0]))
    return ", ".join([*(f"{count} {state}" for state, count in ranked), *_cost(batch.cost)])


def _cost(amount: Decimal | None, remark: str = "") -> list[str]:
    return [] if amount is None else [f"cost {format_money(amount)}{remark}"]


def verdicts(counts: Mapping[str, int]) -> str:
    """A source's tasks, counted by their verdicts."""
    told = counted({_VERDICT_WORDS.get(name, name): counts[name] for name in sorted(counts)})
    return f"{count_of(sum(counts.values()), 'task')} ({told})" if told else "no tasks"
