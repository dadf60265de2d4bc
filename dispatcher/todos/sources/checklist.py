"""A Markdown checklist as text: its tasks, and changing some while keeping all else."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo

from lowtide.dispatcher.todos.dependencies import link
from lowtide.dispatcher.todos.sources.items import NOTE, Below, Item, find_items
from lowtide.dispatcher.todos.sources.words import Line, Words, next_note, next_title, read_words
from lowtide.dispatcher.todos.subtasks import nest
from lowtide.dispatcher.todos.task import DROPPED, Task

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # str.splitlines also cuts at U+2028
_MARKUP = re.compile(r"[\\`\[\]<#%$]")
_ESCAPED = re.compile(rf"\\({_MARKUP.pattern})")
_DONE = ("succeeded", "kept", DROPPED)
_CLOSED = {"x": "finished", "X": "finished", "-": "abandoned"}


@dataclass(frozen=True, slots=True)
class Note:
    text: str
    job_id: str
    tick: bool
    at: datetime | None = None  # A repeating task goes on with its first occurrence after this.


class Checklist:
    """`tasks` describes the text as it was given; each edit returns a new text."""

    def __init__(self, text: str, zone: tzinfo, *, adds_only_ascii: bool = False) -> None:
        self._adds_only_ascii = adds_only_ascii
        self._zone = zone
        self._lines: list[str] = _LINE.findall(text)
        self._newline = found[0] if (found := re.search(r"\r\n|\r|\n", text)) else "\n"
        # A crash can leave a NUL in a file. It reads as a space, and is written back as it was.
        self._legible = [line.replace("\0", " ").rstrip("\r\n") for line in self._lines]
        self._items = find_items(tuple(self._legible))
        index_of = {item.line: index for index, item in enumerate(self._items)}
        parents = [index_of[item.parent.line] if item.parent else None for item in self._items]
        self.tasks = nest(link([self._task(item) for item in self._items]), parents)

    def with_notes(self, notes: Mapping[int, Note]) -> str:
        """Put each note under the task of that index, in place of any earlier one."""
        lines = list(self._lines)
        still_open = {task.fingerprint for task in self.tasks if not task.closed}
        above: dict[int, str] = {}
        for index, note in notes.items():
            item = self._items[index]
            if note.tick and not self.tasks[index].closed:
                lines[item.line] = _ticked(lines[item.line], item)
                above[item.line] = (
                    self._next_occurrence(item, note.at, still_open) if note.at else ""
                )
        for index, note in notes.items():
            item = self._items[index]
            indent = re.sub(r"[^\s>]", " ", item.box["bullet"])
            text = f"{indent}> lowtide: {self._plain(note.text)} (job {note.job_id})"
            if item.notes:
                lines[item.notes[0]] = text + _ending(lines[item.notes[0]])
            else:
                ending = _ending(lines[item.note_goes_after])
                lines[item.note_goes_after] += text + ending if ending else self._newline + text
        return "".join(above.get(number, "") + line for number, line in enumerate(lines))

    def with_tick(self, index: int) -> str:
        lines, item = list(self._lines), self._items[index]
        lines[item.line] = _ticked(lines[item.line], item)
        return "".join(lines)

    def with_task(self, title: str, note: str = "") -> str:
        """Add an open task at the end."""
        text = "".join(self._lines)
        if text and not _ending(text):
            text += self._newline
        added = [f"- [ ] {self._plain(title)}", *([f"  {self._plain(note)}"] if note else [])]
        return text + "".join(line + self._newline for line in added)

    def without(self, index: int) -> str:
        item = self._items[index]
        gone = {item.line, *item.notes}
        return "".join(line for number, line in enumerate(self._lines) if number not in gone)

    def _next_occurrence(self, item: Item, now: datetime, still_open: set[str]) -> str:
        """Its lines, unless it is there already. The notes come along, since its job needs them."""
        if not (step := self._words(item).step(now)):
            return ""
        title = next_title(item.box["text"], step, self._zone)
        lines, notes = [f"{item.box['bullet']}[ ] {title}"], []
        for below in item.body:
            if (text := next_note(line := _as_line(below), step, self._zone)) is not None:
                lines.append(self._legible[below.number].replace(line.text, text, 1))
                notes.append(line._replace(text=text))
        if read_words(title, tuple(notes), self._zone).task.fingerprint in still_open:
            return ""
        while not lines[-1].strip("> \t"):
            lines.pop()
        return "".join(line + self._newline for line in lines)

    def _plain(self, text: str) -> str:
        """One line in which a job's words cannot become a link, an image, HTML or a tag."""
        if self._adds_only_ascii:
            text = text.encode("ascii", errors="replace").decode()
        return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))

    def _words(self, item: Item) -> Words:
        below, is_open = tuple(map(_as_line, item.body)), not item.box["state"].strip()
        return read_words(item.box["text"], below, self._zone, is_open)

    def _task(self, item: Item) -> Task:
        task, state = self._words(item).task, item.box["state"].strip()
        closed = _CLOSED.get(state, f"marked [{state}]") if state else None
        note = NOTE.match(self._legible[item.notes[0]]) if item.notes else None
        above = (read_words(line, (), self._zone, False).task.other_tags for line in item.under)
        return replace(
            task,
            other_tags=task.other_tags.union(*above),
            closed=closed or ("archived" if item.is_archived else None),
            problem=item.problem or task.problem,
            where=f"line {item.line + 1}",
            noted_job=note["job"] if note else None,
            noted_failure=bool(note and note["job"] and note["state"] not in _DONE),
            noted_text=_ESCAPED.sub(r"\1", note["text"] or "").strip() if note else "",
        )


def _ticked(line: str, item: Item) -> str:
    start, end = item.box.span("state")
    return f"{line[:start]}x{line[end:]}"


def _as_line(below: Below) -> Line:
    return Line(below.text.rstrip(), below.is_literal, below.wraps, below.is_indented)


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]
