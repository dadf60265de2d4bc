import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from lowtide.jobs.execution import Execution
from lowtide.jobs.handlers.runner import Runner

_numbers = itertools.count()


def execution(*args, timeout_s=60, idempotent=False, **kwargs):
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
    )


def logged(execution):
    return execution.log.unsent()[1].decode(errors="replace")


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = Runner(home=tmp_path / "home", private_paths=[tmp_path / "project" / "todo.md"])
    yield runner
    runner.close()


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit
