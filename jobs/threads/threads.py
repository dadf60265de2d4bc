"""Runs Python functions inside the worker: the fastest way, and the least contained.

Such a function shares the worker's directory and environment. A plain one has its slot's thread,
and nothing can end it. An async one moves to the event loop, where a timeout or a cancel does.
"""

import sys
import time
from collections.abc import Awaitable, Iterable
from concurrent.futures import wait
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TextIO

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.in_job import job_logging, reporting
from lowtide.jobs.in_job.call import Answer, Invocation, as_text
from lowtide.jobs.meter import real_keys
from lowtide.jobs.model import tracing
from lowtide.jobs.model.outcome import Happened, host_fault
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.process.launch import describe_timeout
from lowtide.jobs.running.answers import read_answer
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.steps import Steps
from lowtide.jobs.threads import inheritance
from lowtide.jobs.threads.thread_job import LazyThreadJob

_LAST_PROGRESS_S = 1.0
_CANNOT_STOP = "asked to stop, but a plain function in a thread runs on until it returns"


class _Diverted:
    """Stands in for sys.stdout or sys.stderr, and sends what a job prints to that job's log."""

    def __init__(self, name: str, original: TextIO) -> None:
        self.original = original
        self._name = name

    def write(self, text: str) -> int:
        if (job := reporting.thread_job.get()) and (stream := job.stream(self._name)):
            stream.write(text.encode(errors="replace"))
            return len(text)
        return self.original.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class Threads:
    def __init__(self, directory: str) -> None:
        if sys.path[:1] != [directory]:
            sys.path.insert(0, directory)
        for name in ("stdout", "stderr"):
            setattr(sys, name, _Diverted(name, getattr(sys, name)))
        inheritance.install()
        self._on_loop: dict[str, RunningJob] = {}
        self._stop_logging = job_logging.start_in_threads()

    def run(self, function: str, job: RunningJob, secrets: Secrets) -> Happened | Steps[Happened]:
        real_keys.hide(job.claim.policy)
        run = _Run(job, secrets)
        begun = copy_context().run(run.begin, function)
        return begun if isinstance(begun, Happened) else self._go_on_in_loop(run, job, begun)

    def _go_on_in_loop(
        self, run: "_Run", job: RunningJob, begun: Awaitable[Any]
    ) -> Steps[Happened]:
        from lowtide.jobs.threads import event_loop

        try:
            ended = run.invocation.context.run(event_loop.start, run.finish(begun))
        except (OSError, RuntimeError) as error:
            return host_fault(f"this host has no room for an event loop: {error}")
        self._on_loop[job.claim.execution_id] = job
        yield ended
        del self._on_loop[job.claim.execution_id]
        return ended.result()

    def close(self) -> None:
        for job in self._on_loop.copy().values():
            job.stop()
        inheritance.uninstall()
        real_keys.put_back()
        self._stop_logging()
        for name in ("stdout", "stderr"):
            if isinstance(stream := getattr(sys, name), _Diverted):
                setattr(sys, name, stream.original)


class _Run:
    def __init__(self, job: RunningJob, secrets: Secrets) -> None:
        self._job, self._secrets, self._thread_job = job, secrets, LazyThreadJob(job, secrets)
        self._is_called, self._is_in_time = False, True
        self.invocation = Invocation(self._thread_job.report)

    def begin(self, function: str) -> Happened | Awaitable[Any]:
        """In the slot's thread, and in a context that becomes the job's."""
        job = self._job
        reporting.thread_job.set(self._thread_job)
        with job.cancellation.calling(self._explain):
            begun = self.invocation.begin(function, job.args, job.kwargs, self._prepare)
        if not self._is_in_time:
            return self._conclude(Happened("canceled", usage=NOTHING_USED))
        if not isinstance(begun, Answer):
            return begun
        if sent := self._thread_job.progress_sent:
            wait([sent], _LAST_PROGRESS_S)
        return self._if_it_gave_up(self._conclude(begun))

    async def finish(self, awaitable: Awaitable[Any]) -> Happened:
        import asyncio

        from lowtide.jobs.threads.event_loop import supervise

        end = await supervise(awaitable, self._job, self._keep_late)
        answer = end if isinstance(end, Happened) else self.invocation.end(*end)
        if sent := self._thread_job.progress_sent:
            await asyncio.wait([asyncio.wrap_future(sent)], timeout=_LAST_PROGRESS_S)
        happened = self._conclude(answer)
        if (meter := self._job.meter) and meter.bill.open_calls:  # The loop must not wait for them.
            await asyncio.to_thread(self._job.hear)
        return happened

    def _prepare(self) -> None:
        self._is_called = True
        if self._job.cancellation.requested:  # An import can take seconds.
            self._is_in_time = False
            raise InterruptedError
        self._job.cancellation.times_out_at = time.monotonic() + self._job.timeout_s
        if trace := self._job.trace:  # Its context is new, so it has no earlier trace.
            tracing.adopt(trace)

    def _explain(self) -> None:
        if self._is_called:
            self._job.log.note(_CANNOT_STOP)

    def _keep_late(self, value: Any) -> None:
        self._job.log.note_returned(self._secrets.in_results.mask(as_text(value)))

    def _conclude(self, answer: Answer | Happened) -> Happened:
        printed = self._thread_job.end()
        if isinstance(answer, Happened):
            answer.output = printed
            return answer
        return read_answer(answer, printed, self._job.log, self._secrets)

    def _if_it_gave_up(self, happened: Happened) -> Happened:
        """A plain function stops by returning or raising, so only the cause tells how it ended."""
        cancellation = self._job.cancellation
        if cancellation.requested and happened.state == "failed" and not happened.needs_person:
            return replace(happened, state="canceled")
        if cancellation.has_told_timeout and not cancellation.requested:
            if happened.result_json and happened.result_json != "null":
                self._job.log.note_returned(happened.result_json)
            happened.error, happened.is_interrupted = describe_timeout(self._job), True
            return replace(happened, state="failed", result_json=None)
        return happened
