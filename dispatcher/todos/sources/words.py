"""What a task is, by the words beside its box and below it."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from lowtide.base.dates import When, with_day_moved
from lowtide.base.text import digest
from lowtide.dispatcher.todos.faults import reason_to_hold
from lowtide.dispatcher.todos.sources.doubts import doubt_about, find_doubts
from lowtide.dispatcher.todos.sources.marks import TAG, Marks, read_marks
from lowtide.dispatcher.todos.sources.repeats import Repeat
from lowtide.dispatcher.todos.task import Doubt, Limits, Task

_LEAD = re.compile(r"[\s>]*(?:[-*+]\s+)*")
_LEADS_WITH_MARK = re.compile(
    r"[*\[(@]*(?:(?:due|deadline|start|scheduled|defer|remind(?:er)?|repeat|max[_ -]?cost)"
    r"(?:[ _]?date)?\s*[:：]|[📅📆🗓🛫⏳⌛⏰🔁⛔{]|截止|到期)",
    re.IGNORECASE,
)
# Looser than TAG, since a tag that holds a task must not be missed for want of a space.
_ANY_TAG = re.compile(r"`[^`]*`|(?<![A-Za-z\d/&\\])[#＃](?:\[\[)?(\w[\w/-]*)")
_LEADS_TO_TIME = re.compile(r"(?:on|at|by|when|date|time|not before|时间|日期)?\W*", re.IGNORECASE)
_TAGS_PROPERTY = re.compile(r"^[\s>]*tags::(.*)", re.IGNORECASE | re.MULTILINE)
# Logseq writes these when a block is folded or timed, which is no edit of its task.
_LOGSEQ_RECORD = re.compile(
    r'\s*(?:collapsed:: \w+$|:LOGBOOK:$|:END:$|CLOCK: \[\d{4}-|\* State "[A-Z-]+" from ")'
)
_LONGEST_LINE_WITH_MARKS = 5_000


class Line(NamedTuple):
    """A line below a box, apart from its place in the file."""

    text: str
    is_literal: bool
    wraps: bool
    is_indented: bool


@dataclass(frozen=True, slots=True)
class Words:
    task: Task
    repeat: Repeat | None = None
    reference: When | None = None  # the date that a repeat counts from

    def step(self, now: datetime) -> timedelta | None:
        """How far the dates of the next occurrence are from these."""
        if not self.repeat or not self.reference or self.task.problem:
            return None
        return self.repeat.step(self.reference, now)


@lru_cache(maxsize=50_000)  # Every change to a file has all of it read again.
def read_words(beside: str, below: tuple[Line, ...], zone: tzinfo, is_open: bool = True) -> Words:
    """Doubts take long to find, and can hold only a task that is open."""
    if len(beside) > _LONGEST_LINE_WITH_MARKS:
        problem = (
            f"its line is over {_LONGEST_LINE_WITH_MARKS:,} characters. Move text to its notes"
        )
    else:
        try:
            return _read_words(beside, below, zone, is_open)
        except Exception as error:
            problem = reason_to_hold(error)
    return Words(Task(id=digest(beside), title=beside, problem=problem))


def _read_words(beside: str, below: tuple[Line, ...], zone: tzinfo, is_open: bool) -> Words:
    marks = read_marks(beside, zone)
    below = tuple(line for line in below if not _is_logseq_record(line))
    notes = [(line, _marks_below(line, zone)) for line in below]
    for line, more in notes:
        _add(marks, more, line)
    dates = _with_clock(marks)
    reference = next(filter(None, map(dates.get, ("due", "scheduled", "start", "reminder"))), None)
    if marks.repeat and not reference:
        marks.problem = marks.problem or "it repeats, but has no date. Add one, as in 📅 2027-01-04"
    elif marks.repeat and reference and not marks.repeat.step(reference, reference.moment):
        marks.problem = marks.problem or f'no day fits its rule, "{marks.repeat.text}". Mend that'

    due = dates.pop("due", None) or dates.pop("reminder", None)
    start = max(dates.values(), key=lambda when: when.moment, default=None)
    prose = "\n".join([beside, *(line.text for line in below if not line.is_literal)])
    task = Task(
        id=digest(TAG.sub("", marks.title).split(), str(start), str(due)),
        title=marks.title,
        body=_body([line for line, more in notes if not _is_only_label(more)]),
        start=start,
        due=due,
        tags=frozenset(tag.casefold() for tag in TAG.findall(marks.title)),
        other_tags=_tags_in(prose),
        priority=marks.priority,
        limits=Limits(**marks.limits),
        repo=marks.repo,
        repo_mark=marks.repo,
        label=marks.label,
        needs=tuple(dict.fromkeys(marks.needs)),
        rule=marks.repeat.text if marks.repeat else None,
        problem=marks.problem,
    )
    if is_open and (doubts := tuple(_doubts(task, notes, zone))):
        task = replace(task, doubts=doubts)
    return Words(task, marks.repeat, reference)


def next_title(beside: str, step: timedelta, zone: tzinfo) -> str:
    """The words beside the box of the next occurrence."""
    return _moved(beside, read_marks(beside, zone), step)


def next_note(line: Line, step: timedelta, zone: tzinfo) -> str | None:
    """The same for a line below it. None if nothing is left of it."""
    if _is_logseq_record(line):
        return None
    marks = _marks_below(line, zone)
    if not _is_only_marks(marks):
        marks.date_spans = []
    if not (marks.date_spans or marks.single_use_spans):
        return line.text
    lead, words = _split(line)
    return lead + moved if (moved := _moved(words, marks, step)) else None


def _moved(text: str, marks: Marks, step: timedelta) -> str:
    for start, end in sorted([*marks.date_spans, *marks.single_use_spans], reverse=True):
        if (start, end) in marks.date_spans:
            text = text[:start] + with_day_moved(text[start:end], step) + text[end:]
        else:
            text = text[:start].rstrip() + text[end:]
    return text.strip()


def _is_logseq_record(line: Line) -> bool:
    return not line.is_literal and bool(_LOGSEQ_RECORD.match(line.text))


def _tags_in(prose: str) -> frozenset[str]:
    listed = re.split(r"[,，]", ",".join(_TAGS_PROPERTY.findall(prose)))
    tags = [*_ANY_TAG.findall(prose), *(tag.strip(" []#") for tag in listed)]
    return frozenset(tag.casefold() for tag in tags if tag)


def _split(line: Line) -> tuple[str, str]:
    lead = _LEAD.match(line.text)
    assert lead
    return lead[0], line.text[lead.end() :]


def _marks_below(line: Line, zone: tzinfo) -> Marks:
    if line.is_literal or len(line.text) > _LONGEST_LINE_WITH_MARKS:
        return Marks()
    return read_marks(_split(line)[1], zone)


def _is_only_marks(marks: Marks) -> bool:
    return not TAG.sub("", marks.title).strip()


def _is_only_label(marks: Marks) -> bool:
    """Giving a task an id is no edit, wherever it is written."""
    return bool(marks.label) and replace(marks, label=None, single_use_spans=[]) == Marks()


def _add(marks: Marks, more: Marks, line: Line) -> None:
    """A mark on a line of its own under the box is as good as one beside it."""
    marks.label = marks.label or more.label
    marks.needs += more.needs
    marks.repeat = marks.repeat or more.repeat
    is_wrapped_mark = line.wraps and re.search("[📅📆🗓🛫⏳⌛⏰🔁⛔]|::|max_cost|@\\{", line.text)
    if _is_only_marks(more) or is_wrapped_mark or _LEADS_WITH_MARK.match(_split(line)[1]):
        marks.problem = marks.problem or more.problem
    if _is_only_marks(more) or line.wraps:
        marks.limits = more.limits | marks.limits
        if marks.repo and more.repo and marks.repo != more.repo:
            marks.problem = marks.problem or "it names a second repository below. Keep one"
        marks.repo = marks.repo or more.repo
    if _is_only_marks(more):
        marks.clock = more.clock if marks.clock is None else marks.clock
        for kind, when in more.dates.items():
            if marks.dates.setdefault(kind, when) != when:
                marks.problem = marks.problem or f"it has a second {kind} date below. Keep one"


def _with_clock(marks: Marks) -> dict[str, When]:
    if marks.clock is None:
        return dict(marks.dates)
    kinds = [k for k in ("due", "reminder", "scheduled", "start") if k in marks.dates]
    if not kinds or not marks.dates[kinds[0]].all_day:
        problem = f"its time, {marks.clock:%H:%M}, has no day of its own"
        marks.problem = marks.problem or f"{problem}. Write it like ⏰ 2027-01-04 09:00"
        return dict(marks.dates)
    return marks.dates | {kinds[0]: marks.dates[kinds[0]].at(marks.clock)}


def _body(lines: Sequence[Line]) -> str:
    indented = textwrap.dedent("\n".join(line.text for line in lines if line.is_indented))
    dedented = iter(indented.split("\n"))
    texts = [next(dedented) if line.is_indented else line.text.lstrip() for line in lines]
    return "\n".join(texts).strip("\n")


def _doubts(task: Task, notes: Sequence[tuple[Line, Marks]], zone: tzinfo) -> Iterator[Doubt]:
    dates = [when for when in (task.start, task.due) if when]
    answered = {
        "has_day": bool(dates),
        "has_time": any(not when.all_day for when in dates),
        "repeats": bool(task.rule),
    }
    yield from (doubt for _, doubt in find_doubts(task.title, zone, **answered))
    for line, marks in notes:
        if _is_only_marks(marks):
            continue
        for when in marks.dates.values():
            advice = "Move it beside the box or to a line of its own"
            yield doubt_about(str(when), "say when to run it", advice, when)
        # Notes further down are material for the job, in which dates abound.
        for place, doubt in find_doubts(marks.title, zone, **answered):
            if line.wraps or _LEADS_TO_TIME.fullmatch(marks.title, 0, place):
                yield doubt
