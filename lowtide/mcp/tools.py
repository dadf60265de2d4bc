"""What a model may do. The docstrings are what it reads.

Nothing here reaches a pause or the policy, and a job gets no option that would loosen its
handler's limits or take it past a peak.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from lowtide.base.errors import LowtideError, UsageError, did_you_mean
from lowtide.base.loose_json import value_as_text
from lowtide.base.names import current_user
from lowtide.base.units import format_money, parse_money
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.policy.handlers import Handler
from lowtide.jobs.policy.pools import handlers_behind, with_members
from lowtide.jobs.query.records import NEEDS_PERSON, STATES, JobRecord, NoSuchJob
from lowtide.service import Service
from lowtide.service.caller import Caller, Forbidden
from lowtide.service.requests import make_request
from lowtide.service.views import added_view, job_view, plain, why_view

MOST_CHARACTERS = 16_000  # of a result or a log in one reply, which the caller pays to read

_MOST_SEARCHED = 2000  # for the jobs of several allowed handlers
_LISTED = ("id", "state", "title", "handler", "needs_person", "summary", "cost", "created_at")

Reply = dict[str, Any]
JobId = Annotated[str, Field(description="The job's id.")]


def _text(description: str) -> Any:
    return Field(description=description)


@dataclass(frozen=True)
class Tools:
    _connect: Callable[[], Service]
    _allowed: tuple[str, ...]  # handlers; none stands for all

    def list_handlers(self) -> Reply:
        """The ways in which a job can be run. `add_job` takes one of these names."""
        return {
            "handlers": [
                {"name": name, **plain(handler.model_dump(include=_shown(handler)))}
                for name, handler in self._offered(self._handlers()).items()
            ]
        }

    # An option that is left out is "", not None: the SDK reads a text as JSON for any type but str.
    def add_job(
        self,
        handler: Annotated[str, _text("A name from `list_handlers`.")],
        text: Annotated[str, _text("The whole task. The job sees nothing of this conversation.")],
        title: Annotated[str, _text("What lists and receipts call it.")] = "",
        key: Annotated[str, _text("Adding the same key again adds nothing. Set it.")] = "",
        at: Annotated[str, _text('Start no sooner, like "22:00" or "2027-01-04 22:00".')] = "",
        deadline: Annotated[str, _text('Drop it unless it starts by then, or within "12h".')] = "",
        max_cost: Annotated[
            float | None, Field(description="Stop it at this cost. At most the handler's own.")
        ] = None,
        repo: Annotated[
            str, _text("The whole path of a repository in its handler's `repos`.")
        ] = "",
        after: Annotated[
            tuple[str, ...], _text("Ids of jobs that must succeed first. It builds on their work.")
        ] = (),
    ) -> Reply:
        """Queue a job, which costs money when it runs. It waits for the cheap hours by itself.

        Returns at once, with its id, what it waits for and its earliest start.
        """
        handlers = self._handlers()
        if handler not in (offered := self._offered(handlers)):
            hint = did_you_mean(handler, offered)
            raise Forbidden(f"There is no handler {handler!r:.80} for you to use. {hint}")
        if not text.strip():
            raise UsageError("The text is empty. Say what the job is to do.")
        max_cost = max_cost or None  # Some clients send 0 for a number that they leave unset.
        runners = handlers_behind(handler, handlers).values()
        caps = [runner.max_cost for runner in runners if runner.max_cost is not None]
        if max_cost is not None and caps and parse_money(max_cost) > min(caps):
            raise Forbidden(f"max_cost may be {format_money(min(caps))} at most for {handler}.")
        options = {"title": title, "key": key, "at": at, "deadline": deadline, "repo": repo}
        given = {name: value for name, value in options.items() if value}
        earlier = [self._visible(job_id) for job_id in after] or None
        request = make_request(
            {"target": handler, "text": text, "max_cost": max_cost, "after": earlier, **given}
        )
        return self._told(*self._service.jobs.submit([request]))

    def reply_to_job(
        self,
        id: JobId,
        text: Annotated[str, _text("The user's answer to its question, or a correction.")],
        key: Annotated[str, _text("Sending the same key again adds nothing. Set it.")] = "",
    ) -> Reply:
        """Answer or correct an agent whose job has ended. That costs money when it runs.

        A new job goes on in its session, under its limits. Returns at once, as `add_job` does.
        """
        return self._told(self._service.jobs.reply(self._visible(id), text, key=key or None))

    def list_jobs(
        self,
        state: Annotated[str, _text(f"One of {', '.join([*STATES, NEEDS_PERSON])}.")] = "",
        limit: Annotated[int, Field(ge=1, le=100)] = 20,
    ) -> Reply:
        """Jobs, the latest to change first. `is_complete` is false if there are more."""
        most = _MOST_SEARCHED if self._allowed else limit
        page = self._service.jobs.page({"state": state or None}, most)
        visible = self._among_allowed(page.jobs)
        views = map(job_view, visible[:limit])
        return {
            "jobs": [{name: view[name] for name in _LISTED} for view in views],
            "is_complete": page.cursor is None and len(visible) <= limit,
        }

    def explain_job(self, id: JobId) -> Reply:
        """Why a job waits, and when it can start. A reason's `fix` is for the user to run."""
        return dict(why_view(self._service.jobs.why(self._visible(id))))

    def read_job(self, id: JobId, offset: Annotated[int, Field(ge=0)] = 0) -> Reply:
        """A job's state, cost and result, and its question if it needs a person.

        A long result comes in parts: pass `next_offset` as `offset` for the next.
        """
        job, result = self._service.jobs.read_with_result(self._visible(id))
        if result is None:
            return {**job_view(job), "result": None, "next_offset": None}
        text = value_as_text(result)
        end = offset + MOST_CHARACTERS
        next_offset = end if end < len(text) else None
        return {**job_view(job), "result": text[offset:end], "next_offset": next_offset}

    def read_log(self, id: JobId, offset: Annotated[int, Field(ge=0)] | None = None) -> Reply:
        """The end of what a job has printed so far, or the part from the byte at `offset`."""
        log, has_ended = self._service.jobs.log(self._visible(id))
        start = max(0, len(log) - MOST_CHARACTERS) if offset is None else offset
        part = log[start : start + MOST_CHARACTERS].decode(errors="replace")
        return {"log": part, "offset": start, "size": len(log), "has_ended": has_ended}

    def cancel_job(self, id: JobId) -> Reply:
        """Cancel a job. One that waits ends at once. One that runs is asked to stop."""
        return job_view(self._service.jobs.cancel(self._visible(id)))

    @property
    def _service(self) -> Service:
        return self._connect().acting_for(Caller(current_user(), door="mcp"))

    def _told(self, added: Enqueued) -> Reply:
        try:
            return {**why_view(self._service.jobs.why(added.id)), "duplicate": added.duplicate}
        except LowtideError:  # The job is stored, and an error would have it added again.
            return added_view(added)

    def _handlers(self) -> dict[str, Handler]:
        if not (policy := self._service.fleet.policy()):
            raise UsageError("No policy is applied yet. Ask the user to run `lowtide apply`.")
        return policy.handlers

    def _offered(self, handlers: dict[str, Handler]) -> dict[str, Handler]:
        for name in sorted(set(self._allowed) - handlers.keys()):
            raise UsageError(f"--handler {name!r} is no handler. {did_you_mean(name, handlers)}")
        return {name: handlers[name] for name in self._allowed or handlers}

    def _among_allowed(self, jobs: list[JobRecord]) -> list[JobRecord]:
        if not self._allowed:
            return jobs
        allowed = with_members(self._allowed, self._handlers())
        return [job for job in jobs if job.handler in allowed]

    def _visible(self, job_id: str) -> str:
        if not self._among_allowed([job := self._service.jobs.read(job_id)]):
            raise NoSuchJob(job_id)
        return job.id


def _shown(handler: Handler) -> set[str]:
    """Not its program or its variables, which may hold secrets."""
    if handler.is_pool:
        return {"kind", "members"}
    places = "workspace", "repo", "repos"
    return {"kind", "agent", "provider", "timeout", "cost", "max_cost", *places}
