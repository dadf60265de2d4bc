"""The closing lines that an agent is asked for, since its exit status says little."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from lowtide.base.text import first_few
from lowtide.jobs.process.workspace import Checkout

ON_A_BRANCH = "Your folder is a git worktree. Do not commit: what you leave is committed for you."
CHECKED = "The task counts as finished only if this command then succeeds: {command}"
GO_ON = (
    b"You were interrupted for a reason that had nothing to do with your work, and may now go on. "
    b"Continue the task where you stopped, and do not repeat what is done. A command that was "
    b"running may have been cut off."
)
WORKTREE_REMADE = (
    b"\n\nYour folder has been made anew since your last turn. It has your earlier changes only if "
    b"they were kept, so look at the files before you rely on them."
)
EARLIER_WORK = (
    b"\n\nYour folder has what an earlier attempt at this task left. Look at it first, with "
    b"`git log --stat`, and do not make a change twice."
)
MAY_ADD_DEPENDENCIES = (
    b"\n\nIf the task needs a new dependency, you may add it to the project's list, such as "
    b"pyproject.toml or package.json. It is installed for you after your DONE, before the check."
)
_CAUGHT_UP = b"\n\nOthers' work has been merged into your folder, so its files may have changed."
_CONFLICTS = (
    "\n\nA merge has left conflicts in {paths}. Settle each by editing the file, so that it does "
    "what both sides meant, and remove all the markers (<<<<<<<, =======, >>>>>>>). For files that "
    "can have none, follow the CONFLICT note. The task is not finished while a marker is left."
)

_INSTRUCTIONS = """

---
You are running unattended: nobody can answer a question or approve anything.
{notes}Begin your final message with a sentence or two on the result.
If you found further work that deserves a to-do of its own, add a line for each:
FOLLOW-UP: <the task, understandable by itself>
End with one last line. If the whole task is finished, that line is just the word
DONE
If it is not, for any reason, that line is
BLOCKED: <what a person has to do or decide>
"""

_MARKUP = r"[\s*_`#>-]*"
_DONE = re.compile(rf"(?:^{_MARKUP}|(?<=[.!。！])[ *_`]{{0,8}})DONE[\s*_`.!。！✅]*$")
_BLOCKED = re.compile(rf"{_MARKUP}BLOCKED\b[\s*_`:：—-]*(.*)")
_FOLLOW_UP = re.compile(rf"{_MARKUP}FOLLOW[- ]?UP[*_`]*[:：][\s*_`]*(.*)")
_FILLER = re.compile(r"[\s`*_-]*")  # empty lines, rules and code fences


@dataclass(frozen=True, slots=True)
class Verdict:
    report: str  # the message without its closing lines
    done: bool = False
    blocked: str | None = None  # the reason
    follow_ups: tuple[str, ...] = ()


def about_worktree(checkout: Checkout) -> bytes:
    """What the agent is told after its task."""
    conflicts = _CONFLICTS.format(paths=first_few(checkout.conflicts, 50))
    notes = {
        WORKTREE_REMADE: checkout.is_remade,
        EARLIER_WORK: checkout.has_earlier_work,
        _CAUGHT_UP: checkout.has_caught_up,
        conflicts.encode(errors="replace"): checkout.conflicts,
    }
    return b"".join(note for note, applies in notes.items() if applies)


def instructions(notes: Iterable[str]) -> str:
    return _INSTRUCTIONS.format(notes="".join(f"{note}\n" for note in notes))


def read_verdict(message: str) -> Verdict:
    """DONE counts only at the very end, and never beside a BLOCKED."""
    lines: list[str] = []
    follow_ups: list[str] = []
    asked: list[str] = []  # BLOCKED and all that follows it
    for line in message.splitlines():
        if found := _FOLLOW_UP.match(line):
            follow_ups.append(found[1].strip(" *_"))
        elif found := _BLOCKED.match(line):
            asked.append(found[1].strip(" *_"))
        else:
            (asked or lines).append(line)
    blocked = _question(asked) if asked else None
    while lines and _FILLER.fullmatch(lines[-1]):
        last = lines.pop()
        if "```" in last and not (lines and _DONE.search(lines[-1])):
            lines.append(last)  # it closes a block of the report's own
            break
    done = bool(lines and (found := _DONE.search(lines[-1])))
    if done and found:
        lines[-1] = lines[-1][: found.start()]
    real = (task for task in follow_ups if task.lower().strip(".") not in ("", "none", "n/a"))
    return Verdict("\n".join(lines).strip(), done and blocked is None, blocked, tuple(real))


def _question(lines: list[str]) -> str:
    while lines and (_FILLER.fullmatch(lines[-1]) or _DONE.fullmatch(lines[-1])):
        if "```" in lines[-1] and sum("```" in line for line in lines) % 2 == 0:
            break  # it closes a block of the question's own
        lines = lines[:-1]
    return "\n".join(lines).strip() or "no reason given"
