"""Executions made by hand, for running handlers without a worker."""

import itertools

from lowtide.jobs.running.job import Execution

_numbers = itertools.count()


def execution(*args, timeout_s=60, idempotent=False, session=None, **kwargs):
    number = next(_numbers)
    return Execution(
        id=f"run-{number}",
        job_id=f"job-{number}",
        attempt=1,
        provider="default",
        account="default",
        tenant="default",
        args=list(args),
        kwargs=kwargs,
        timeout_s=timeout_s,
        idempotent=idempotent,
        session=session,
    )


def logged(execution):
    return execution.log.unsent()[1].decode(errors="replace")
