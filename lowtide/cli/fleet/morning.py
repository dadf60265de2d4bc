"""The report's line for each branch to review, and for each to-do that has not run."""

import re
from collections.abc import Iterator, Sequence

from lowtide.base.text import first_few, one_line
from lowtide.service.morning import Branch, LeftTodo
from lowtide.service.report import MOST_LISTED


def branch_lines(branches: Sequence[Branch], *, is_brief: bool) -> Iterator[str]:
    for repo in dict.fromkeys(branch.repo for branch in branches):
        yield "\nTo review" + f" in {one_line(repo)}" * bool(repo and not is_brief)
        for branch in (branch for branch in branches if branch.repo == repo):
            title = "" if is_brief else f" {one_line(branch.title, 50)}"
            yield f"  {branch.job_id}{title}: {'; '.join(_facts(branch, is_brief))}"
    if branches:
        yield "    lowtide diff ID, lowtide keep ID..., lowtide drop ID"


def _facts(branch: Branch, is_brief: bool) -> Iterator[str]:
    def files(paths: Sequence[str]) -> str:
        return "" if is_brief else f" ({one_line(first_few(paths, 2), 80)})"

    if branch.state != "succeeded":
        yield branch.state
    if not is_brief:
        yield re.sub(r", (\d+) \w+\(([+-])\)", r" \2\1", branch.diffstat.replace(" changed", "", 1))
    yield f"check {branch.check}" if branch.check else "not checked"
    if branch.rests_on:
        yield f"rests on {first_few(branch.rests_on, 3)}"
    if branch.conflicts_with_base:
        yield f"conflicts with {branch.base}{files(branch.conflicts_with_base)}"
    if branch.conflicts_with:
        yield f"conflicts with {first_few(branch.conflicts_with, 3)}"
    if branch.tests_touched:
        yield f"changes tests{files(branch.tests_touched)}"
    if not branch.is_here:
        yield "its worktree is not on this host"


def todo_lines(todos: Sequence[LeftTodo]) -> Iterator[str]:
    if todos:
        yield "\nTo-dos that have not run"
    for todo in todos[:MOST_LISTED]:
        reason = f"in the queue; lowtide why {todo.job_id}" if todo.job_id else todo.reason
        yield f"  {one_line(todo.title, 60)} → {'held: ' * todo.is_held}{reason}"
    if more := todos[MOST_LISTED:]:
        yield f"  and {len(more):,} more"
        for source in dict.fromkeys(todo.source for todo in more):
            yield f"    lowtide sources show {source}"
