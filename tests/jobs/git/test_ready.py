"""What a worktree has before its job begins."""

from pathlib import Path

import pytest
from pydantic import ValidationError

from lowtide.jobs.git.command import Git
from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.policy.handlers import CommandHandler
from lowtide.jobs.worker.settlement import settle_call
from tests.support.night import night as night
from tests.support.repositories import Repo


def files_of(night, job):
    assert night.fleet.job(job).state == "succeeded", night.fleet.job(job).last_error
    return night.repo.files(f"lowtide/{job}")


@pytest.mark.parametrize("setting", ["", 'copy = [".env", "conf/"]'])
def test_copied_files_are_there_and_never_committed(night, repo, setting):
    repo.commit({".gitignore": ".env\nconf\nother\n"})
    repo.write({".env": "secret", "conf/key": "secret", "other": "x"})
    repo.write({".worktreeinclude": "other\n" if setting else ".env\nconf/\n"})
    night.apply(setting)
    job = night.run(
        "test ! -e other; echo x >> .env; rm .gitignore; cp shop.txt conf/new; ls conf/key"
    )
    assert files_of(night, job) == ["conf/new", "shop.txt"]
    assert (repo.path / ".env").read_text() == "secret"


def test_nothing_is_copied_through_a_link_that_an_earlier_job_made(night, repo, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    earlier = night.run(f"ln -s {outside} conf")
    repo.write({"conf/key": "secret"})
    night.apply('copy = ["conf"]')
    files_of(night, night.run("touch new", after=[earlier]))
    assert not [*outside.iterdir()]


def test_what_setup_makes_is_no_work_of_the_jobs(night, fleet, repo, monkeypatch):
    monkeypatch.setenv("INDEX_TOKEN", "a-long-secret-token")
    night.apply("""
        setup = ["sh", "-c", "echo $INDEX_TOKEN | tee made made.log shop.txt"]
        setup_env = ["INDEX_TOKEN"]
    """)
    idle = night.run('test -z "$INDEX_TOKEN"; grep secret made made.log -c')
    assert (fleet.job(idle).state, repo.branches()) == ("succeeded", ["main"])
    assert b"a-long-secret-token" not in night.service.jobs.log(idle)[0]
    assert night.review.keep(night.run("touch new")).diffstat.startswith("1 file changed")


@pytest.mark.parametrize(("then", "state"), [("true", "succeeded"), ("kill $$", "failed")])
def test_a_setup_that_gets_sigterm_runs_once_more(night, fleet, tmp_path, then, state):
    other, once = Repo(tmp_path / "src/other"), tmp_path / "once"
    night.apply(f"""
        repos = ["{tmp_path}/src"]
        setup = ["sh", "-c", "mkdir {once} && kill $$; {then}"]
    """)
    job = fleet.job(night.run("touch new", repo=str(other)))
    assert (job.state, job.attempts) == (state, 1)


def test_git_runs_once_more_if_it_gets_sigterm(repo, tmp_path):
    git = Git(
        str(repo), settings={"alias.risk": f"!mkdir {tmp_path}/once && kill $PPID; echo lived"}
    )
    assert git("risk") == "lived"


def test_a_setup_that_was_cut_short_leaves_nothing_to_commit(night, fleet):
    job = night.run("exit 1")
    worktree = Worktree.find(fleet.job(job).workspace).noting(is_preparing=True, is_ready=False)
    for name in ("half-installed", "shop.txt"):
        Path(worktree.path, name).write_text("x")
    assert night.review.diff(job) == b""
    night.service.jobs.retry(job)
    night.work()
    assert night.review.diff(job) == b""


@pytest.mark.parametrize(
    ("setting", "why"),
    [
        ('setup = ["sh", "-c", "echo no index; exit 3"]', "failed (exit status 3): no index"),
        ('copy = [".env"]', "its `copy` names .env"),
        ('check = [".venv/bin/pytest"]', "needs the program .venv/bin/pytest"),
    ],
)
def test_a_worktree_that_cannot_be_made_ready_costs_no_job_anything(
    night, fleet, repo, setting, why
):
    night.apply_agent(setting)
    job = night.add("touch paid", "agent")
    fleet.store.run(*settle_call([night.perform(claim) for claim in fleet.claim()]))
    assert (fleet.job(job).state, fleet.job(job).attempts) == ("waiting", 0)
    unable = night.bench.fitness.unable(fleet.claimer.policy)
    assert (list(unable), why in unable["p:agent"]) == (["p:agent"], True)
    assert repo.branches() == ["main"]


def test_a_setup_that_only_earlier_work_breaks_holds_no_other_job(night, fleet):
    night.apply('setup = ["test", "!", "-e", "broken"]')
    later = fleet.job(night.run("touch paid", after=[night.add("touch broken")]))
    assert (later.state, later.needs_person) == ("failed", True)
    assert later.receipt.error.startswith("on the work that it builds on, its `setup`")
    files_of(night, night.run("touch other"))


@pytest.mark.skipif(bool(sandbox.why_agents_are_exposed()), reason="needs bubblewrap")
def test_an_agents_setup_has_the_network_but_not_the_checkout(night, fleet, repo):
    repo.write({"private.log": "x"})
    look = f"test ! -e {repo}/private.log; readlink /proc/self/ns/net > net.log"
    night.apply_agent(f'setup = ["sh", "-ec", "{look}"]')
    files_of(night, job := night.run("touch new", target="agent"))
    seen = Path(fleet.job(job).workspace, "net.log").read_text().strip()
    assert seen == str(Path("/proc/self/ns/net").readlink())


def test_submodules_come_from_the_checkout_and_follow_the_base(night, fleet, repo, tmp_path):
    local = ("-c", "protocol.file.allow=always")
    lib = Repo(tmp_path / "lib")
    lib.git(*local, "submodule", "add", Repo(tmp_path / "inner").path, "inner")
    lib.commit({"version": "1"})
    repo.git(*local, "submodule", "add", lib.path, "vendor/lib")
    repo.git(*local, "submodule", "update", "--init", "--recursive")
    repo.commit({"x": "x"})
    lib.path.rename(tmp_path / "unreachable")
    job = night.run("test -e vendor/lib/inner/shop.txt; cp vendor/lib/version seen; grep 2 seen")
    assert fleet.job(job).receipt.details["diffstat"].startswith("1 file changed")

    repo.write({"vendor/lib/version": "2"})
    repo.git("-C", "vendor/lib", "commit", "--all", "--message", "Two")
    repo.git("commit", "--all", "--message", "Two")
    night.service.jobs.retry(job)
    night.work()
    assert "seen" in files_of(night, job)


@pytest.mark.parametrize("path", ["../.env", "/etc/passwd", "~/.ssh", "."])
def test_copy_names_only_what_is_inside_the_repository(path):
    with pytest.raises(ValidationError, match="from the top of the repository"):
        CommandHandler(argv=["true"], repo="/shop", copy=[path])
