"""Runs a command: the job's text is its stdin, and its stdout is the job's result."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from lowtide.jobs.in_job.reporting import REPORT_VARIABLE
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.kinds.workplace import (
    in_workplace,
    lacks_variables,
    lacks_workplace,
    needed_variables,
)
from lowtide.jobs.meter.reported import USAGE_FIELDS
from lowtide.jobs.model.outcome import Happened
from lowtide.jobs.policy.handlers import CommandHandler
from lowtide.jobs.process.environment import job_variables
from lowtide.jobs.process.launch import Launch, cut_short, job_input, was_killed
from lowtide.jobs.process.output import Stream
from lowtide.jobs.process.result_file import ResultFile
from lowtide.jobs.process.supervision import Process
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.reports import Reports

_REPORT_BYTES = 1024 * 1024
_NOT_SPACE = re.compile(r"\S")


def lacks(handler: CommandHandler, host: Host, is_metered: bool) -> str | None:
    lack = lacks_variables(handler.env) or host.lacks_program(handler.argv[0])
    return lack or lacks_workplace(handler, host)


def run(handler: CommandHandler, host: Host, job: RunningJob) -> Happened:
    program, *words = handler.argv
    work = partial(_run_command, [host.program(program), *words], host)
    return in_workplace(handler, host, job, needed_variables(handler.env), work)


def _run_command(argv: Sequence[str], host: Host, launch: Launch) -> Happened:
    job, workspace = launch.job, launch.workspace
    result = ResultFile(host.workspaces.result_path(job))
    logged, stderr = (Stream(job.log.write, launch.secrets) for _ in range(2))

    def keep(chunk: bytes) -> None:
        result.write(chunk)
        logged.write(chunk)

    stdout = Stream(keep, launch.secrets.in_results)
    environment = {
        **launch.environment,
        **job_variables(job),
        REPORT_VARIABLE: workspace.scratch,
    }
    report_file = _ReportFile(launch)
    with Process(
        host.supervisors, argv, environment, workspace.path, stdin=job_input(job)
    ) as process:
        ending = process.follow(job, stdout, stderr, meanwhile=report_file.look)
    assert ending
    logged.close()

    output = stdout.excerpt() or stderr.excerpt()
    happened = cut_short(ending, job, argv[0], output)
    if happened is None and ending.status == 0:
        result.give_to(happened := Happened("succeeded", output=output))
    elif happened is None:
        error = ": ".join(filter(None, [ending.describe_exit(), stderr.last_line()]))
        happened = Happened("failed", output=output, error=error, traceback=stderr.ending())
        happened.is_interrupted = was_killed(ending)
    if happened.state != "succeeded":
        result.discard()
    report_file.finish()
    return happened


class _ReportFile:
    """One JSON object, or several in a row. The command may append to it or write it anew."""

    def __init__(self, launch: Launch) -> None:
        self._path, self._job, self._secrets = launch.workspace.scratch, launch.job, launch.secrets
        self._seen: tuple[int, int] | None = None
        self._opened: Reports | None = None

    @property
    def _reports(self) -> Reports:
        self._opened = self._opened or self._job.open_reports(self._secrets)
        return self._opened

    def look(self) -> None:
        """Count the use that it shows so far. Its last object may be half written."""
        with suppress(OSError):
            found = os.stat(self._path)
            if self._seen != (seen := (found.st_size, found.st_mtime_ns)):
                self._job.note_life()
                self._seen, (entries, _) = seen, self._read()
                used = [{name: e[name] for name in e.keys() & USAGE_FIELDS} for e in entries]
                self._reports.add(*used, afresh=bool(used))

    def finish(self) -> None:
        if not self._seen:  # The last look came after the command's end.
            return
        entries, problem = self._read()
        with suppress(OSError):
            os.unlink(self._path)
        self._reports.add(*entries, afresh=bool(entries))
        if problem:
            self._reports.complain(problem)

    def _read(self) -> tuple[list[dict[str, Any]], str | None]:
        entries: list[dict[str, Any]] = []
        try:
            with open(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                data = file.read(_REPORT_BYTES) or b""
            text, decoder, end = data.decode("utf-8-sig", "replace"), json.JSONDecoder(), 0
            while start := _NOT_SPACE.search(text, end):
                entry, end = decoder.raw_decode(text, start.start())
                if not isinstance(entry, dict):
                    raise ValueError('write a JSON object, like {"cost": 0.05}')
                entries.append(entry)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, RecursionError) as error:
            return entries, str(error)
        return entries, None
