"""How the first release read a checklist, for the ledgers that it wrote. It must never change.

Its entries name tasks by digests of this reading. Only this can tell which lines they stand for,
and which lines it never ran. Nothing is run by it.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo

from lowtide.base.dates import UnreadableDate, When, begins_with_date, read_date
from lowtide.base.text import digest
from lowtide.dispatcher.todos.task import Task

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # str.splitlines also cuts at U+2028
_BOX = re.compile(
    r"(?P<bullet>\s*(?:[-*+]|\d{1,9}[.)])\s*)\[(?P<state>[^\]]?)\](?![(\[:])\s*(?P<text>.*)"
)
_NOTE = re.compile(r"\s*> lowtide: (?:(?P<state>\w+).*\(job (?P<job>[\w-]+)\)\s*$)?")
_FENCE = re.compile(r"\s*(?:(?:[-*+]|\d+[.)])\s+)?(?P<fence>`{3,}(?=[^`]*$)|~{3,})")
_COMMENT_ENDS = {"<!--": "-->", "%%": "%%"}
_KIND_OF_MARK = {
    **dict.fromkeys(["due", "截止", "到期", "📅", "📆", "🗓"], "due"),
    **dict.fromkeys(["start", "开始", "🛫"], "start"),
    **dict.fromkeys(["scheduled", "⏳", "⌛"], "scheduled"),
}
_DATE_MARK = re.compile(
    r"""(?P<code>`[^`]*`)
    | (?P<emoji>[📅📆🗓🛫⏳⌛])\ufe0f?\s*
    | (?P<chinese>截止|到期|开始)(?:日期|时间)?\s*[:：]\s*
    | (?P<bracket>[\[(])?(?<![\w/=?&-])(?:\*\*|@)?(?P<word>(?a:due|start|scheduled))(?:[ _]?date)?
      (?: (?P<colon>\s*(?:::|[:：=]))(?:\*\*)?\s* | (?P<call>\() | \s+(?:on\s+|by\s+)? )""",
    re.IGNORECASE | re.VERBOSE,
)
_TALK_OF_TIME = re.compile(
    r"\d|$|(?:to(?:day|morrow|night)|next|this|in|on|at|after|later|soon|tbd|mon|tue|wed|thu|fri"
    r"|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:[a-z]*day|[a-z]* \d+)?\b"
    r"|[今明后下本周星]",
    re.IGNORECASE,
)
_WRAPPER = re.compile(r"""\[\[|["'“`]|\*\*""")
_CLOSER = re.compile(r"""\]\]|["'”`]|\*\*""")
_PRIORITIES = {"🔺": 7, "⏫": 5, "🔼": 3, "🔽": -1, "⏬": -3}
_PRIORITY = re.compile(f"([{''.join(_PRIORITIES)}])\ufe0f?")
_BOOKKEEPING = re.compile(r"[➕✅❌]\ufe0f?\s*\d{4}-\d\d-\d\d|(?<=\s)\^[A-Za-z0-9-]{6,}\s*$")
_TAG = re.compile(r"(?<!\S)#(?!\d+\b)(\w[\w/-]*)")


def read_as_first(text: str, zone: tzinfo) -> list[Task]:
    lines = [line.replace("\0", " ").rstrip("\r\n") for line in _LINE.findall(text)]
    found: list[tuple[int, re.Match[str], list[str]]] = []
    enclosing: list[tuple[int, list[str]]] = []
    for number, line, is_literal in _scan(lines):
        while line.strip() and enclosing and _depth(line) <= enclosing[-1][0]:
            enclosing.pop()
        if not is_literal and (box := _BOX.match(line)):
            found.append((number, box, []))
            enclosing.append((_depth(line), found[-1][2]))
        elif enclosing and (is_literal or not _NOTE.match(line)):
            enclosing[-1][1].append(line.rstrip())
    return [_task(number, box, below, zone) for number, box, below in found]


def _task(number: int, box: re.Match[str], below: Sequence[str], zone: tzinfo) -> Task:
    marks = _read_marks(box["text"], zone)
    body = textwrap.dedent("\n".join(below)).strip("\n")
    for line in body.split("\n"):
        more = _read_marks(line.strip().lstrip("-*+ "), zone)
        if (more.dates and not more.title) or (more.problem and _leads_with_mark(line)):
            marks.dates = more.dates | marks.dates
            marks.problem = marks.problem or more.problem
    start, due = marks.dates.get("start"), marks.dates.get("due")
    if scheduled := marks.dates.get("scheduled"):
        start = max(start or scheduled, scheduled, key=lambda when: when.moment)
    return Task(
        id=digest(_TAG.sub("", marks.title).split(), str(start), str(due)),
        title=marks.title,
        body=body,
        start=start,
        due=due,
        tags=frozenset(tag.casefold() for tag in _TAG.findall(marks.title)),
        priority=marks.priority,
        problem=marks.problem,
        closed="closed" if box["state"].strip() else None,
        where=f"line {number + 1}",
    )


def _leads_with_mark(line: str) -> bool:
    return bool(re.match(r"[-*+\s]*(?:due\s*[:：]|[📅🛫⏳])", line, re.IGNORECASE))


def _scan(lines: list[str]) -> Iterator[tuple[int, str, bool]]:
    """Each line's number and text, and whether it is part of a code fence or a comment."""
    closer: re.Pattern[str] | None = None
    for number, line in enumerate(lines):
        if closer:
            closer = None if closer.search(line) else closer
            yield number, line, True
        elif fence := _FENCE.match(line):
            closer = re.compile(rf"^\s*{fence['fence']}+\s*$")
            yield number, line, True
        else:
            for opening, end in _COMMENT_ENDS.items():
                if line.lstrip().startswith(opening) and end not in line.partition(opening)[2]:
                    closer = re.compile(end)
            yield number, line, closer is not None


def _depth(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(4))


@dataclass(slots=True)
class _Marks:
    title: str = ""  # the line without its dates and priority
    dates: dict[str, When] = field(default_factory=dict)  # by "start", "due" or "scheduled"
    priority: int = 0
    problem: str | None = None


def _read_marks(line: str, zone: tzinfo) -> _Marks:
    marks = _Marks(priority=max((_PRIORITIES[sign] for sign in _PRIORITY.findall(line)), default=0))
    line = _BOOKKEEPING.sub(" ", _PRIORITY.sub(" ", line))
    kept, position = [], 0
    for mark in _DATE_MARK.finditer(line):
        if mark.start() < position or not _is_meant_as_date(mark):
            continue
        kind = _KIND_OF_MARK[mark["emoji"] or mark["chinese"] or mark["word"].lower()]
        try:
            when, end = _date_after(mark, zone)
            if marks.dates.setdefault(kind, when) != when:
                raise UnreadableDate(f"is the task's second {kind} date. Keep one")
        except UnreadableDate as error:
            marks.problem = marks.problem or f'the date in "{line[mark.start() :][:40]}" {error}'
        else:
            kept.append(line[position : mark.start()])
            position = end
    marks.title = " ".join(filter(None, (part.strip() for part in [*kept, line[position:]])))
    return marks


def _is_meant_as_date(mark: re.Match[str]) -> bool:
    """Prose is no mark ("Quick start: write it", "pay what is due"). In doubt, it is a date."""
    rest = mark.string[mark.end() :]
    if mark["code"]:
        return False
    if not mark["word"]:
        return True
    if not mark["colon"] and "@" not in mark[0]:
        return begins_with_date(rest)
    is_prose = mark["word"].lower() != "due" and mark[0][-1].isspace() and "::" not in mark[0]
    return not is_prose or begins_with_date(rest) or bool(_TALK_OF_TIME.match(rest))


def _date_after(mark: re.Match[str], zone: tzinfo) -> tuple[When, int]:
    line, position = mark.string, mark.end()
    if wrapper := _WRAPPER.match(line, position):
        position = wrapper.end()
    when, length = read_date(line[position:], zone)
    position += length
    if wrapper and (closer := _CLOSER.match(line, position)):
        position = closer.end()
    if (mark["bracket"] or mark["call"]) and line.startswith((")", "]"), position):
        position += 1
    return when, position
