"""Work that can wait without a thread.

Steps are a generator that yields each future that it waits for. They go on in whichever thread
completes that future, which is an event loop's, so nothing after a yield may block.
"""

from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextvars import Context
from typing import Any, TypeVar, cast

T = TypeVar("T")
Steps = Generator[Future[Any], None, T]


def go_on_after(awaited: Future[Any], steps: Steps[T], on_done: Callable[[T], None]) -> None:
    """Returns at once. The steps must not raise."""

    def go_on() -> None:
        try:
            go_on_after(next(steps), steps, on_done)
        except StopIteration as end:
            on_done(end.value)

    # The future is completed in a job's context, and the steps must not be taken for that job's.
    awaited.add_done_callback(lambda _: Context().run(go_on))


def block_on(steps: Steps[T]) -> T:
    while True:
        try:
            wait([next(steps)])
        except StopIteration as end:
            return cast(T, end.value)
