"""Words that may say when a task is to run, though no mark makes them its date.

They are never acted on. They hold the task, unless they are plainly what it is about.
"""

import re
from collections.abc import Iterator
from datetime import tzinfo

from lowtide.base.dates import When, find_dates
from lowtide.dispatcher.todos.task import Doubt

_WEEKDAY = r"(?:mon|tues|wednes|thurs|fri|satur|sun)day"
_SHORT_WEEKDAY = r"(?:mon|tues?|wed|thu(?:rs?)?|fri|sat|sun)"
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_UNIT = r"(?:min(?:ute)?|h(?:ou)?r|day|week(?:end|day)?|fortnight|month|quarter|year)s?"
_PART_OF_DAY = r"(?:morning|afternoon|evening|night)"
_COUNT = r"(?:\d+|an?|one|two|three|four|five|six|seven|ten|half\ an|a\ few|a\ couple\ of)"
_WHEN = r"(?:on|by|due|until|till|before|after|starting)"
_NTH = r"\d\d?(?:st|nd|rd|th)"
_OFTEN = r"(?:hourly|daily|nightly|weekly|monthly|quarterly|yearly|annually)"
_END = r"(?=[\s.,;!)]*+(?:$|\#))"
_NUMERAL = r"[\d一二两兩三四五六七八九十]{1,3}"
_WEEK = "周|週|星期|礼拜|禮拜"


def _words(english: str, chinese: str) -> re.Pattern[str]:
    # Chinese has no spaces, so only Latin letters and digits can make a longer word.
    pattern = rf"(?<![a-z\d_/.:-])(?:{english})(?![a-z\d_/]|\.[a-z\d])|{chinese}"
    return re.compile(pattern, re.IGNORECASE | re.VERBOSE)


_DAY = _words(
    rf"""tomorrow|tmrw?|(?:über)?morgen|demain|mañana|amanhã|domani|завтра
    | {_WEEKDAY} | (?:{_WHEN}\s+|next\s+|this\s+|@){_SHORT_WEEKDAY}
    | next\s+(?:{_UNIT}|{_MONTH}) | (?:this|on\ the|at\ the|over\ the)\s+weekend
    | later\ this\ \w+ | later{_END} | someday | in\s+{_COUNT}\s*(?:{_UNIT}|[hdw])
    | {_COUNT}\s+{_UNIT}\s+from\ now | (?:{_WHEN}|at)\s+(?:the\s+)?end\ of\ (?:the\s+)?{_UNIT}
    | end\ of\ (?:the\s+)?(?:{_UNIT}|{_MONTH}){_END} | in\s+(?:{_MONTH}|q[1-4]){_END}
    | {_WHEN}\s+(?:{_MONTH}|christmas|easter|new\ year|the\ holidays){_END}
    | (?:1[0-2]|0?[1-9])/(?:1[3-9]|2\d|3[01]){_END}
    | (?!24/7)(?:1[3-9]|2\d|3[01])/(?:1[0-2]|0?[1-9]){_END}
    | {_MONTH}\.?\s+(?:{_NTH}|\d\d?) | (?:{_NTH}\s+(?:of\s+)?|\d\d?\.?\s+(?!may\ [a-z])){_MONTH}
    | (?:{_WHEN}\s+|@)(?:\d\d?[/-]\d\d?(?:[/-]\d\d)?|\d\d?\.\d\d?\.(?:\d\d)?|the\s+{_NTH}{_END})
    | \d\d?/\d\d?/\d\d{_END} | (?:until|starting|not\ before)\s+{_MONTH} | eo[wm]""",
    rf"""明[天日早晚年]|后天|後天|明後日|来週|(?<![一以如写记])下[个個]?(?:{_WEEK}|月)|月底|年底
    | (?:{_WEEK})[一二三四五六日天末] | {_NUMERAL}\s*月\s*{_NUMERAL}\s*[日号]
    | (?:{_NUMERAL}|半)\s*[个個]?(?:分[钟鐘]|小[时時]|天|{_WEEK}|月)[以之]?[后後]
    | (?<![不通经超跳错])[过過](?:{_NUMERAL}|[几幾])(?:天|{_WEEK}) | 改天
    | (?:元旦|春[节節]|[国國][庆慶]|中秋|[过過]年|假期)[节節]?[以之]?[前后後]
    | ^(?:[12]?\d|3[01])\s*[号號](?![线線楼樓机機文])""",
)
_TIME = _words(
    rf"""\d\d?(?:[:.]\d\d)?\s*[ap]\.?m | \d\d?\s*(?:o.clock|uhr) | (?:[01]\d|2[0-3])[:：][0-5]\d
    | (?:(?:at|by|after|before|until)\s+|@|^)(?:\d[:：][0-5]\d|\d\d?h[0-5]\d)
    | at\s+(?:[01]?\d|2[0-3]){_END} | (?:at|by|after)\s+(?:noon|midnight|night) | tonight
    | (?:this|in\ the)\s+{_PART_OF_DAY}(?:(?<!morning)|{_END}) | later\ today
    | after\s+(?:lunch|dinner|work)""",
    rf"""(?:上午|早上|中午|下午|傍晚|晚上|凌晨)\s*{_NUMERAL}\s*[点點时]
    | (?<!第)\d\d?\s*[点點](?:半|钟|整|\d|(?=[\s，,]|$)) | {_NUMERAL}[点點][半钟]
    | 今晚|今夜|今天(?:中午|下午|傍晚|晚上)|稍后|待会|^(?:中午|下午|傍晚|晚上)""",
)
_REPEAT = _words(
    rf"""(?:every|each)\s+(?:other\s+|{_COUNT}\s+)?(?:{_UNIT}|{_WEEKDAY}|{_PART_OF_DAY})
    | on\s+(?:{_WEEKDAY}s|weekdays|weekends) | {_OFTEN}{_END} | ^{_OFTEN}(?=[:,])
    | (?:rec|recur|rrule|cron|every):\S+ | @(?:repeat(?:-method)?|every|recur)""",
    rf"每(?:天|晚|隔|小时|个?(?:周|星期)[一二三四五六日天\s]|个?月\s*{_NUMERAL}|个?工作日)|🔄|🔂",
)
_CONDITION = _words(
    r"""(?:depends(?:[ _-]?on)?|blocked[ _-]?by|wait(?:ing)?[ _-]?(?:on|for))(?=\s*[:：])
    | (?:dep|after|needs|wait|until|when)(?=::|:[^\s/]) | (?<=@)(?:after|depends|needs)(?=\()
    | [@\#](?:waiting|blocked|on-?hold)""",
    r"(?:依赖|前置|等待)(?=[:：])",
)
# Of Templater, and of Obsidian's own templates.
_TEMPLATE = re.compile(r"<%[-_*+ ]*tp\.date\b|\{\{(?:date|time)(?=[:}+-])\}*")

# Nothing in code, a quotation or an address is said to lowtide.
_QUOTED = re.compile(r"""`[^`]*`|"[^"]*"|“[^“”]*”|「[^「」]*」|《[^《》]*》|://\S+|\]\([^()]*\)""")
_LEADS_TO_SUBJECT = re.compile(
    r"(?:\b(?:the|my|our|last|of|about|since|dated|black|cyber|yesterday(?: at)?)\s+\W?"
    r"|[a-z\d][_/.-]|上个?|关于|昨[天晚]\s*)$",
    re.IGNORECASE,
)
_FOLLOWS_SUBJECT = re.compile(r"['’]s\b|\s*的|_|\.[a-z]|(?<=\d)-[a-z]", re.IGNORECASE)
_SAYS_WHEN = re.compile(rf"\b(?:{_WHEN}|at)\s+the\s+(?:\w+\s+of\s+)?$", re.IGNORECASE)
_NOUN = re.compile(r"\W*\s(?!(?:at|and|to|for|with|in|or|please)\b)[a-z]", re.IGNORECASE)
_CONTEXT = 30

# The start of a clause about what a program does, whose days and hours are the program's.
_ABOUT_PROGRAM = re.compile(
    r"""(?: ^\W*(?:fix|debug|reproduce|handle|prevent|bug:)\s++(?!(?:it|this|that|them|on)\b)
    | ^\W*(?:make|let|have)\s+(?:\S+\s+){1,6}?(?:run|work|start|stop|fire|expire|rotate|retry)\b
    | (?<!\bthe)(?<!\bof)\s(?:crashes|fails|breaks|hangs|freezes|throws|times\ out)\b
    | \s(?:is|are)\s+(?:wrong|broken|empty|missing|off\ by)\b
    | ^修[复復]
    )(?:(?!\s[-–—]\s|\b(?:and|then)\b)[^,;:(.，；。])*$""",
    re.IGNORECASE | re.VERBOSE,
)
# A program knows Fridays and midnight, but "tomorrow" and "by Friday" are said to a person.
_OF_THE_CALENDAR = re.compile(
    rf"""(?:on\s+)?(?:{_WEEKDAY}s?|{_SHORT_WEEKDAY}|weekdays|weekends) | in\s+{_MONTH}
    | (?:every|each)\s.* | {_OFTEN} | at\s+(?:noon|midnight|night) | feb(?:ruary)?\.?\s+29(?:th)?
    | (?:on|at)\s+(?:the\s+)?end\ of\ .* | 每.* | (?:{_WEEK}). | 月底 | 年底""",
    re.IGNORECASE | re.VERBOSE,
)
_FROM_NOW = re.compile(
    r"\b(?:by|due|until|till|before|after|starting|next|this|coming)\s+$", re.IGNORECASE
)


def find_doubts(
    line: str, zone: tzinfo, *, has_day: bool, has_time: bool, repeats: bool
) -> Iterator[tuple[int, Doubt]]:
    """Each doubt, with its place in the line. The task's own marks answer those of their kind."""
    line = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), re.sub(r"\s", " ", line))
    if slot := _TEMPLATE.search(line):
        yield slot.start(), doubt_about(slot[0], "be a template's date", "Fill it in")
    dated = "Give it a date, as in due:2027-01-04 09:00"
    for when, start, end in list(find_dates(line, zone)):
        if not (has_day or _is_subject(line, start, end)):
            yield start, doubt_about(line[start:end], "say when to run it", dated, when)
        line = line[:start] + "_" * (end - start) + line[end:]
    for pattern, is_answered, meaning, advice in (
        (_REPEAT, repeats, "ask to repeat it", "Write it like 🔁 every day 📅 2027-01-04"),
        (_CONDITION, False, "be a condition", "Write it like ⛔ ID, and 🆔 ID on the other task"),
        (_DAY, has_day, "say when to run it", dated),
        (_TIME, has_time, "say when to run it", dated),
    ):
        for found in () if is_answered else pattern.finditer(line):
            if pattern is _CONDITION or not _is_subject(line, *found.span()):
                yield found.start(), doubt_about(found[0], meaning, advice)


def doubt_about(words: str, meaning: str, advice: str, until: When | None = None) -> Doubt:
    waits = f", so it is held until {until}" if until else ""
    return Doubt(
        f'"{words.strip()}" may {meaning}{waits}. {advice}, or put it in `backticks`', until
    )


def _is_subject(line: str, start: int, end: int) -> bool:
    """As in "the 2027-03-04 meeting" and "tomorrow's agenda", but not "on the 4th of March"."""
    before = line[max(0, start - _CONTEXT) : start]
    if _FOLLOWS_SUBJECT.match(line, end):
        return True
    may_be_programs = _OF_THE_CALENDAR.fullmatch(line, start, end) and not _FROM_NOW.search(before)
    if may_be_programs and _ABOUT_PROGRAM.search(line[:start]):
        return True
    if _SAYS_WHEN.search(before) and not _NOUN.match(line, end):
        return False
    return bool(_LEADS_TO_SUBJECT.search(before))
