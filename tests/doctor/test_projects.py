"""The trial of a handler's `setup` and `check`."""

from contextlib import closing

import pytest

from lowtide.doctor.projects import try_project
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.kinds.project import Project
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.handlers import AgentHandler


@pytest.mark.parametrize(
    ("setup", "check", "level", "said"),
    [
        ("ln -s src lib", "grep 19 lib/tax.py", "ok", "passes the check"),
        (
            "ln -s REPO/src lib",
            "grep 19 lib/tax.py",
            "problem",
            "even with a syntax error in src/tax",
        ),
        ("true", "REPO/.venv/bin/pytest", "problem", "would test your checkout"),
        ("true", "grep 19 lib/tax.py", "problem", "On the untouched main, the check"),
        ("echo no index; false", "true", "problem", "(exit status 1): no index"),
    ],
)
def test_it_is_tried_on_the_base_and_leaves_nothing(repo, tmp_path, setup, check, level, said):
    repo.commit({"src/tax.py": "RATE = 19\n"})
    setup, check = (["sh", "-c", script.replace("REPO", str(repo))] for script in (setup, check))
    handler = AgentHandler(
        agent="dsh", repo=str(repo), setup=setup, check=check, check_unconfined=True
    )
    before = repo.state()
    with closing(Host(home=tmp_path / "home")) as host:
        project = Project.without_job(handler, host, FleetPolicy(), "doctor")
        finding = try_project(project, str(repo), "it")
    assert (finding.level, said in finding.detail) == (level, True), finding
    assert (repo.state(), repo.branches()) == (before, ["main"])
    assert not [*tmp_path.glob("home/worktrees/*")]
