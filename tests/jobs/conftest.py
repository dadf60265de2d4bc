from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.executions import Runner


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
