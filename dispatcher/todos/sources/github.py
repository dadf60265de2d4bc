"""The open issues of a GitHub repository that carry a label. The label is the to-do's box."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache, partial
from typing import NamedTuple
from urllib.parse import quote

from lowtide.base.text import digest
from lowtide.dispatcher.router.channels.github import comment_body
from lowtide.dispatcher.settings import GitHubSourceSettings
from lowtide.dispatcher.todos.faults import reason_to_hold
from lowtide.dispatcher.todos.sources.github_api import GitHubApi, Json
from lowtide.dispatcher.todos.sources.source import Listing, Proposal, SourceError, TaskOutcome
from lowtide.dispatcher.todos.subtasks import with_ancestors
from lowtide.dispatcher.todos.task import Task
from lowtide.store import Store
from lowtide.store.keys import SOURCE

EVENT_LAG_S = 1.0
_SAME_MOMENT = timedelta(seconds=2)  # An event and its issue are stamped one after the other.
_KEEP_APPROVAL = timedelta(days=90)  # after the last poll that saw it


class _User(NamedTuple):
    id: int
    login: str


class GitHubSource:
    lags = True

    def __init__(self, settings: GitHubSourceSettings, store: Store | None) -> None:
        self.place = settings.lists()[0]
        self._settings = settings
        self._store = store
        self._api = GitHubApi(settings, store)
        self._label = settings.label.casefold()

    def close(self) -> None:
        self._api.client.close()

    def poll(self) -> Listing:
        is_allowed = cache(self._is_allowed)
        query = f"state=open&labels={quote(self._settings.label, safe='')}&direction=asc&"
        with _expecting_issues():
            # An issue can move from one page to the next while they are read.
            issues = {issue["number"]: issue for issue in self._api.pages("issues", query)}
            wanted = [issue for issue in issues.values() if "pull_request" not in issue]
            parent_of = partial(self._parent_of, {f"#{n}": issue for n, issue in issues.items()})
            tasks = [self._task_or_held(issue, is_allowed) for issue in wanted]
            return Listing([with_ancestors(task, parent_of) for task in tasks])

    def write_back(self, report: TaskOutcome) -> bool:
        path = f"issues/{report.task_id.partition('/')[0]}"
        with _expecting_issues():
            if not (issue := self._api.get(path)):
                return False
            body = comment_body(self._receipt(report))
            if all(comment["body"] != body for comment in self._api.pages(f"{path}/comments")):
                self._api.write("POST", f"{path}/comments", {"body": body})
            # A label that was set anew meanwhile asks for another run, and stays.
            if report.succeeded and report.task_id == self._id(issue, self._labelings(issue)):
                self._api.write("DELETE", f"{path}/labels/{quote(self._settings.label, safe='')}")
        return True

    def propose(self, proposals: Sequence[Proposal]) -> None:
        raise SourceError("a GitHub source has no outbox.")

    def close_proposal(self, mark: str) -> None:
        raise SourceError("a GitHub source has no outbox.")

    @contextmanager
    def throwaway(self, title: str) -> Iterator[str]:
        """GitHub deletes no issue for a token, so it is closed."""
        with _expecting_issues():
            issue = self._api.write("POST", "issues", {"title": title})
            path = f"issues/{issue['number']}"
        try:
            self._api.write("POST", f"{path}/labels", {"labels": [self._settings.label]})
            time.sleep(EVENT_LAG_S)
            yield self._id(issue, self._labelings(issue))
        finally:
            self._api.write("PATCH", path, {"state": "closed", "state_reason": "not_planned"})

    def is_completed(self, task_id: str) -> bool:
        with _expecting_issues():
            return self._label not in _labels(self._api.get(f"issues/{task_id.partition('/')[0]}"))

    def _parent_of(self, known: dict[str, Json], task: Task) -> Task | None:
        """Of a sub-issue's parent, only what can hold it. `known` gains those that are read."""
        url = known[task.where].get("parent_issue_url") or ""
        _, is_ours, number = url.lower().rpartition(f"/{self._settings.repo.lower()}/issues/")
        if not is_ours:
            return None
        if (where := f"#{int(number)}") not in known:
            known[where] = self._api.get(f"issues/{number}")
        if not (issue := known[where]):
            return None
        is_abandoned = issue["state"] == "closed" and issue.get("state_reason") == "not_planned"
        closed = "abandoned" if is_abandoned else None
        return Task(id=where, title="", tags=frozenset(_labels(issue)), closed=closed, where=where)

    def _task_or_held(self, issue: Json, is_allowed: Callable[[_User | None], bool]) -> Task:
        labelings: dict[str, Json] = {}
        try:
            return self._task(issue, labelings := self._labelings(issue), is_allowed)
        except Exception as error:
            return Task(
                id=self._id(issue, labelings),
                title=str(issue.get("title")),
                problem=reason_to_hold(error),
                where=f"#{issue['number']}",
            )

    def _task(
        self, issue: Json, labelings: dict[str, Json], is_allowed: Callable[[_User | None], bool]
    ) -> Task:
        settings = self._settings
        setters = {name: _user(event["actor"]) for name, event in labelings.items()}
        title, body = (
            issue["title"].strip(),
            (issue.get("body") or "").replace("\r\n", "\n").strip(),
        )
        task_id, problem = self._id(issue, labelings), None
        if not (setter := setters.get(self._label)):
            problem = "GitHub does not say who set its label"
        elif not is_allowed(setter):
            lack = "is not among `senders`" if settings.senders else "has no write access"
            problem = f"its label was set by {setter.login}, who {lack}"
        elif self._has_changed(
            task_id, digest(title, body), _is_touched(issue, labelings[self._label])
        ) and not is_allowed(_user(issue.get("user"))):
            problem = "its text may have changed since the label was set"
        # Other labels are left out, since any change of its tags would run a failed task again.
        choices = {settings.peak_tag, *map(str.casefold, settings.handlers)}
        chosen = {name for name in choices & setters.keys() if is_allowed(setters[name])}
        return Task(
            id=task_id,
            title=title,
            body="\n\n".join(filter(None, [body, issue.get("html_url")])),
            tags=frozenset(_labels(issue) & {settings.skip_tag, *chosen}),
            problem=problem and f"{problem}. It runs once an allowed person sets the label anew",
            where=f"#{issue['number']}",
        )

    def _labelings(self, issue: Json) -> dict[str, Json]:
        """For each label that it has, the event that set it."""
        last = {
            event["label"]["name"].casefold(): event
            for event in self._api.pages(f"issues/{issue['number']}/events")
            if event["event"] in ("labeled", "unlabeled")
        }
        return {name: event for name, event in last.items() if event["event"] == "labeled"}

    def _id(self, issue: Json, labelings: dict[str, Json]) -> str:
        """Each setting of the label is a task of its own."""
        return f"{issue['number']}/{labelings.get(self._label, {}).get('id', '')}"

    def _is_allowed(self, user: _User | None) -> bool:
        if not user or self._settings.senders:
            return bool(user and user.id in self._settings.senders)
        rights = self._api.get(f"collaborators/{quote(user.login, safe='')}/permission")
        return bool(rights and rights["permission"] in ("admin", "write"))

    def _has_changed(self, task_id: str, words: str, is_touched: bool) -> bool:
        """A label approves the words that were there, and their author can still edit them.

        If the issue `is_touched` before we first see it, nothing tells which words those were.
        """
        if not self._store:
            return False
        key = f"{SOURCE}github:approved:{digest(self.place, task_id)}"  # string: their digest
        with self._store.errors(), self._store.redis.pipeline(transaction=False) as pipeline:
            pipeline.set(key, "" if is_touched else words, nx=True, px=_KEEP_APPROVAL)
            pipeline.getex(key, px=_KEEP_APPROVAL)
            return bool(pipeline.execute()[1].decode() != words)

    def _receipt(self, report: TaskOutcome) -> str:
        facts, _, words = report.text.partition(" - ")
        detail = self._settings.reply_with
        if detail == "outcome" or not (detail or (self._api.get("") or {}).get("private")):
            words = ""
        return f"Job {report.job_id}: {facts}\n{words}"


def _user(fields: Json) -> _User | None:
    """None for an account that was deleted."""
    return _User(fields["id"], fields["login"]) if fields else None


def _is_touched(issue: Json, labeling: Json) -> bool:
    """Whether anything has happened to it since it got the label."""
    if not ((updated := issue.get("updated_at")) and (labeled := labeling.get("created_at"))):
        return False
    return datetime.fromisoformat(updated) - datetime.fromisoformat(labeled) > _SAME_MOMENT


def _labels(issue: Json) -> set[str]:
    return {label["name"].casefold() for label in issue["labels"]}


@contextmanager
def _expecting_issues() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError):
        raise SourceError("GitHub's reply is not as its API documents. Check `base_url`.") from None
