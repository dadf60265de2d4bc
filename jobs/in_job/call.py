"""Calls a job's function, in a child process or a thread, and says in plain data how it went."""

import json
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from lowtide.base.errors import UsageError
from lowtide.jobs.in_job.reporting import Listener, find_turned_away
from lowtide.jobs.in_job.typed import signature_if_typed

if TYPE_CHECKING:
    from lowtide.jobs.in_job.signature import Signature

RESULT_BYTES = 1024 * 1024
PARKED = "This job waits for a provider batch."  # in the meter's words, which an SDK quotes
ROW = "lowtide.row"  # among the keyword arguments, the columns that the function may ask for
_TRACEBACK_LENGTH = 16_000
# It finds a loaded module faster than `import_module` does. A child later replaces the name.
_import = __import__
_this_thread = threading.local()
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class Answer(NamedTuple):
    result_json: str | None = None  # None: it failed
    error: str = ""
    traceback: str = ""
    started: bool = True
    returned: bool = False  # its work is done, so that running it again would pay twice
    is_sound: bool = False  # nothing suggests that it left its process broken
    is_refused: bool = False  # it was not called, since the arguments do not fit it
    unstored: str = ""  # what it returned, as text, if that cannot be its result


def import_object(path: str) -> Any:
    """Unlike `pkgutil.resolve_name`, this does not hide a module's own failing imports."""
    parts = path.split(".")
    for length in range(len(parts) - 1, 0, -1):
        name = ".".join(parts[:length])
        try:
            _import(name)
        except ModuleNotFoundError as error:
            if length == 1 or not f"{name}.".startswith(f"{error.name}."):
                raise
        else:
            return reduce(getattr, parts[length:], sys.modules[name])
    raise ImportError(f"{path!r} is not a dotted path")


class Invocation:
    """One call of a job's function, in parts, so that an async one can be awaited in between.

    `context` is the job's own: what the job sets in it is gone with it.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._function: Any = None
        self._signature: Signature | None = None

    def begin(
        self,
        path: str,
        args: list[Any],
        kwargs: dict[str, Any],
        prepare: Callable[[], None] | None = None,
    ) -> Answer | Awaitable[Any]:
        """Never raises. `prepare` runs after the import."""
        try:
            function = self._function = import_object(path)
        except BaseException as error:
            problem = f"cannot import {path} from {sys.path[0]}: {_describe(error)}"
            return Answer(error=problem, traceback=_format_traceback(error), started=False)
        try:
            if ROW in kwargs:
                kwargs = _with_columns(function, args, kwargs)
            if signature := signature_if_typed(function):
                self._signature = signature
                args, kwargs = signature.load_arguments(args, kwargs)
        except BaseException as error:
            problem = str(error) if isinstance(error, UsageError) else _describe(error)
            return Answer(error=problem, is_refused=True)
        try:
            if prepare:
                prepare()
            self.context = copy_context()
            value = self.context.run(function, *args, **kwargs)
        except BaseException as error:
            return self.end(None, error)
        finally:
            _close_databases()
        return value if isinstance(value, Awaitable) else self.end(value, None)

    def end(self, value: Any, error: BaseException | None) -> Answer:
        """From what the function returned or raised. Never raises."""
        # A job that has not imported the module cannot have made one, and need not pay for it.
        then = getattr(sys.modules.get("lowtide.jobs.in_job.current"), "Then", None)
        if then and isinstance(value, then):
            try:
                value._tell_worker()
                return _serialize(None)
            except BaseException as refusal:
                error = refusal
        if error is None:
            return self._answer_with(value)
        if away := find_turned_away(error):
            self._listener({"hold": away.kind, "retry_after": away.retry_after})
            return Answer(error=str(away), is_sound=True)
        if PARKED in _describe(error):
            # Its next run is to find its SDK imported, which takes seconds.
            return Answer(error=PARKED, is_sound=True)
        if isinstance(error, SystemExit) and not error.code:
            return Answer("null", returned=True)
        started = not _was_not_entered(self._function, error)
        return Answer(error=_describe(error), traceback=_format_traceback(error), started=started)

    def _answer_with(self, value: Any) -> Answer:
        try:
            return _serialize(self._signature.dump_result(value) if self._signature else value)
        except Exception as misfit:
            return _unstored(f"cannot be stored. {misfit}", as_text(value))


def call(
    path: str,
    args: list[Any],
    kwargs: dict[str, Any],
    listener: Listener,
    *,
    prepare: Callable[[], None] | None = None,
) -> Answer:
    """The whole call, in this thread. Never raises."""
    invocation = Invocation(listener)
    begun = invocation.begin(path, args, kwargs, prepare)
    if isinstance(begun, Answer):
        return begun
    try:
        value = invocation.context.run(complete, begun)
    except BaseException as error:
        return invocation.end(None, error)
    finally:
        _close_databases()
    return invocation.end(value, None)


def _with_columns(function: Any, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A function asks for a column by having a parameter of its name."""
    from inspect import signature

    columns = kwargs[ROW]["columns"]
    given = {name: value for name, value in kwargs.items() if name != ROW}
    try:
        known = signature(function)
        bound = known.bind_partial(*args, **given).arguments
    except (TypeError, ValueError):  # It has no signature, or the call will say what is wrong.
        return given
    return given | {
        name: columns[name.casefold()]
        for name, it in known.parameters.items()
        if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)
        and name.casefold() in columns
        and name not in bound
    }


def _was_not_entered(function: Any, error: BaseException) -> bool:
    """Whether Python itself refused the arguments, perhaps behind a decorator."""
    name = getattr(function, "__qualname__", None)
    if type(error) is not TypeError or not _describe(error).startswith(f"TypeError: {name}() "):
        return False
    from inspect import unwrap
    from traceback import walk_tb

    code = getattr(unwrap(function), "__code__", None)
    return bool(code) and all(frame.f_code is not code for frame, _ in walk_tb(error.__traceback__))


def _close_databases() -> None:
    """Django reconnects only between requests, so a connection that dropped would stay dead."""
    if database := sys.modules.get("django.db"):
        with suppress(Exception):
            database.connections.close_all()


def complete(awaitable: Awaitable[Any]) -> Any:
    """The loop outlives the job, since a module's async clients are bound to their first one."""
    import asyncio

    if not hasattr(_this_thread, "loop"):
        _this_thread.loop = asyncio.new_event_loop()
    loop = _this_thread.loop
    try:
        return loop.run_until_complete(awaitable)
    finally:
        if leftovers := asyncio.all_tasks(loop):
            for task in leftovers:
                task.cancel()
            loop.run_until_complete(asyncio.wait(leftovers, timeout=1))


def leaves_a_task() -> bool:
    """One that has ignored its cancel would go on during the next async job."""
    loop = getattr(_this_thread, "loop", None)
    return bool(loop and sys.modules["asyncio"].all_tasks(loop))


def _serialize(value: Any) -> Answer:
    try:
        document = _encode(value)
    except Exception as error:
        return _unstored(f"is not JSON: {error}", as_text(value))
    encoded = document.encode(errors="backslashreplace")  # gives a lone surrogate its JSON escape
    if len(encoded) > RESULT_BYTES:
        problem = (
            f"takes {len(encoded):,} bytes and the limit is 1 MiB. "
            "Store it elsewhere, and return where."
        )
        return _unstored(problem, document)
    return Answer(encoded.decode(), returned=True, is_sound=True)


def _unstored(problem: str, text: str) -> Answer:
    error = f"the function ran, but its result {problem}"
    return Answer(error=error, returned=True, unstored=text)


def as_text(value: Any) -> str:
    """As near to JSON as it gets, so that a person can still use what was paid for."""

    def simplify(part: Any) -> Any:
        if hasattr(part, "model_dump"):  # as the replies of most SDKs have
            return part.model_dump(mode="json")
        text = repr(part)
        says_nothing = text == object.__repr__(part)
        return getattr(part, "__dict__", text) if says_nothing else text

    with suppress(Exception):
        return json.dumps(value, ensure_ascii=False, default=simplify)
    with suppress(Exception):
        return repr(value)
    return object.__repr__(value)


def _describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):  # Its own message names no cause.
        others = len(error.exceptions) - 1
        return _describe(error.exceptions[0]) + (f" (and {others} more)" if others else "")
    try:
        message = str(error)[:_TRACEBACK_LENGTH]
    except Exception:
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _format_traceback(error: BaseException) -> str:
    import traceback

    frames = error.__traceback__.tb_next if error.__traceback__ else None  # without our own
    return "".join(traceback.format_exception(type(error), error, frames))[-_TRACEBACK_LENGTH:]
