"""Finding the boxes in a file, and the lines that belong to each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from lowtide.dispatcher.todos.sources.blocks import Role, roles_of

_BULLET = r"(?:[-*+]|\d{1,9}[.)])"
_BOX = re.compile(
    rf"(?P<bullet>(?:\s*+(?:>|{_BULLET}(?=\s+(?:>|{_BULLET}\s))))*+\s*+{_BULLET}\s*+)"
    r"\[(?P<state>[^\]]?)\](?![(\[:])\s*(?P<text>.*)"
)
NOTE = re.compile(r"[\s>]*> lowtide: (?:(?P<text>(?P<state>\w+).*)\(job (?P<job>[\w-]+)\)\s*$)?")
_QUOTE = re.compile(r"[^>]*> ?")
_HEADING = re.compile(r" {0,3}(#{1,6})\s")
_LIST_ITEM = re.compile(rf"\s*{_BULLET}\s")
_QUOTE_SIGNS = re.compile(r"^(?:> ?)+")
_CALLOUT = re.compile(r"[\s>]*> ?\[!")


@dataclass(frozen=True, slots=True)
class Below:
    """A line under a box."""

    number: int
    text: str  # without the signs of the quotation that the box is in
    is_literal: bool
    wraps: bool  # it is still the box's own paragraph
    is_indented: bool


@dataclass(slots=True)
class Item:
    line: int
    box: re.Match[str]
    is_archived: bool
    problem: str | None
    note_goes_after: int
    parent: "Item | None"  # the box that it is indented under
    under: tuple[str, ...]  # the headings and the items without a box that it stands under
    body: list[Below] = field(default_factory=list)
    notes: list[int] = field(default_factory=list)  # the lines that lowtide wrote

    @property
    def quotes(self) -> int:
        return self.box["bullet"].count(">")

    def unquoted(self, line: str) -> str | None:
        """None if the line is outside the quotation that the box is in."""
        for _ in range(self.quotes):
            if not line.lstrip().startswith(">"):
                return None
            line = _QUOTE.sub("", line, count=1)
        return line

    def encloses(self, line: str) -> bool:
        if (rest := self.unquoted(line)) is None:
            return False
        own = _QUOTE.sub("", self.box["bullet"]) if self.quotes else self.box["bullet"]
        return not rest.strip() or _depth(rest) > _depth(own)

    def add(self, number: int, line: str, role: Role) -> None:
        text = self.unquoted(line)
        previous = self.body[-1] if self.body else None
        wraps = role.wraps and (previous is None or previous.wraps)
        is_literal = role.literal is not None
        below = Below(
            number, line if text is None else text, is_literal, wraps, self.encloses(line)
        )
        self.body.append(below)
        # Markdown would pull a paragraph that follows the note into its quotation.
        if below.text.strip() and not is_literal and self.note_goes_after == number - 1:
            self.note_goes_after = number


@lru_cache(maxsize=4)  # A write-back reads what the last poll has read.
def find_items(lines: tuple[str, ...]) -> list[Item]:
    """`lines` have no line ends."""
    items: list[Item] = []
    enclosing: list[Item] = []
    outline: list[tuple[int, str]] = []
    for number, (line, role) in enumerate(zip(lines, _roles_around_notes(lines), strict=True)):
        box = _BOX.match(line) if role and (role.literal is None or role.problem) else None
        # A wrapped line need not be indented.
        wrapped = enclosing[-1] if enclosing and role and role.wraps and not box else None
        depth = len(enclosing)
        while depth and not enclosing[depth - 1].encloses(line):
            depth -= 1
        owner = enclosing[depth - 1] if depth else None
        if wrapped and role and wrapped is not owner:
            wrapped.add(number, line, role)
        elif role:
            del enclosing[depth:]

        if role and role.literal is None and (box or not role.wraps) and line.strip():
            outline = _outline_with(outline, line, is_box=bool(box))
        if box and role and not (owner and _is_quoted_in(owner, box)):
            problem, under = _problem(box, role), tuple(text for _, text in outline)
            items.append(Item(number, box, role.is_archived, problem, number, owner, under))
            enclosing.append(items[-1])
        elif owner and role:
            owner.add(number, line, role)
        elif owner:
            owner.notes.append(number)
    return items


def _outline_with(outline: list[tuple[int, str]], line: str, is_box: bool) -> list[tuple[int, str]]:
    """The lines that those after this one may stand under, by depth. A heading's is below 0."""
    heading = _HEADING.match(line)
    line = _QUOTE_SIGNS.sub("", line)
    depth = len(heading[1]) - 7 if heading else _depth(line)
    opens = heading or (_LIST_ITEM.match(line) and not is_box)
    return [it for it in outline if it[0] < depth] + ([(depth, line)] if opens else [])


def _roles_around_notes(lines: Sequence[str]) -> list[Role | None]:
    """None for lowtide's notes. Markdown is not shown them, so that none can change a task."""
    is_note = [bool(NOTE.match(line)) for line in lines]
    others = roles_of(
        tuple(_unticked(s) for s, note in zip(lines, is_note, strict=True) if not note)
    )
    roles: list[Role | None] = []
    position = 0
    for note in is_note:
        if not note:
            roles.append(others[position])
            position += 1
        elif 0 < position < len(others) and _are_one_example(*others[position - 1 : position + 1]):
            roles.append(others[position])
        else:
            roles.append(None)
    return roles


def _unticked(line: str) -> str:
    """A tick changes no block, so Markdown need not read the file again after one."""
    box = _BOX.match(line) if "[x]" in line else None
    return f"{box['bullet']}[ ]{line[box.end('state') + 1 :]}" if box else line


def _are_one_example(above: Role, below: Role) -> bool:
    return above.literal is not None and above.literal == below.literal and not above.problem


def _is_quoted_in(owner: Item, box: re.Match[str]) -> bool:
    """What a task's notes quote is material for its job. A callout is the author's own."""
    is_quoted = box["bullet"].count(">") > owner.quotes
    return is_quoted and not any(_CALLOUT.match(below.text) for below in owner.body)


def _problem(box: re.Match[str], role: Role) -> str | None:
    """A box that misses being a list item by a space, as in "-[ ]", is still meant as a task."""
    if role.wraps and not role.in_list and _depth(_QUOTE.sub("", box["bullet"])) >= 4:
        return "it is indented under a paragraph, so it may be an example. Indent it less"
    return role.problem


def _depth(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(4))
