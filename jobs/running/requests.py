"""What a running job may ask its worker over the link, other than for a permit."""

import base64
import json
import threading
from typing import Any

from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.text import digest, one_line
from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import NextStep
from lowtide.jobs.model.request import JobRequest, option_in_force
from lowtide.jobs.model.result import why_unstored
from lowtide.jobs.model.tracing import Trace
from lowtide.jobs.policy.handlers import BaseHandler
from lowtide.jobs.query.records import JobRecord, fetch_many
from lowtide.jobs.running.cancellation import Cancellation
from lowtide.jobs.running.claim import Claim
from lowtide.jobs.submit.enqueue import BadRequest, Enqueuer
from lowtide.store import Script, Store

MOST_STAGES = 100
MOST_VALUE_BYTES = 16 * 1024
_LONGEST_NAME = 200
_INPUTS_A_PAGE = 500

_FOR_JOB = Script("jobs/for_job")


class Requests:
    next_step: NextStep | None = None

    def __init__(
        self,
        store: Store,
        enqueuer: Enqueuer,
        claim: Claim,
        handler: BaseHandler,
        cancellation: Cancellation,
        trace: Trace,
    ) -> None:
        self._store, self._enqueuer, self._handler = store, enqueuer, handler
        self._job, self._execution_id, self._policy = claim.job, claim.execution_id, claim.policy
        self._cancellation, self._trace = cancellation, trace
        self._spawning = threading.Lock()
        self._spawned: dict[str, int] = {}

    def answer(self, name: str, arguments: dict[str, Any]) -> Any:
        """Raises LowtideError for what the job may not have."""
        try:
            return getattr(self, f"_ask_{name}")(**arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from None

    def has_new_children(self) -> bool:
        return self._job.has_new_children or bool(self._spawned)

    def children(self) -> list[tuple[str, JobRecord | None, Any]]:
        """Those that it has just waited for: each one's id, record and result."""
        ids: list[str] = list(self._run("children"))
        results: list[Any] = []
        while page := self._inputs(len(results)):
            results += [why_unstored(result) or result for result in page]
        jobs = {job.id: job for job in fetch_many(self._store, ids)}
        return [(id_, jobs.get(id_), result) for id_, result in zip(ids, results, strict=True)]

    def _ask_is_canceled(self) -> bool:
        return self._cancellation.tell_job()

    def _ask_metadata(self) -> Any:
        return option_in_force("metadata", self._job.fields, None) or {}

    def _ask_progress(self, done: float | None, total: float | None, note: str) -> None:
        progress = {"done": done, "total": total, "note": one_line(note)}
        self._run("progress", json=json.dumps(progress, allow_nan=False))

    def _ask_spawn(
        self, handler: str, args: list[Any], kwargs: dict[str, Any], title: str | None
    ) -> str:
        job, allowed = self._job, self._handler.may_spawn
        if handler not in allowed:
            whose = f"handler {job.handler}" if job.handler else "a handler; this job has none"
            hint = did_you_mean(str(handler), allowed)
            raise UsageError(f"{handler!r:.80} is not in the `spawns` of {whose}. {hint}")
        # The id follows from what is asked for, and not from the order of asking. So a job that
        # runs again finds the same children, even if its threads ask in another order.
        asked = digest(job.id, job.stage, handler, args, kwargs)
        request = JobRequest(
            target=handler,
            args=args,
            kwargs=kwargs,
            title=title,
            tenant=job.lane.tenant,
            priority=job.lane.priority,
            allow_peak=job.lane.allow_peak,
            traceparent=self._trace.get("traceparent"),
            tracestate=self._trace.get("tracestate"),
        )
        parent = {"job": job.id, "execution": self._execution_id}
        with self._spawning:
            times = self._spawned.get(asked, 0)
            request.id = digest(asked, times)
            try:
                (child,) = self._enqueuer.enqueue([request], parent=parent)
            except BadRequest:
                # The policy may be unreadable, or have lost the handler since the job began. Then
                # the child is to wait for it, rather than fail a parent that has been paid for.
                as_begun = Enqueuer(self._store, self._policy)
                (child,) = as_begun.enqueue([request], parent=parent)
            self._spawned[asked] = times + 1
        return child.id

    def _ask_then(
        self, function: str | None, args: list[Any], kwargs: dict[str, Any], run_anyway: bool
    ) -> None:
        if self._job.stage >= MOST_STAGES:
            raise UsageError(f"A job may wait for its children {MOST_STAGES} times.")
        if function and not self._handler.is_function:
            raise UsageError("Only a function can go on in another function.")
        step = payload.encode(function or payload.HANDLER, args, kwargs).decode()
        self.next_step = NextStep(step, bool(run_anyway))

    def _ask_inputs(self, skipped: int) -> list[Any]:
        page = self._inputs(skipped)
        for number, result in enumerate(page, skipped + 1):
            if why := why_unstored(result):
                raise UsageError(f"Input {number} cannot be given: {why}")
        return page

    def _inputs(self, skipped: int) -> list[Any]:
        page = self._run("inputs", **{"from": int(skipped), "count": _INPUTS_A_PAGE})
        return [json.loads(base64.b64decode(stored) or "null") for stored in page]

    def _ask_read_board(self) -> dict[str, Any]:
        return {name: json.loads(text) for name, text in self._run("read_board").items()}

    def _ask_write_board(self, name: str, text: str | None) -> bool:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            raise UsageError(f"A name on the board is 1 to {_LONGEST_NAME} printable characters.")
        if text is not None:
            text = json.dumps(json.loads(text), allow_nan=False, ensure_ascii=False)
            if len(text.encode()) > MOST_VALUE_BYTES:
                raise UsageError("A value on the board may take 16 KiB. Return it as a result.")
        return bool(self._run("write_board", name=name, json=text))

    def _run(self, action: str, **request: Any) -> Any:
        request |= {"job": self._job.id, "execution": self._execution_id}
        reply = self._store.run(_FOR_JOB, request | {"action": action})
        if "problem" in reply:
            raise UsageError(f"That is refused: {reply['problem']}.")
        return reply.get("value")
