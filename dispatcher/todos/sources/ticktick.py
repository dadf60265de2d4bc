"""A list in TickTick or Dida365."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any
from urllib.parse import quote
from zoneinfo import ZoneInfo

from lowtide.base.dates import When
from lowtide.dispatcher.settings import TickTickList, TickTickSettings
from lowtide.dispatcher.todos.faults import reason_to_hold
from lowtide.dispatcher.todos.sources.marks import read_repo
from lowtide.dispatcher.todos.sources.source import Listing, Proposal, SourceError, TaskOutcome
from lowtide.dispatcher.todos.sources.ticktick_api import NotFound, TickTickApi
from lowtide.dispatcher.todos.subtasks import with_ancestors
from lowtide.dispatcher.todos.task import Task
from lowtide.store import Store

_CLOSED_BY_STATUS = {0: None, 2: "finished", -1: "abandoned"}
_SEE_LISTS = "`lowtide sources lists` shows the account's lists."
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"


@dataclass(frozen=True, slots=True)
class AccountList:
    id: str
    name: str
    archived: bool = False
    holds_notes: bool = False


class TickTickSource:
    lags = True

    def __init__(self, settings: TickTickSettings, zone: tzinfo, store: Store | None) -> None:
        self.place = f"{settings.region}:{settings.lists()[0]}"
        self._api = TickTickApi(settings, store)
        self._inbox = settings.inbox
        self._outbox = settings.outbox
        self._zone = zone
        self._closed_parents: dict[str, dict[str, Any]] = {}

    def close(self) -> None:
        self._api.close()

    def lists(self) -> list[AccountList]:
        """The account's lists, without the built-in inbox, which the API leaves out."""
        with self._expecting("lists"):
            return [
                AccountList(p["id"], p["name"], bool(p.get("closed")), p.get("kind") == "NOTE")
                for p in self._api.call("GET", "/project", polling=True)
            ]

    def poll(self) -> Listing:
        lists = self.lists()
        for role, given in [("inbox", self._inbox), ("outbox", self._outbox)]:
            if given and (problem := _problem_with(given, lists)):
                raise SourceError(f"the {role} {problem}. {_SEE_LISTS}")
        with self._expecting("tasks"):
            if listed := self._open_tasks(self._inbox, polling=True):
                return Listing(self._nested(listed))
        return Listing(self._lately_finished(), suspiciously_empty=True)

    def write_back(self, report: TaskOutcome) -> bool:
        path = self._path_of(report.task_id)
        try:
            task = self._fetch(report.task_id)
            if report.succeeded:
                self._complete(task, report)
        except NotFound:
            return False
        # Last, so that a refused comment does not keep the task open. A comment is the one write
        # that is known to leave every field of the task alone.
        comment = _untagged(f"lowtide: {report.text} (job {report.job_id})")
        with self._expecting("comments"):
            earlier = self._api.call("GET", f"{path}/comments") or []
            if all(other.get("title") != comment for other in earlier):
                self._api.call("POST", f"{path}/comment", {"title": comment})
        return True

    def propose(self, proposals: Sequence[Proposal]) -> None:
        assert self._outbox
        if problem := _problem_with(self._outbox, self.lists()):
            raise SourceError(f"the outbox {problem}. {_SEE_LISTS}")
        with self._expecting("tasks"):
            there = [fields.get("content") or "" for fields in self._open_tasks(self._outbox)]
        for proposal in proposals:
            if not any(proposal.mark in content for content in there):
                fields = {
                    "projectId": self._outbox.id,
                    "title": _untagged(proposal.title),
                    "content": _untagged(f"{proposal.note} {proposal.mark}"),
                }
                self._api.call("POST", "/task", fields)

    def close_proposal(self, mark: str) -> None:
        assert self._outbox
        project = f"/project/{quote(self._outbox.id, safe='')}"
        with self._expecting("tasks"), suppress(NotFound):
            for fields in self._open_tasks(self._outbox):
                if mark in (fields.get("content") or ""):
                    self._api.call(
                        "POST", f"{project}/task/{quote(fields['id'], safe='')}/complete"
                    )

    @contextmanager
    def throwaway(self, title: str) -> Iterator[str]:
        due = (datetime.now(UTC) - timedelta(minutes=5)).strftime(_TIME_FORMAT)
        fields = {"projectId": self._inbox.id, "title": title, "dueDate": due, "isAllDay": False}
        with self._expecting("task"):
            # A write may be answered with no body, and then only the title finds the task.
            made = self._api.call("POST", "/task", fields) or next(
                (task for task in self._open_tasks(self._inbox) if task.get("title") == title), None
            )
            if not made:
                raise SourceError(f"the new task is not in the list yet. Delete {title!r} by hand.")
            task_id = made["id"]
        try:
            yield task_id
        finally:
            self._api.call("DELETE", self._path_of(task_id))

    def is_completed(self, task_id: str) -> bool:
        return self._fetch(task_id).closed == "finished"

    def _path_of(self, task_id: str) -> str:
        return f"/project/{quote(self._inbox.id, safe='')}/task/{quote(task_id, safe='')}"

    def _fetch(self, task_id: str) -> Task:
        with self._expecting("task"):
            return self._task(self._api.call("GET", self._path_of(task_id)))

    def _open_tasks(self, given: TickTickList, *, polling: bool = False) -> list[dict[str, Any]]:
        data = self._api.call("GET", f"/project/{quote(given.id, safe='')}/data", polling=polling)
        # An unknown id is answered with `200 {}`. The built-in inbox alone has no "project".
        if not data or not (given.is_builtin_inbox or "project" in data):
            raise SourceError(
                f"{self._api.service} sent nothing for the list {given.name!r}, as it does for an "
                f"unknown id. {_SEE_LISTS}"
            )
        return list(data.get("tasks") or [])

    def _nested(self, listed: Sequence[dict[str, Any]]) -> list[Task]:
        """A parent that is not listed is asked for, since it may be abandoned or `#manual`."""
        known = {fields["id"]: fields for fields in listed}
        closed, self._closed_parents = self._closed_parents, {}

        def parent_of(task: Task) -> Task | None:
            if (parent_id := known[task.id].get("parentId")) and parent_id not in known:
                fields = closed.get(parent_id)
                with suppress(NotFound):
                    fields = fields or self._api.call("GET", self._path_of(parent_id), polling=True)
                known[parent_id] = fields or {}
                # It cannot change without being listed again, and requests are scarce.
                if fields and fields.get("status"):
                    self._closed_parents[parent_id] = fields
            return self._task_or_held(known[parent_id]) if known.get(parent_id) else None

        return [with_ancestors(self._task_or_held(fields), parent_of) for fields in listed]

    def _complete(self, task: Task, report: TaskOutcome) -> None:
        """A repeating task moves on with each completion. It is taken past all the occurrences
        that have come, so that an overdue series runs once, and a second try skips none.
        """
        done_until = max(report.occurrence or 0, report.at.timestamp() if report.at else 0)
        while not task.closed and not (task.repeats and (task.occurrence or 0) > done_until):
            self._api.call("POST", f"{self._path_of(task.id)}/complete")
            before = task.occurrence
            if not task.repeats or (task := self._fetch(task.id)).occurrence == before:
                return

    def _lately_finished(self) -> list[Task]:
        """Evidence that an empty list is empty because the person finished its tasks."""
        now = datetime.now(UTC)
        query = {
            "projectIds": [self._inbox.id],
            "startDate": (now - timedelta(days=1)).strftime(_TIME_FORMAT),
            "endDate": (now + timedelta(days=1)).strftime(_TIME_FORMAT),
        }
        with suppress(SourceError), self._expecting("tasks"):
            found = self._api.call("POST", "/task/completed", query, polling=True)
            return [task for task in map(self._task, found or []) if task.closed]
        return []

    def _task_or_held(self, fields: dict[str, Any]) -> Task:
        task_id = fields["id"]  # Without one it is no task, and the whole reply is in doubt.
        try:
            return self._task(fields)
        except Exception as error:
            title, problem = str(fields.get("title")), reason_to_hold(error)
            return Task(id=task_id, title=title, problem=problem, where=task_id)

    def _task(self, fields: dict[str, Any]) -> Task:
        start = due = problem = None
        try:
            start, due = _dates(fields, self._zone)
        except (ValueError, TypeError, KeyError, OverflowError, OSError):
            problem = "its date or time zone is unreadable. Set the date again"
        rows = [
            f"- [{'x' if row.get('status') else ' '}] {row.get('title', '')}"
            for row in fields.get("items") or []
        ]
        text = fields.get("desc" if fields.get("kind") == "CHECKLIST" else "content") or ""
        closed = _CLOSED_BY_STATUS.get(fields.get("status") or 0, "not open")
        return Task(
            id=fields["id"],
            title=(fields.get("title") or "").strip(),
            body="\n".join([text, *rows]).strip(),
            start=start,
            due=due,
            tags=frozenset(tag.casefold() for tag in fields.get("tags") or []),
            priority=int(fields.get("priority") or 0),
            repo=read_repo(fields.get("title") or ""),
            repeats=bool(fields.get("repeatFlag")),
            closed="a note" if fields.get("kind") == "NOTE" else closed,
            problem=problem,
            where=fields["id"],
        )

    @contextmanager
    def _expecting(self, what: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, AttributeError, ValueError):
            raise SourceError(
                f"{self._api.service}'s reply does not describe the {what} as its API documents. "
                "Check `base_url`."
            ) from None


def _problem_with(given: TickTickList, lists: Sequence[AccountList]) -> str | None:
    if given.is_builtin_inbox:
        return None
    found = next((other for other in lists if other.id == given.id), None)
    namesakes = [other for other in lists if other.name.strip() == given.name.strip()]
    if not found:
        hint = f"; the list {given.name!r} has the id {namesakes[0].id!r}" if namesakes else ""
        return f"has the unknown id {given.id!r}{hint}"
    if found not in namesakes:
        return f"{given.id!r} is named {found.name!r}, not {given.name!r}"
    if found.archived:
        return f"{given.name!r} is archived: restore it, or choose another"
    if found.holds_notes:
        return f"{given.name!r} is a list of notes: choose a list of tasks"
    if sum(not other.archived for other in namesakes) > 1:
        return f"{given.name!r} has a duplicate name, so a to-do could land in either: rename one"
    return None


def _dates(fields: dict[str, Any], default_zone: tzinfo) -> tuple[When | None, When | None]:
    zone = ZoneInfo(fields["timeZone"]) if fields.get("timeZone") else default_zone

    def read(name: str) -> When | None:
        if not fields.get(name):
            return None
        moment = datetime.fromisoformat(fields[name])
        when = When(moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(zone))
        return when.start_of_day() if fields.get("isAllDay") else when

    start, due = read("startDate"), read("dueDate")
    if start and due and due.all_day and start.moment < due.moment:
        due = due.start_of_day(days_later=-1)  # a range of days ends at the midnight after its last
    return start, due


def _untagged(text: str) -> str:
    """The service turns "#word" into a tag, and a job's words must not tag anything."""
    return text.replace("#", "＃")
