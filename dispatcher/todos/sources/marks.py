"""The marks in one line of a checklist, in our spelling and those of other tools."""

import re
from dataclasses import dataclass, field
from datetime import time, tzinfo
from typing import Any

from lowtide.base.dates import UnreadableDate, When, begins_with_date, read_date, read_time
from lowtide.base.errors import UsageError
from lowtide.base.units import parse_duration, parse_money
from lowtide.dispatcher.todos.sources.repeats import Repeat, read_repeat

Span = tuple[int, int]

_KIND_OF_MARK = {
    **dict.fromkeys(["due", "deadline", "截止", "到期", "📅", "📆", "🗓", "@"], "due"),
    **dict.fromkeys(["start", "defer", "t", "开始", "🛫"], "start"),
    **dict.fromkeys(["scheduled", "⏳", "⌛"], "scheduled"),
    **dict.fromkeys(["reminder", "remind", "提醒", "⏰"], "reminder"),
}
_DATE_MARK = re.compile(
    r"""(?P<code>`[^`]*`)
    | (?P<emoji>[📅📆🗓🛫⏳⌛⏰])\ufe0f?\s*
    | (?P<chinese>截止|到期|开始|提醒)(?:日期|时间)?\s*[:：]\s*
    | (?P<bracket>[\[(]\s{0,3})?
      (?: (?<![\w/=?&-])(?:\*\*|@)?
          (?P<word>(?a:due|deadline|start|defer|scheduled|remind(?:er)?|t(?=:\d{4}-)))(?:[ _]?date)?
          (?: (?P<colon>\s*(?:::|[:：=]))(?:\*\*)?\s* | (?P<call>\() | \s+(?:on\s+|by\s+)? )
        | (?P<link>\[\[)?(?<![a-z\d@])(?P<at>@)
      )""",
    re.IGNORECASE | re.VERBOSE,
)
_TALK_OF_TIME = re.compile(
    r"<?\d|$|(?:to(?:day|morrow|night)|next|this|in|on|at|after|later|soon|tbd|mon|tue|wed|thu|fri"
    r"|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:[a-z]*day|[a-z]* \d+)?\b"
    r"|[今明后下本周星]",
    re.IGNORECASE,
)
_OPENER = re.compile(r"""\[\[|["'“`{<\[]|\*\*""")
_CLOSER = re.compile(r"""\]\]|["'”`}>]|\*\*|\](?:\([^()]*\))?""")
_TIME_AFTER_LINK = re.compile(r"\s+(\d\d?:\d\d(?:\s*[ap]m)?)", re.IGNORECASE)
_WEEKDAY = re.compile(r"\s+[^\W\d]{1,9}\.?(?=[>}]|\s+[.+]?\+\d)")
_LOGSEQ_REPEATER = re.compile(r"\s+[.+]?\+\d+[hdwmy]")

# On TickTick's scale, where none is 0 and high is 5.
_PRIORITIES = {
    "🔺": 7,
    "⏫": 5,
    "🔼": 3,
    "🔽": -1,
    "⏬": -3,
    "[#A]": 5,
    "[#B]": 3,
    "[#C]": -1,
    "highest": 7,
    "high": 5,
    "medium": 3,
    "low": -1,
    "lowest": -3,
}
_IDS = r"[\w-]+(?:\s*[,，、]\s*[\w-]+)*"


def _field(name: str, value: str) -> str:
    """Dataview's spelling: in brackets, or else with none."""
    return rf"(?:[\[(]\s*)?(?<![\w:])(?:{name})::\s*(?:{value})(?:\s*[\])],?)?"


def _signs(*forms: str) -> re.Pattern[str]:
    """Its one group that matches is the value. None does for code, which is passed over."""
    return re.compile("|".join([r"`[^`]*`", *forms]), re.IGNORECASE)


_PRIORITY = _signs(
    r"([🔺⏫🔼🔽⏬]|(?-i:\[#[ABC]\]))\ufe0f?",
    _field("priority", r"((?:high|low)(?:est)?|medium)\b"),
)
_LABEL = _signs(r"🆔\ufe0f?\s*([\w-]+)", _field(r"(?<!std::)id", r"([\w-]+)(?=\s*(?:[\])]|$))"))
_NEEDS = _signs(rf"⛔\ufe0f?\s*({_IDS}|)", _field("dependsOn", f"({_IDS}|)"))
# What Obsidian adds by itself: dates of creation and completion, and the anchor of a link.
_BOOKKEEPING = _signs(
    r"([➕✅❌])\ufe0f?\s*\d{4}-\d\d-\d\d",
    r"(?<=\s)(\^)[A-Za-z0-9-]{6,}\s*$",
    _field("created|completion|cancelled", r"(\d{4}-\d\d-\d\d)"),
)
_ON_COMPLETION = _signs(r"🏁\ufe0f?\s*(keep|delete)\b", _field("onCompletion", r"(keep|delete)\b"))
_CLOCK = _signs(r"@@\{([^{}]*)\}", r"⏰\ufe0f?\s*(\d\d?[:：]\d\d(?:\s*[ap]m\b)?|\d\d?\s*[ap]m\b)")
_REPEAT = _signs(
    r"(🔁)\ufe0f?", r"(?:[\[(]\s*)?(?<![\w:])(repeat|recurrence)(?:::|:(?=\s*every\b))"
)
_LIMIT = re.compile(
    r"""`[^`]*` | (?P<bracket>[\[(]\s{0,3})?(?<![\w/=?&.-])
    (?P<name>max[_ -]?cost|timeout|by)(?P<colon>::|[:：]|(?<=cost)\s?=)(?P<space>\s*)""",
    re.IGNORECASE | re.VERBOSE,
)
# With a space and no path after it, "repo:" is prose.
_REPO = _signs(
    r"[\[(]\s*repo::\s*([^\])]*?)\s*[\])]",
    r"""(?<![\w/=?&.-])repo(?:::\s*|[:：]\s*(?="?[~/])|[:：])(?:"([^"]*)"|([^\s,;)]+)[,;]?)""",
)
_AMOUNT = re.compile(r"[^\s\])]*(?: (?:sec(?:ond)?|min(?:ute)?|hour|day)s?\b)?", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"\d\d?(?:[:：]\d\d(?:\s*[ap]m)?|\s*[ap]m)(?![^\s\])])", re.IGNORECASE)
_END_OF_RULE = re.compile(r"[\])],?|(?=\s#\w)|$")
TAG = re.compile(r"(?<!\S)#(?!\d+\b)(\w[\w/-]*)")


@dataclass(slots=True)
class Marks:
    title: str = ""  # the line without its marks, but with its tags
    dates: dict[str, When] = field(default_factory=dict)  # by their kinds
    clock: time | None = None  # a time of day that is written apart from its date
    priority: int = 0
    limits: dict[str, Any] = field(default_factory=dict)  # the fields of `Limits`
    repo: str | None = None
    label: str | None = None
    needs: list[str] = field(default_factory=list)
    repeat: Repeat | None = None
    problem: str | None = None
    date_spans: list[Span] = field(default_factory=list)
    single_use_spans: list[Span] = field(default_factory=list)  # not for the next occurrence


def read_marks(line: str, zone: tzinfo) -> Marks:
    return _Reader(line, zone).read()


def read_repo(line: str) -> str | None:
    """For a service, whose tasks have no other marks."""
    return next((found[found.lastindex] for found in _REPO.finditer(line) if found.lastindex), None)


class _Reader:
    """Blanks each mark as it reads it, so that the places of the others stay as they are."""

    def __init__(self, line: str, zone: tzinfo) -> None:
        self._line, self._zone = line, zone
        self._taken: list[Span] = []
        self._marks = Marks()

    def read(self) -> Marks:
        marks = self._marks
        self._take_all(_BOOKKEEPING)
        marks.label = next(iter(self._take_all(_LABEL)), None)
        for ids in self._take_all(_NEEDS):
            marks.needs += re.findall(r"[\w-]+", ids)
            if not ids:
                self._refuse("its ⛔ names no task. Write it like ⛔ ID, and 🆔 ID on the other")
        marks.single_use_spans = list(self._taken)
        self._take_all(_ON_COMPLETION)
        priorities = [
            _PRIORITIES.get(p) or _PRIORITIES[p.lower()] for p in self._take_all(_PRIORITY)
        ]
        marks.priority = max(priorities, default=0)
        self._read_repo()
        self._read_clock()
        self._read_dates()
        self._read_limits()
        self._read_repeat()

        edges = [0, *(edge for span in sorted(self._taken) for edge in span), len(self._line)]
        kept = (self._line[a:b].strip() for a, b in zip(edges[::2], edges[1::2], strict=True))
        marks.title = " ".join(filter(None, kept))
        return marks

    def _take(self, start: int, end: int) -> None:
        self._taken.append((start, end))
        self._line = self._line[:start] + " " * (end - start) + self._line[end:]

    def _take_all(self, signs: re.Pattern[str]) -> list[str]:
        values = []
        for found in signs.finditer(self._line):
            if found.lastindex:
                self._take(*found.span())
                values.append(found[found.lastindex])
        return values

    def _refuse(self, problem: str) -> None:
        self._marks.problem = self._marks.problem or problem

    def _read_repo(self) -> None:
        paths = self._take_all(_REPO)
        self._marks.repo = next(iter(paths), None)
        if len(set(paths)) > 1 or "" in paths:
            self._refuse("it must name one repository, as in repo:~/src/shop")

    def _read_clock(self) -> None:
        for text in self._take_all(_CLOCK):
            try:
                if self._marks.clock is not None:
                    raise UnreadableDate("has a second time. Keep one")
                self._marks.clock = read_time(text)
            except UnreadableDate as error:
                self._refuse(f'the date with "{text:.40}" {error}')

    def _read_dates(self) -> None:
        position = 0
        for mark in _DATE_MARK.finditer(self._line):
            if mark.start() < position or not _is_meant_as_date(mark):
                continue
            sign = mark["emoji"] or mark["chinese"] or mark["at"] or mark["word"].lower()
            kind = "reminder" if mark["at"] and mark["bracket"] else _KIND_OF_MARK[sign]
            try:
                when, span, end = _date_after(mark, self._zone)
                if self._marks.dates.setdefault(kind, when) != when:
                    raise UnreadableDate(f"is the task's second {kind} date. Keep one")
            except UnreadableDate as error:
                words = mark.string[mark.start() : mark.start() + 40].rstrip()
                self._refuse(f'the date in "{words}" {error}')
            else:
                self._marks.date_spans.append(span)
                self._take(mark.start(), position := end)

    def _read_limits(self) -> None:
        # From the right, so that each sees whether more than marks follows it.
        for mark in reversed([found for found in _LIMIT.finditer(self._line) if found["name"]]):
            name = re.sub("max.?cost", "max_cost", mark["name"].lower())
            is_plain = not mark["bracket"] and mark["colon"] != "::"
            may_be_prose = is_plain and name != "max_cost" and bool(mark["space"])
            # "by" is also who did something, and `timeout: 30` a line of many a configuration.
            if (may_be_prose or name == "by") and not re.match(r"\d", self._line[mark.end() :]):
                continue
            try:
                value, end = self._limit_at(name, mark.end())
                if may_be_prose and not re.match(r"\s*(?:$|[#🔁])", self._line[end:]):
                    continue
                if self._marks.limits.setdefault(name, value) != value:
                    raise UsageError("The task has two. Keep one.")
            except UnreadableDate as error:
                self._refuse(f'the date after "by" {error}')
            except UsageError as error:
                self._refuse(f"its {name} is unreadable. {error}")
            else:
                if name == "by" and begins_with_date(self._line[mark.end() :]):
                    self._marks.date_spans.append((mark.end(), end))
                closer = mark["bracket"] and re.match(r"\s*[\])]", self._line[end:])
                self._take(mark.start(), end + (closer.end() if closer else 0))

    def _limit_at(self, name: str, start: int) -> tuple[Any, int]:
        """Its value, and where that ends."""
        if name == "by":
            if clock := _TIME_OF_DAY.match(self._line, start):
                return f"{read_time(clock[0]):%H:%M}", clock.end()
            when, length = read_date(self._line[start:], self._zone)
            return when.moment.isoformat(), start + length
        found = _AMOUNT.match(self._line, start)
        assert found
        text = found[0].rstrip(",;")
        value = parse_duration(text) if name == "timeout" else parse_money(text.lstrip("$"))
        if not value:
            raise UsageError("It must be above zero.")
        return value, found.end()

    def _read_repeat(self) -> None:
        for mark in _REPEAT.finditer(self._line):
            if not mark.lastindex:
                continue
            limit = min((a for a, _ in self._taken if a >= mark.end()), default=len(self._line))
            end = _END_OF_RULE.search(self._line, mark.end(), limit)
            assert end
            rule = self._line[mark.end() : end.start()].strip()
            if self._marks.repeat:
                self._refuse("it has two rules for repeating. Keep one")
            elif repeat := read_repeat(rule):
                self._marks.repeat = repeat
                self._take(mark.start(), end.end())
            else:
                example = 'Write it like "every day" or "every 2 weeks on Friday"'
                self._refuse(f'the rule for repeating, "{rule:.60}", is unreadable. {example}')
                return


def _is_meant_as_date(mark: re.Match[str]) -> bool:
    """Prose is no mark ("Quick start: write it", "pay what is due"). In doubt, it is a date."""
    rest = mark.string[mark.end() :]
    if mark["code"]:
        return False
    if mark["at"]:
        return bool(re.match(r"\{|\[*\d+[-/.年]\d", rest)) or begins_with_date(rest.lstrip("["))
    if not mark["word"]:
        return mark["chinese"] != "提醒" or bool(_TALK_OF_TIME.match(rest))
    if not mark["colon"] and "@" not in mark[0]:
        return begins_with_date(rest)
    is_prose = mark["word"].lower() != "due" and mark[0][-1].isspace() and "::" not in mark[0]
    return not is_prose or begins_with_date(rest) or bool(_TALK_OF_TIME.match(rest))


def _date_after(mark: re.Match[str], zone: tzinfo) -> tuple[When, Span, int]:
    """The date, where it is written, and where its mark ends."""
    line = mark.string
    opener = _OPENER.match(line, mark.end())
    start = opener.end() if opener else mark.end()
    when, length = read_date(line[start:], zone)
    end = start + length
    is_strict = opener and opener[0] in "<{"
    if is_strict and (weekday := _WEEKDAY.match(line, end)):
        end = weekday.end()
    span = start, end
    if is_strict and _LOGSEQ_REPEATER.match(line, end):
        raise UnreadableDate("repeats in Logseq's way. Write the rule like 🔁 every day")
    if (opener or mark["link"]) and (closer := _CLOSER.match(line, end)):
        end = closer.end()
        # The time cannot be part of a link to a day's note.
        if when.all_day and (clock := _TIME_AFTER_LINK.match(line, end)):
            when, end = when.at(read_time(clock[1])), clock.end()
    elif is_strict:
        raise UnreadableDate("has more in its brackets than a day and a time")
    if (mark["bracket"] or mark["call"]) and (bracket := re.match(r"\s*[\])]", line[end:])):
        end += bracket.end()
    return when, span, end
