"""Sends what a job says through `logging`, from INFO up, to that job's log."""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import cache

from lowtide.jobs.in_job.reporting import thread_job

_FORMAT = logging.Formatter("%(levelname)s %(name)s: %(message)s")
# These log each request's URL, which may hold a secret.
_TOO_OPEN = ("httpx", "httpx2")


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"{_FORMAT.format(record)}\n")
        except Exception:
            self.handleError(record)


class _ToThreadJob(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        others = [handler for handler in _handlers_of(record) if handler is not self]
        job = thread_job.get()
        if not (stream := job and job.stream("stderr")):
            # Python would do this, if we were not there.
            if not others and logging.lastResort and record.levelno >= logging.lastResort.level:
                logging.lastResort.handle(record)
        elif not any(getattr(h, "stream", None) in (sys.stdout, sys.stderr) for h in others):
            try:  # What a job prints is in its log already.
                stream.write(f"{_FORMAT.format(record)}\n".encode(errors="replace"))
            except Exception:
                self.handleError(record)


@cache
def start_in_child() -> None:
    """The root logger gets no handler, so that the job's own `basicConfig` still takes effect."""
    logging.lastResort = _ToStderr()
    _lower_levels()


def start_in_threads() -> Callable[[], None]:
    """Returns what undoes it."""
    root, handler = logging.getLogger(), _ToThreadJob()
    level, handlers = root.level, list(root.handlers)

    def was_heard(record: logging.LogRecord) -> bool:
        """The worker's own log gains nothing from the lower level."""
        is_by_root = not any(logger.level for logger in _loggers_of(record) if logger is not root)
        return not is_by_root or record.levelno >= level

    _lower_levels()
    for other in handlers:
        other.addFilter(was_heard)
    root.addHandler(handler)

    def stop() -> None:
        root.removeHandler(handler)
        root.setLevel(level)
        for other in handlers:
            other.removeFilter(was_heard)

    return stop


def _lower_levels() -> None:
    root = logging.getLogger()
    root.setLevel(min(root.level, logging.INFO))
    for logger in map(logging.getLogger, _TOO_OPEN):
        logger.setLevel(logger.level or logging.WARNING)


def _loggers_of(record: logging.LogRecord) -> Iterator[logging.Logger]:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        yield logger
        logger = logger.parent


def _handlers_of(record: logging.LogRecord) -> Iterator[logging.Handler]:
    return (handler for logger in _loggers_of(record) for handler in logger.handlers)
