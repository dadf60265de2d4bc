"""What `add` and `reply` say once their jobs are stored, and how they wait for the results."""

import sys
import time
from contextlib import suppress
from typing import Any

import typer

from lowtide.base.errors import RedisUnavailable
from lowtide.cli.output import complain, json_array, print_json, say
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.query.records import NoSuchJob
from lowtide.service import Service
from lowtide.service.views import added_view, job_view
from lowtide.service.waits import JobFailed

_EXPLAIN_EVERY_S = 3.0
_RECONNECT_EVERY_S = 0.5


def follow(
    service: Service, job: Enqueued, *, wait: bool, as_json: bool, has_deadline: bool = False
) -> None:
    """Tell of one job that has just been added."""
    view, explained = added_view(job), set[str]()
    # Only the id goes to stdout, or with `wait` only the result, so that a script can take it.
    if not as_json and not wait:
        say(job.id)
    if not as_json and job.duplicate:
        complain(f"That key was added before; its job is {job.state}.")
    if wait or (sys.stderr.isatty() and not as_json):
        _explain_wait(service, job.id, explained)
    if has_deadline:
        _warn_of_deadline(service, job)
    if wait:
        try:
            ended, has_failed = _await(service, job.id, explained, quietly=as_json)
            view |= ended
        except KeyboardInterrupt:
            # Whoever takes Ctrl-C for a cancel would add the job again, and pay twice.
            complain(
                f"Stopped waiting, but job {job.id} goes on. "
                f"`lowtide logs {job.id} -f` follows it, and `lowtide cancel {job.id}` ends it."
            )
            raise
    if as_json:
        print_json(view)
    if wait and has_failed:
        raise typer.Exit(1)


def await_all(service: Service, jobs: list[Enqueued], *, as_json: bool) -> None:
    """Prints the results in input order."""
    from lowtide.cli.jobs.batch import (
        follow_batch,  # Most commands add one job, and need none of it.
    )

    explained, has_failures = set[str](), False
    try:
        if jobs and sys.stderr.isatty():
            follow_batch(service, str(jobs[0].batch))
        elif jobs:
            _explain_wait(service, jobs[0].id, explained)
        with json_array(is_wanted=as_json) as print_item:
            for job in jobs:
                ended, has_failed = _await(service, job.id, explained, quietly=as_json)
                has_failures |= has_failed
                print_item(added_view(job) | ended)
    except KeyboardInterrupt:
        name = jobs[0].batch
        complain(
            f"Stopped waiting, but the jobs go on. `lowtide batch {name} --wait` follows them, "
            f"and `lowtide cancel --batch {name}` ends them."
        )
        raise
    if has_failures:
        raise typer.Exit(1)


def _explain_wait(service: Service, job_id: str, explained: set[str]) -> None:
    """Say what holds the job, unless that kind of reason has been given already."""
    try:
        causes = [(reason.code, f"{reason.detail}.") for reason in service.jobs.why(job_id).reasons]
    except RedisUnavailable as error:
        causes = [("redis", str(error))]
    except NoSuchJob:
        return
    for code, cause in causes[:1]:
        if code not in explained:
            explained.add(code)
            complain(f"Job {job_id} waits: {cause}")


def _warn_of_deadline(service: Service, job: Enqueued) -> None:
    with suppress(NoSuchJob):
        answer = service.jobs.why(job.id)
        if answer.job.state in ("waiting", "expired") and answer.misses_deadline:
            complain(f"Warning: job {job.id} cannot start before its deadline, so it expires.")


def _result_of(service: Service, job_id: str, explained: set[str]) -> Any:
    while True:
        try:
            return service.jobs.wait(job_id, _EXPLAIN_EVERY_S)
        except TimeoutError:
            pass
        except RedisUnavailable:
            time.sleep(_RECONNECT_EVERY_S)
        _explain_wait(service, job_id, explained)


def _await(
    service: Service, job_id: str, explained: set[str], *, quietly: bool
) -> tuple[dict[str, Any], bool]:
    """The ended job with its result, and whether it failed to give one."""
    try:
        result, has_failed = _result_of(service, job_id, explained), False
    except JobFailed as failure:
        complain(str(failure))
        result, has_failed = None, True
    if not quietly and isinstance(result, str):
        say(result.removesuffix("\n"))
    elif not quietly and result is not None:
        print_json(result)
    return job_view(service.jobs.read(job_id)) | {"result": result}, has_failed
