"""What a night has left: the branches to review, and the to-dos that have not run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from posixpath import normpath

from lowtide.dispatcher.health import SourceHealth
from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.dispatcher.todos.task import WAITS_FOR
from lowtide.jobs.policy.handlers import Handler, agents_among
from lowtide.jobs.query.records import JobRecord
from lowtide.service.standing import Standing, standings
from lowtide.store import Store

_TEST = re.compile(
    r"(^|/)(_*tests?_*|specs?|testdata|conftest|test_[^/]*|pytest|tox|\.mocharc|(jest|vitest)\.config)"
    r"([/.]|$)|[._-](tests?|spec)\.\w+$|Tests?\.\w+$"
)
# Where these programs look up what their `test` is.
_RECIPES = {
    **dict.fromkeys(["npm", "pnpm", "yarn", "bun"], "package.json"),
    "make": "Makefile",
    "just": "justfile",
}


@dataclass(frozen=True)
class Branch:
    """Other branches go by the ids of their jobs. The lists are empty unless it `is_here`."""

    job_id: str
    title: str
    state: str
    repo: str
    base: str
    diffstat: str
    check: str | None  # "passed", perhaps after some turns, or "failed"; None if none ran
    is_here: bool = False
    rests_on: list[str] = field(default_factory=list)
    conflicts_with: list[str] = field(default_factory=list)
    conflicts_with_base: list[str] = field(default_factory=list)  # the files
    tests_touched: list[str] = field(default_factory=list)  # with the check's own scripts


@dataclass(frozen=True)
class LeftTodo:
    source: str
    title: str
    is_held: bool  # Otherwise it waits, and will run by itself.
    reason: str
    job_id: str | None


def branches_of(jobs: Sequence[JobRecord], handlers: Mapping[str, Handler]) -> list[Branch]:
    checks = {name: agent.check for name, agent in agents_among(handlers).items()}
    found = standings(jobs)
    return [_branch(job, found.get(job.id), checks.get(job.handler or "", ())) for job in jobs]


def _branch(job: JobRecord, standing: Standing | None, check: Sequence[str]) -> Branch:
    details = job.receipt.details if job.receipt else {}
    place = details.get("repo", ""), details.get("base", "")
    work = details.get("diffstat", "unfinished work"), details.get("check")
    if not standing:
        return Branch(job.id, job.title, job.state, *place, *work)
    words = {normpath(word) for word in " ".join(check).split()}
    scripts = words | {_RECIPES[word] for word in words & _RECIPES.keys()}
    return Branch(
        job.id,
        job.title,
        job.state,
        *place,
        *work,
        is_here=True,
        rests_on=standing.rests_on,
        conflicts_with=standing.conflicts_with,
        conflicts_with_base=standing.conflicts_with_base,
        tests_touched=[path for path in standing.paths if path in scripts or _TEST.search(path)],
    )


def todos_left(store: Store, sources: Sequence[SourceHealth]) -> list[LeftTodo]:
    """The held ones first. Those that are not due yet, or not meant to run, are left out."""
    todos = [todo for source in sources for todo in _left_in(store, source.name)]
    return sorted(todos, key=lambda todo: not todo.is_held)


def _left_in(store: Store, source: str) -> Iterator[LeftTodo]:
    for task in read_snapshot(store, source):
        if task.verdict in ("held", "waiting") or task.reason.startswith(WAITS_FOR):
            job_id = task.job_id if task.verdict == "waiting" else None
            yield LeftTodo(source, task.title, task.verdict == "held", task.reason, job_id)
