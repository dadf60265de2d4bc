"""Makes the threads of a job that runs in a thread belong to that job.

Python starts a thread with an empty context, so what it reported would be lost. A pool's thread
outlives the job that started it, so there each piece of work carries its job instead. A thread that
an import starts serves every job, and so belongs to none.
"""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lowtide.jobs.in_job.reporting import thread_job

_START, _SUBMIT = threading.Thread.start, ThreadPoolExecutor.submit


def install() -> None:
    threading.Thread.start = _start  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = _submit  # type: ignore[method-assign,assignment]


def uninstall() -> None:
    threading.Thread.start = _START  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = _SUBMIT  # type: ignore[method-assign]


def _start(thread: threading.Thread) -> None:
    if thread_job.get() and not _is_importing():
        thread.run = _in_this_job(thread.run)  # type: ignore[method-assign]
    _START(thread)


def _is_importing() -> bool:
    return any(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(None))


def _submit(
    pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Future[Any]:
    return _SUBMIT(pool, _in_this_job(work), *args, **kwargs)


def _in_this_job(work: Callable[..., Any]) -> Callable[..., Any]:
    job = thread_job.get()

    def run(*args: Any, **kwargs: Any) -> Any:
        thread_job.set(job)
        return work(*args, **kwargs)

    return run
