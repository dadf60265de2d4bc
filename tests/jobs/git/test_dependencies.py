"""An agent cannot install anything, so `setup` runs again for what it has declared."""

from pathlib import Path

import pytest

from lowtide.jobs.kinds.agent import sandbox
from tests.support.night import night as night

INSTALL = "echo >> runs.log; ! grep absent package.json || exit 3; cp package.json installed.log"


@pytest.fixture
def network():
    return "true"


@pytest.fixture
def project(night, repo, network):
    repo.commit({"package.json": "", "package-lock.json": ""})
    night.apply_agent(f"""
        setup = ["sh", "-ec", "{INSTALL}; tee made shop.txt package-lock.json < package.json"]
        check = ["cmp", "package.json", "installed.log"]
        check_turns = 1
        network = {network}
    """)
    return lambda script: night.fleet.job(night.run(script, target="agent"))


def runs_of_setup(job):
    return len(Path(job.workspace, "runs.log").read_text())


def test_a_new_dependency_is_installed_for_the_check_and_locked(project, night, repo):
    job = project("echo ms > package.json; touch new")
    assert job.receipt.details["check"] == "passed"
    assert "you may add it" in Path(job.workspace, "prompt.log").read_text()
    assert runs_of_setup(night.reply(job.id, "touch more")) == 2
    night.review.keep(job.id)
    assert (repo.path / "package-lock.json").read_text() == "ms\n"
    assert (repo.path / "shop.txt").read_text() == "one\ntwo\nthree\n"
    assert {"new", "more", "made"} & {*repo.files("main")} == {"new", "more"}
    assert repo.git("log", "--format=%s", "--", "new") == job.title


@pytest.mark.parametrize("network", ["false"])
def test_an_agent_without_the_network_cannot_have_setup_run_its_code(project):
    job = project("echo ms > package.json")
    assert (job.state, runs_of_setup(job)) == ("failed", 1)
    assert "you may add it" not in Path(job.workspace, "prompt.log").read_text()


def test_other_changes_do_not_run_setup_again(project):
    assert runs_of_setup(project("touch new")) == 1


def test_a_dependency_that_cannot_be_installed_goes_back_to_the_agent(project, night):
    job = project("echo absent > package.json")
    assert (job.state, job.receipt.error[:11]) == ("failed", "its `setup`")
    prompt = Path(job.workspace, "prompt.log").read_text()
    assert prompt.startswith("The task is not finished, since its `setup`")
    assert night.reply(job.id, "echo ms > package.json").state == "succeeded"


@pytest.mark.skipif(bool(sandbox.why_agents_are_exposed()), reason="needs bubblewrap")
def test_a_python_that_uv_downloads_outlasts_setup(night, repo, tmp_path, monkeypatch):
    (home := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(home))
    like_uv = "d=${UV_PYTHON_INSTALL_DIR:-~/.local/share/uv/python}; mkdir -p $d; touch $d/python"
    night.apply_agent(f'setup = ["sh", "-ec", "{like_uv}; ln -s $d/python python.log"]')
    job = night.run("test -e python.log; touch new", target="agent")
    assert night.fleet.job(job).state == "succeeded"
    assert repo.files(f"lowtide/{job}") == [".gitignore", "new", "shop.txt"]
