"""The one event loop on which a worker's async functions run.

It lasts as long as the process, since a module's async clients are bound to their first loop.
"""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any, TypeVar

from lowtide.jobs.model.outcome import Happened
from lowtide.jobs.process.launch import timed_out
from lowtide.jobs.running.job import RunningJob

CLEAN_UP_S = 3.0  # how long a canceled task has for its `finally` blocks
BLOCKED_AFTER_S = 2.0
_MOST_THREADS = 1000  # for `asyncio.to_thread`, whose default of a few would be shared by all jobs

T = TypeVar("T")

logger = logging.getLogger(__name__)

_tasks_of_job: ContextVar[set[asyncio.Task[Any]]] = ContextVar("lowtide_tasks")
_starting = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Runs it on the loop, in a copy of the caller's context."""
    global _loop
    with _starting:
        _loop = _loop or Context().run(_open)  # The loop's own threads belong to no job.
    return asyncio.run_coroutine_threadsafe(coroutine, _loop)


async def supervise(
    awaitable: Awaitable[Any], job: RunningJob, keep_late: Callable[[Any], None]
) -> tuple[Any, BaseException | None] | Happened:
    """What it returned or raised, or the outcome if it was cut short. Its tasks end with it.

    `keep_late` gets what it returns on hearing of its timeout, which may have been paid for.
    """
    loop = asyncio.get_running_loop()
    tasks: set[asyncio.Task[Any]] = set()
    marked = _tasks_of_job.set(tasks)
    task = loop.create_task(_attempt(awaitable))
    _tasks_of_job.reset(marked)

    def cancel() -> None:
        loop.call_soon_threadsafe(task.cancel)

    with job.cancellation.calling(cancel):
        await asyncio.wait([task], timeout=job.timeout_s)
    is_late = not task.done()
    if left := [left for left in tasks if left.cancel()]:
        _, stubborn = await asyncio.wait(left, timeout=CLEAN_UP_S)
        if stubborn:
            job.log.note("a task ignored its cancellation, and still runs")
    if is_late:
        if task.done() and not task.cancelled() and (value := task.result()[0]) is not None:
            keep_late(value)
        return timed_out(job)
    value, error = (None, asyncio.CancelledError()) if task.cancelled() else task.result()
    if isinstance(error, asyncio.CancelledError) and job.cancellation.requested:
        return Happened("canceled")
    return value, error


async def _attempt(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


def _open() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_task_factory(_make_task)
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS, "lowtide-to-thread"))
    thread = threading.Thread(target=_run, args=[loop], name="lowtide-loop", daemon=True)
    thread.start()
    threading.Thread(target=_watch, args=[loop, thread], name="lowtide-watch", daemon=True).start()
    return loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        # One job's `sys.exit()` or `loop.stop()` must not strand the others.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def _make_task(
    loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any
) -> asyncio.Task[Any]:
    task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, **options)
    context = options.get("context")
    tasks = _tasks_of_job.get(None) if context is None else context.get(_tasks_of_job)
    if tasks is not None:
        tasks.add(task)
        task.add_done_callback(tasks.discard)
    return task


def _watch(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    """Names the code that holds up every async job, since not even a timeout can end it."""
    answered = threading.Event()
    while True:
        answered.clear()
        loop.call_soon_threadsafe(answered.set)
        if not answered.wait(BLOCKED_AFTER_S):
            stack = traceback.extract_stack(sys._current_frames()[thread.ident or 0])
            ours = [at for at, frame in enumerate(stack) if frame.filename == __file__][-1]
            logger.warning(
                "The event loop has been busy for %gs, and all async jobs wait for it. Await "
                "what blocks, or hand it to asyncio.to_thread. It is at:\n%s",
                BLOCKED_AFTER_S,
                "".join(traceback.format_list(stack[ours + 1 :][:8])).rstrip(),
            )
            answered.wait()
        time.sleep(BLOCKED_AFTER_S)
