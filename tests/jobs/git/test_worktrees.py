"""Jobs on a repository, with shell scripts in the place of agents."""

import errno
import os
import re
import shutil
import subprocess
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.model.session import Session
from lowtide.jobs.policy.handlers import CommandHandler
from tests.support.executions import Runner, execution, logged
from tests.support.repositories import Repo


@pytest.fixture
def run(runner, repo):
    def run(script, job=None, **settings):
        handler = CommandHandler(argv=["sh", "-ec", script], **{"repo": str(repo), **settings})
        return runner.run(handler, job or execution(title="Mend the shop"))

    return run


def keep(outcome):
    worktree = Worktree.find(outcome.details["workspace"])
    return worktree.repository.merge(worktree.with_loose_changes(""), worktree.base, "Merge")


def test_the_work_is_committed_on_a_branch_and_the_checkout_is_left_alone(run, repo):
    repo.write({"shop.txt": "mine\n", "notes.txt": "untracked\n"})
    before = repo.state()
    outcome = run("echo four >> shop.txt; echo hi > '-new 便签'; echo x > run.log; echo Mended.")
    branch = outcome.details["branch"]
    assert outcome.details["diffstat"] == "2 files changed, 2 insertions(+)"
    assert repo.files(branch) == ["-new 便签", ".gitignore", "shop.txt"]
    assert repo.git("show", f"{branch}:shop.txt") == "one\ntwo\nthree\nfour"
    assert repo.git("log", "-1", "--format=%an: %B", branch).startswith(
        "lowtide: Mend the shop\n\nMended.\n\nLowtide-Job: job-"
    )
    assert repo.git("-C", outcome.details["workspace"], "status", "--porcelain") == ""
    assert repo.state() == before


def test_jobs_run_side_by_side(run, repo, background, tmp_path):
    (met := tmp_path / "met").mkdir()
    meet = f'touch {met}/$$; until [ "$(ls {met} | wc -l)" -eq 3 ]; do sleep 0.01; done'
    futures = [background(run, f"{meet}; touch {name}") for name in "abc"]
    for name, future in zip("abc", futures, strict=True):
        assert repo.files(future.result().details["branch"]) == [".gitignore", name, "shop.txt"]


def test_deletions_modes_links_and_swaps_of_files_and_folders_are_stored(run, repo, tmp_path):
    repo.commit({"a/b": "b", "c": "c", "d/e": "e", "kept.log": "1"})
    (tmp_path / "e").write_text("outside")
    outcome = run(
        f"rm -r a c d; echo a > a; mkdir c; touch c/f; ln -s {tmp_path} d; chmod +x shop.txt;"
        "echo 2 > kept.log; mkfifo pipe"
    )
    modes = repo.git("ls-tree", "-r", "--format=%(objectmode) %(path)", outcome.details["branch"])
    assert modes.split("\n")[1:] == [
        *("100644 a", "100644 c/f", "120000 d", "100644 kept.log", "100755 shop.txt")
    ]
    assert repo.git("show", f"{outcome.details['branch']}:kept.log") == "2"


def test_a_nested_repository_is_stored_as_files_and_a_sandboxes_empty_files_are_not(run, repo):
    outcome = run(
        "git init -q app; git init -q app/inner; touch app/a app/a.log app/inner/b .bashrc;"
        "mkdir .claude; touch .claude/settings.json .gitmodules; echo {} > .mcp.json"
    )
    files = repo.files(outcome.details["branch"])
    assert files == [".gitignore", ".mcp.json", "app/a", "app/inner/b", "shop.txt"]


def test_a_sparse_checkout_does_not_turn_into_deletions(run, repo):
    repo.commit({"in/a": "a", "out/b": "b"})
    repo.git("sparse-checkout", "set", "in")
    outcome = run("echo more >> out/b")
    assert outcome.details["diffstat"].startswith("1 file changed")
    keep(outcome)
    assert not (repo.path / "out").exists()
    assert repo.git("status", "--porcelain") == ""


def test_a_job_that_changes_nothing_leaves_nothing(run, repo):
    outcome = run("true")
    assert outcome.state == "succeeded"
    assert "branch" not in outcome.details
    assert repo.branches() == ["main"]
    assert len(repo.git("worktree", "list").splitlines()) == 1
    assert not list(Path("home/worktrees").iterdir())


@pytest.mark.parametrize("path", ["answer.log", "lib/answer"])
def test_what_a_job_wrote_stays_even_if_git_does_not_store_it(run, repo, path):
    repo.git("update-index", "--add", "--cacheinfo", f"160000,{repo.git('rev-parse', '@')},lib")
    repo.commit({"x": "x"})
    assert Path(run(f"echo 42 > {path}").details["workspace"], path).exists()


def test_a_failed_job_is_committed_too_and_its_next_attempt_goes_on_top(run, repo):
    job = execution()
    assert "diffstat" in run("touch half; exit 3", job).details
    branch = run("test -e half; touch whole", job).details["branch"]
    assert repo.git("rev-list", "--count", f"main..{branch}") == "2"
    assert "Unfinished: exit status 3" in repo.git("log", "-1", f"{branch}^")


@pytest.mark.parametrize("refs", ["files", "reftable"])
def test_attempts_under_two_homes_add_up_and_their_branch_can_be_removed(run, repo, tmp_path, refs):
    if refs == "reftable":
        if "refs" not in repo.git("--list-cmds=builtins").split():
            pytest.skip("this git is older than 2.46")
        repo.git("refs", "migrate", "--ref-format=reftable")
    job = execution()
    run("touch one; exit 3", job)
    handler = CommandHandler(argv=["sh", "-c", "touch two; exit 3"], repo=str(repo))
    with closing(Runner(home=tmp_path / "other")) as other:
        other.run(handler, job)
    last = run("touch three", job)
    keep(last)
    assert {"one", "two", "three"} <= {*repo.files("main")}
    Worktree.find(last.details["workspace"]).remove()
    assert repo.branches() == ["main"]


def test_a_lock_that_cannot_be_removed_does_not_cost_the_outcome(run):
    assert run('touch work; rm "$PWD.lock"; mkdir "$PWD.lock"').state == "succeeded"


def test_a_home_that_is_read_only_for_a_moment_fails_no_job(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("lowtide.jobs.process.workspace.Workspaces.enter", refuse)
    outcome = run("touch work")
    assert (outcome.state, outcome.is_host_fault) == ("put_back", True)


@pytest.mark.parametrize(
    ("call", "number"), [("os.makedirs", errno.EROFS), ("subprocess.run", errno.EMFILE)]
)
def test_a_host_that_cannot_open_a_worktree_for_now_puts_the_job_back(
    run, monkeypatch, call, number
):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    job = execution()
    run("touch work; exit 3", job)
    with monkeypatch.context() as unfit:
        unfit.setattr(call, refuse)
        outcome = run("true", job)
    assert (outcome.state, outcome.is_host_fault) == ("put_back", True)
    assert run("test -e work", job).state == "succeeded"


def test_a_job_that_continues_another_commits_on_its_branch(run, repo, tmp_path):
    first = run("touch one").details
    session = Session("dsh", "s", first["workspace"], str(tmp_path / "home/workspaces/s.own"))
    Path(first["workspace"], "by-hand").touch()
    second = run("touch two", execution(session=session)).details
    assert (second["branch"], second["workspace"]) == (first["branch"], first["workspace"])
    assert repo.git("rev-list", "--count", f"main..{first['branch']}") == "3"

    shutil.rmtree(first["workspace"])
    third = run("test -e two", execution(session=session))
    assert (third.state, third.details["diffstat"]) == ("succeeded", second["diffstat"])


def test_every_start_without_work_takes_a_fresh_base(run, repo):
    job = execution()
    assert run("exit 1", job).details["branch"]
    repo.commit({"later": "x"})
    outcome = run("test -e later; touch new", job)
    assert (outcome.state, outcome.details["diffstat"][:14]) == ("succeeded", "1 file changed")


def test_a_remote_base_is_fetched_first(run, repo, tmp_path):
    repo.git("clone", "--quiet", ".", tmp_path / "clone")
    repo.commit({"upstream": "x"})
    outcome = run("test -e upstream; touch new", repo=str(tmp_path / "clone"), base="origin/main")
    assert (outcome.state, outcome.details["base"]) == ("succeeded", "main")
    assert not (tmp_path / "clone/upstream").exists()
    assert outcome.details["diffstat"].startswith("1 file changed")


@pytest.mark.parametrize(
    ("spoil", "settings", "error"),
    [
        ("git checkout -q --detach", {}, "is on no branch. Check one out, or set `base`"),
        ("true", {"base": "nowhere"}, "no commit on a branch nowhere"),
        ("git remote add origin ./gone", {"base": "origin/main"}, "git fetch failed"),
        ("rm -rf .git", {}, "is not the top folder of a git repository"),
    ],
)
def test_without_a_base_nothing_starts(run, repo, spoil, settings, error):
    subprocess.run(spoil, shell=True, cwd=repo.path, check=True)
    outcome = run("true", **settings)
    assert outcome.usage == NOTHING_USED
    assert error in outcome.error


def test_a_jobs_own_repository_must_really_be_where_the_handler_allows(run, repo, tmp_path):
    inside = Repo(tmp_path / "src" / "blog")
    (tmp_path / "src" / "link").symlink_to(repo.path)

    def run_on(path):
        job = execution(repo=str(path))
        return run("touch new", job, repo=None, repos=[str(tmp_path / "src")])

    assert run_on(inside).details["branch"] in inside.branches()
    for path in ("src/link", "src/../shop"):
        assert "may not work on" in run_on(tmp_path / path).error
    assert repo.branches() == ["main"]


@pytest.fixture
def trap(tmp_path):
    """A script that leaves a mark whenever it is run."""
    script = tmp_path / "trap"
    script.write_text(f'#!/bin/sh\necho "$0 $*" >> {tmp_path}/sprung\nexit 1\n')
    script.chmod(0o755)
    yield script
    assert not (tmp_path / "sprung").exists(), (tmp_path / "sprung").read_text()


def test_nothing_that_a_job_plants_is_run_then_or_in_keep(run, repo, trap):
    repo.commit({"shared.txt": "1\n2\n3\n4\n5\n6\n"})
    repo.git("update-index", "--add", "--cacheinfo", f"160000,{repo.git('rev-parse', '@')},lib")
    repo.commit({"x": "x"})
    hooks = "pre-commit post-commit post-checkout post-merge post-index-change"
    settings = "core.fsmonitor filter.f.clean filter.f.smudge filter.f.process diff.external "
    settings += "diff.f.textconv merge.f.driver gpg.program core.pager"
    outcome = run(f"""
        plant() {{
            for hook in {hooks} reference-transaction; do cp {trap} "$1/hooks/$hook"; done
            for name in {settings}; do git config -f "$1/config" $name {trap}; done
            git config -f "$1/config" commit.gpgSign true
        }}
        echo '*.md filter=f diff=f' > .gitattributes; echo new > new.txt; echo 7 >> shared.txt
        git init -q lib; echo '* filter=f' > lib/.gitattributes; git -C lib add .; plant lib/.git
        echo '# changed' >> lib/.gitattributes
        rm .git; git init -q; plant .git
        plant {repo}/.git
    """)
    assert "its changes to lib are only in its workspace" in outcome.error
    assert Path(outcome.details["workspace"], ".git").read_text().startswith(f"gitdir: {repo}/")
    other = run("echo '*.md filter=f diff=f' > .gitattributes; echo secret > a.md")
    worktree = Worktree.find(other.details["workspace"])
    assert b"+secret" in worktree.diff(worktree.with_loose_changes(""), "--patch")
    keep(outcome)
    assert (repo.path / "new.txt").read_text() == "new\n"
    with pytest.raises(GitError, match=r"a filter would have to run on a\.md"):
        keep(other)


def test_the_users_own_hooks_and_drivers_cannot_lead_to_the_jobs_scripts(run, repo, trap):
    repo.commit({".gitattributes": "shop.txt merge=own\n", "shared.txt": "1\n"})
    repo.git("config", "core.hooksPath", ".hooks")
    repo.git("config", "merge.own.driver", ".hooks/merge")
    hooks = "merge post-merge post-index-change reference-transaction"
    first = run(f"mkdir .hooks; for h in {hooks}; do cp {trap} .hooks/$h; done; echo 4 >> shop.txt")
    second = run("sed -i.log s/one/1/ shop.txt")
    keep(first)
    with pytest.raises(GitError, match=r"conflicts with main in shop\.txt"):
        keep(second)


def test_variables_of_a_surrounding_git_command_are_not_obeyed(run, repo, monkeypatch, tmp_path):
    with monkeypatch.context() as inside_a_hook:
        inside_a_hook.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
        inside_a_hook.setenv("GIT_INDEX_FILE", str(tmp_path / "index"))
        branch = run("touch new").details["branch"]
    assert "new" in repo.files(branch)


def test_work_that_cannot_be_committed_stays_and_needs_a_person(run, repo):
    outcome = run(f"touch new {repo}/.git/refs/heads/lowtide/$LOWTIDE_JOB_ID.lock")
    assert (outcome.state, outcome.needs_person) == ("failed", True)
    assert "could not be committed" in outcome.error
    assert Path(outcome.details["workspace"], "new").exists()


def test_publish_runs_in_the_users_repository_with_keys_of_its_own(run, repo, monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", "a-long-secret-token")
    repo.git("init", "--quiet", "--bare", remote := repo.path.parent / "remote")
    push = f'git push -q {remote} $LOWTIDE_BRANCH; echo $FORGE_TOKEN; echo "$LOWTIDE_TITLE: $(cat)"'
    settings = {"publish": ["sh", "-ec", push], "publish_env": ["FORGE_TOKEN"]}
    job = execution(title="$(Mend)")
    outcome = run('test -z "$FORGE_TOKEN"; touch new; echo Mended.', job, **settings)
    assert outcome.details["published"] == "$(Mend): Mended."
    assert outcome.details["branch"] in repo.git("ls-remote", remote)
    assert "a-long-secret-token" not in logged(job)
    assert "published" not in run("touch new; exit 1", **settings).details

    failed = run("touch new", publish=["sh", "-c", "echo no access >&2; exit 1"])
    assert (failed.state, failed.needs_person) == ("failed", True)
    assert failed.error.endswith("`publish` failed: exit status 1 no access")


def test_the_manuals_publish_recipe_also_works_on_a_reply(run, repo, tmp_path, monkeypatch):
    """Like the real one, this `gh` refuses a second pull request for a branch."""
    manual = (Path(__file__).parents[3] / "docs/repositories.md").read_text()
    recipe = tomllib.loads(re.search(r"(?s)```toml\n(publish =.*?)```", manual)[1])
    repo.git("init", "--quiet", "--bare", tmp_path / "remote")
    repo.git("remote", "add", "origin", tmp_path / "remote")
    (gh := tmp_path / "bin" / "gh").parent.mkdir()
    gh.write_text(
        f"#!/bin/sh\ncase $2 in list) cat {gh}.url 2>/dev/null || true;;\n"
        f"create) set -C; echo pull/1 > {gh}.url && cat {gh}.url;; *) exit 2;; esac\n"
    )
    gh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{gh.parent}:{os.environ['PATH']}")
    first = run("touch one", **recipe).details
    session = Session("dsh", "s", first["workspace"], str(tmp_path / "home/workspaces/s.own"))
    second = run("touch two", execution(session=session), **recipe).details
    assert (first["published"], second["published"]) == ("pull/1", "pull/1")
    assert repo.git("rev-parse", first["branch"]) in repo.git("ls-remote", "origin")


def test_tidying_takes_only_what_is_old_and_forgotten_and_holds_no_change(run, runner, repo):
    jobs = {name: execution() for name in ("changed", "loose", "known", "young", "empty")}
    paths = {
        name: run("touch a" if name == "changed" else "exit 1", job).details["workspace"]
        for name, job in jobs.items()
    }
    Path(paths["loose"], "by-hand").touch()
    for name in jobs.keys() - {"young"}:
        os.utime(paths[name] + ".json", (0, 0))
    runner.tidy(lambda job_id: job_id == jobs["known"].id)
    assert [name for name, path in paths.items() if not os.path.exists(path)] == ["empty"]
    assert len(repo.branches()) == 5


PUBLISH = {"publish": ["echo", "pushed"]}


@pytest.mark.parametrize("before", ["true", "rm .gitattributes"])
@pytest.mark.parametrize("is_set_up", [True, False])
def test_a_file_that_needs_a_filter_is_neither_committed_nor_published(
    run, repo, before, is_set_up
):
    repo.commit({".gitattributes": "secrets/** filter=crypt\n", "secrets/old": "byq\n"})
    if is_set_up:
        repo.git("config", "filter.crypt.clean", "tr a-z n-za-m")
    script = f"{before}; echo hunter | tee secrets/new > secrets/old; touch top"
    outcome = run(script, **PUBLISH)
    assert (outcome.state, outcome.needs_person) == ("failed", True)
    assert "secrets/new" in outcome.error and "secrets/old" in outcome.error
    assert "published" not in outcome.details
    assert "hunter" not in repo.git("log", "--patch", "--all")
    assert "top" in repo.files(outcome.details["branch"])
    assert Path(outcome.details["workspace"], "secrets/new").read_text() == "hunter\n"
    with pytest.raises(GitError, match="a filter would have to run on secrets/new"):
        keep(outcome)


def test_a_retry_on_a_later_base_keeps_what_could_not_be_committed(run, repo):
    repo.commit({".gitattributes": "key filter=crypt\n", "key": "old\n"})
    run("echo new > key", job := execution())
    repo.commit({"key": "later\n"})
    assert run("cat key", job).output == "new"


COMMIT = "git -c user.name=Job -c user.email=job@localhost commit -q -m own"


def test_a_jobs_own_commit_of_such_a_file_is_not_published(run, repo):
    repo.commit({".gitattributes": "key filter=crypt\n"})
    outcome = run(f"echo hunter > key; git add key; {COMMIT}; rm key; touch top", **PUBLISH)
    assert outcome.error.endswith("a filter may not have run on key")
    assert "published" not in outcome.details


@pytest.mark.parametrize(
    ("script", "is_lost"),
    [
        ("touch lib/build.log", False),
        ("echo more >> lib/shop.txt", True),
        ("touch lib/new", True),
        (f"cd lib; git rm -q shop.txt; {COMMIT}; cd ..; git add lib; {COMMIT}", True),
    ],
)
def test_work_in_a_submodule_is_named_and_holds_back_the_branch(run, repo, script, is_lost):
    local = ("-c", "protocol.file.allow=always")
    repo.git(*local, "submodule", "add", Repo(repo.path.parent / "lib").path, "lib")
    repo.commit({"x": "x"})
    update = f"git {' '.join(local)} submodule update -q --init"
    outcome = run(f"{update}; {script}; touch top", **PUBLISH)
    assert outcome.details["diffstat"].endswith("not stored: lib") == is_lost
    assert outcome.needs_person == is_lost == ("published" not in outcome.details)


@pytest.mark.parametrize("later", [{"other": "x"}, {"shop.txt": "changed again\n"}])
def test_a_branch_that_was_squashed_into_its_base_adds_nothing(run, repo, later):
    outcome = run("echo four >> shop.txt")
    repo.git("merge", "--squash", outcome.details["branch"])
    repo.git("commit", "--message", "Squashed")
    tip = repo.commit(later)
    assert keep(outcome) == repo.git("rev-parse", "main") == tip
