"""Lets each job meet a reused child as its function's import left it, or has the child replaced."""

import _signal  # type: ignore[import-not-found]
import builtins
import decimal
import gc
import locale
import os
import resource
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from lowtide.jobs.in_job.call import leaves_a_task
from lowtide.jobs.in_job.leftovers import leaves_a_thread

MOST_GROWTH_BYTES = 256 * 1024 * 1024
MOST_LEAKED_FILES = 100

_SIGNALS = (
    *(signal.SIGALRM, signal.SIGCHLD, signal.SIGHUP, signal.SIGINT),
    *(signal.SIGPIPE, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
)
_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE)
_STREAMS = ("stdin", "stdout", "stderr")


class _Setting(NamedTuple):
    """Something that holds for a whole process. Without `write`, a change cannot be undone."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None


def _read_environment() -> Any:
    """`os.environ.copy` would take longer than all the other settings together."""
    return os.environ._data.copy()  # type: ignore[attr-defined]


def _write_environment(variables: dict[bytes, bytes]) -> None:
    os.environb.clear()
    os.environb.update(variables)
    time.tzset()


def _read_umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _read_logging() -> Any:
    """Before its import, `logging` counts as it will be after."""
    if not (logging := sys.modules.get("logging")):
        return 30, [], [], 0
    root = logging.root
    return root.level, list(root.handlers), list(root.filters), root.manager.disable


def _write_logging(saved: Any) -> None:
    logging = sys.modules["logging"]
    level, logging.root.handlers, logging.root.filters, disabled = saved
    logging.root.setLevel(level)
    logging.disable(disabled)


def _read_decimals() -> Any:
    context = decimal.getcontext()
    return context.prec, context.rounding, context.traps.copy()


def _write_decimals(saved: Any) -> None:
    context = decimal.getcontext()
    context.prec, context.rounding, context.traps = saved


def _attribute(owner: object, name: str) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _list(owner: object, name: str) -> _Setting:
    return _Setting(lambda: list(getattr(owner, name)), partial(setattr, owner, name))


def _handler(number: int) -> _Setting:
    """`signal.getsignal` is many times slower, since it tries to make an enum of each handler."""
    return _Setting(partial(_signal.getsignal, number), partial(signal.signal, number))


_ENVIRONMENT = _Setting(_read_environment, _write_environment)
_SETTINGS = (
    _ENVIRONMENT,
    _Setting(_read_umask, os.umask),
    _Setting(_read_logging, _write_logging),
    _Setting(_read_decimals, _write_decimals),
    _Setting(partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)),
    _Setting(socket.getdefaulttimeout, socket.setdefaulttimeout),
    _Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    _Setting(gc.isenabled, lambda was: gc.enable() if was else gc.disable()),
    _Setting(lambda: signal.getitimer(signal.ITIMER_REAL)[0] > 0, lambda _: signal.alarm(0)),
    _list(sys, "path"),
    _list(sys, "argv"),
    _list(warnings, "filters"),
    *(_attribute(sys, name) for name in _STREAMS),
    *map(_handler, _SIGNALS),
    *(_Setting(partial(attrgetter(f"__{name}__.closed"), sys)) for name in _STREAMS),
    *(_Setting(partial(resource.getrlimit, limit)) for limit in _LIMITS),
    _Setting(lambda: (os.geteuid(), os.getegid(), os.getpriority(os.PRIO_PROCESS, 0))),
)


def _read(setting: _Setting) -> Any:
    try:
        return setting.read()
    except Exception:  # A stream may be detached, or a module half imported.
        return None


def _read_settings() -> list[Any]:
    try:
        return [setting.read() for setting in _SETTINGS]
    except Exception:
        return [_read(setting) for setting in _SETTINGS]


def _holds_closed_loop() -> bool:
    """After `asyncio.run`, a client that a module keeps would fail in the next job.

    It searches all objects, so it is asked only after a function's first job.
    """
    if not (asyncio := sys.modules.get("asyncio")):
        return False
    gc.collect()
    kind = asyncio.SelectorEventLoop
    return any(type(loop) is kind and loop.is_closed() for loop in gc.get_referrers(kind))


class _Freshness:
    def __init__(self) -> None:
        self.is_spoiled = False
        self._function = ""
        self._saved: list[Any] = []
        self._modules = 0
        self._set_by_imports: dict[ContextVar[Any], Any] = {}
        self._threads_of_imports: set[threading.Thread] = set()
        self._import = builtins.__import__
        self._is_watching = self._is_importing = False
        self._warmed_up: set[str] = set()
        self._bytes = self._files = self._leaked_bytes = self._leaked_files = 0

    def note_import(self, function: str) -> None:
        """The job's function has been imported, and is about to be called."""
        if (function, len(sys.modules)) == (self._function, self._modules):
            # Since the last job's changes were undone, only this job's variables were set.
            self._saved[_SETTINGS.index(_ENVIRONMENT)] = _read(_ENVIRONMENT)
        else:
            self._saved = _read_settings()
            self._threads_of_imports = set(threading.enumerate())
        self._function, self._modules, self.is_spoiled = function, len(sys.modules), False
        if not self._is_watching:
            self._is_watching, self._import = True, builtins.__import__
            builtins.__import__ = self._import_and_keep

    def _import_and_keep(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """What an import inside a job sets up must stay, since no later job would run it again."""
        is_relative = len(args) > 3 and args[3]  # Its name does not tell whether it is loaded.
        if name in sys.modules or is_relative or self._is_importing:
            return self._import(name, *args, **kwargs)
        self._is_importing, before = True, _read_settings()
        context, is_explained = copy_context(), not self._has_imported()
        threads = set(threading.enumerate())
        try:
            return self._import(name, *args, **kwargs)
        finally:
            self._is_importing = False
            if threading.current_thread() is threading.main_thread():
                self._threads_of_imports |= set(threading.enumerate()) - threads
            for index, after in enumerate(_read_settings()):
                if after != before[index]:
                    self.is_spoiled |= before[index] != self._saved[index]
                    self._saved[index] = after
            for variable, value in copy_context().items():
                if variable not in context or context[variable] is not value:
                    self._set_by_imports[variable] = value
            if is_explained:
                self._modules = len(sys.modules)

    def restore(self, directory: str) -> bool:
        """Undo what the job changed. False if the process is unfit for another."""
        try:
            if leaves_a_thread(self._threads_of_imports) or leaves_a_task():
                return False
            os.chdir(directory)
            while self._set_by_imports:
                ContextVar.set(*self._set_by_imports.popitem())
            return not self.is_spoiled and self._undo_changes() and not self._has_leaked()
        except Exception:
            return False

    def _undo_changes(self) -> bool:
        if (present := _read_settings()) == self._saved:
            return True
        for setting, value, saved in zip(_SETTINGS, present, self._saved, strict=True):
            if value == saved:
                continue
            # An import that went unwatched may have made the change, and would not make it again.
            if not setting.write or self._has_imported():
                return False
            setting.write(saved)
        self._saved = _read_settings()  # The process now uses the very lists that were saved.
        return True

    def _has_imported(self) -> bool:
        added = list(sys.modules)[self._modules :]
        return any(name.partition(".")[0] not in sys.stdlib_module_names for name in added)

    def _has_leaked(self) -> bool:
        """What a function's first job takes, such as a model that it loads, is no leak."""
        size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        size *= 1 if sys.platform == "darwin" else 1024
        os.close(files := os.dup(0))  # The lowest free number counts those in use.
        if self._function in self._warmed_up:
            self._leaked_bytes += size - self._bytes
            self._leaked_files += files - self._files
        elif _holds_closed_loop():
            return True
        self._warmed_up.add(self._function)
        self._bytes, self._files = size, files
        return self._leaked_bytes > MOST_GROWTH_BYTES or self._leaked_files > MOST_LEAKED_FILES


this_child = _Freshness()
