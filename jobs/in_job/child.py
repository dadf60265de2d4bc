"""The child process that runs one function after another for its worker.

Request  (dotted path, args, kwargs, variables, workspace, whether that is a fresh one,
         whether reports await an answer)
Replies  ("ready",) once, before any code of a job; then for each request
         any number of ("report", entry, whether it awaits an answer), then
         ("answer", fields, whether it may be used again, whether the workspace is set aside)
"""

import os
import socket
import sys
import threading
from collections.abc import Set
from functools import partial
from typing import Any

from lowtide.jobs.in_job import job_logging, reporting, spare, supervisor
from lowtide.jobs.in_job.call import call
from lowtide.jobs.in_job.freshness import this_child
from lowtide.jobs.model import tracing

_LINK_FD = 3
_STOCK = "lowtide.jobs.stock."
_TRACE_VARIABLES = {header.upper(): header for header in tracing.HEADERS}


def serve() -> None:
    directory, pid = os.getcwd(), os.getpid()
    sys.path.insert(0, directory)
    del sys.argv[1:]
    supervisor.adopt_orphans()  # so that having no child means that a job left no process behind
    os.set_inheritable(_LINK_FD, False)
    link, sending = socket.socket(fileno=_LINK_FD), threading.Lock()

    is_capped = False

    def listener(entry: dict[str, Any]) -> None:
        # At once, so that it counts even if the job is killed. Past a cap no answer
        # comes, so the job cannot pay for another step before it is stopped.
        with sending:
            supervisor.send(link, ("report", entry, is_capped))
            if is_capped:
                supervisor.receive(link)

    reporting.process_listeners.append(listener)
    supervisor.send(link, ("ready",))
    earlier_names: Set[str] = _TRACE_VARIABLES.keys()  # It may have inherited these.
    while request := supervisor.receive(link):
        path, args, kwargs, variables, workspace, is_fresh, is_capped = request
        if not path.startswith(_STOCK):  # RQ's jobs keep RQ's behaviour.
            job_logging.start_in_child()
        for name in earlier_names - variables.keys():
            os.environ.pop(name, None)
        for name, value in variables.items():
            os.environ[name] = value
        earlier_names = variables.keys()
        prepare = partial(_prepare, path, workspace, variables)
        answer = call(path, args, kwargs, listener, prepare=prepare)
        if os.getpid() != pid:  # the job forked, and this copy returned too
            os._exit(0)
        _flush()
        is_reusable = answer.is_sound and this_child.restore(directory) and not supervisor.reap({})
        is_set_aside = is_reusable and is_fresh and spare.set_aside(workspace)
        with sending:
            is_capped = False
            supervisor.send(link, ("answer", tuple(answer), is_reusable, is_set_aside))


def _prepare(path: str, workspace: str, variables: dict[str, str]) -> None:
    os.chdir(workspace)
    tracing.adopt(
        {header: variables[n] for n, header in _TRACE_VARIABLES.items() if n in variables}
    )
    this_child.note_import(path)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:  # The job may have closed or replaced it.
            continue
