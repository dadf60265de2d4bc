"""Branches from the claim to the review, through the real scripts and the worker's own code."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC
from pathlib import Path

import httpx
import pytest

from lowtide.base.errors import LowtideError, UsageError
from lowtide.cli import main
from lowtide.cli.fleet import status
from lowtide.cli.fleet.report import report_lines
from lowtide.jobs.control.control import WrongState
from lowtide.jobs.git.repository import Repository
from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.query.records import NoSuchJob, fetch, is_remembered
from lowtide.jobs.worker.settlement import settle_call
from lowtide.service.caller import Caller, Forbidden
from lowtide.service.report import make_report
from lowtide.service.review import NotKept
from lowtide.service.views import job_view
from tests.support import wait_until
from tests.support.night import night as night
from tests.support.repositories import Repo
from tests.support.scenes import SETTINGS, TOKENS


def test_branches_are_shown_kept_and_dropped(night, repo, fleet):
    one, two, three = (night.add(f"echo {name} > {name}") for name in ("a", "b", "c"))
    night.work()
    view = job_view(fleet.job(one))
    assert (view["branch"], view["review"]) == (f"lowtide/{one}", "open")
    assert Path(view["workspace"], "a").exists()
    repo.write({"shop.txt": "staged\n"})
    repo.git("add", "shop.txt")

    assert night.review.keep(one).diffstat == "1 file changed, 1 insertion(+)"
    assert night.review.diff(two).endswith(b"+++ b/b\n@@ -0,0 +1 @@\n+b\n")
    assert night.review.keep(two).commit == repo.git("rev-parse", "main")
    dropped = night.review.drop(three)
    assert night.service.fleet.audit(1)[0].reason == f"lowtide/{three} at {dropped.commit}"

    assert repo.files("main") == [".gitignore", "a", "b", "shop.txt"]
    assert repo.git("status", "--porcelain") == "M  shop.txt"
    assert repo.git("show", f"{dropped.commit}:c") == "c"
    assert repo.branches() == ["main"]
    assert not list(Path(view["workspace"]).parent.iterdir())
    assert [fleet.job(job).review for job in (one, two, three)] == ["kept", "kept", "dropped"]
    assert fleet.leaks() == []
    with pytest.raises(WrongState, match="was dropped already"):
        night.review.keep(three)


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        ("echo mine > shop.txt; git commit -qam mine", "conflicts with main in shop.txt"),
        ("echo mine > shop.txt", "changes of its own in shop.txt"),
        ("echo mine > new.txt", "changes of its own in new.txt"),
        ("echo mine > own.log", "changes of its own in own.log"),
        ("echo dir > .git/info/exclude; echo mine > dir", "changes of its own in dir"),
        ("git rev-parse @ > .git/MERGE_HEAD", "in the middle of a merge"),
        ("git rebase -q --root --exec false", "in the middle of a rebase"),
        ("git branch -m other", "has no branch main"),
        ("touch .git/index.lock", "index.lock"),
        ("touch .git/refs/heads/main.lock", "main.lock"),
    ],
)
def test_keep_changes_nothing_and_says_why(night, repo, spoil, why):
    job = night.run("mkdir dir; for f in shop.txt new.txt own.log dir/f .gitignore; do :>$f; done")
    repo.git("-c", f"alias.spoil=!{spoil}; true", "spoil")
    before = repo.state()
    with pytest.raises(NotKept, match="nothing has changed") as refusal:
        night.review.keep(job)
    assert why in str(refusal.value)
    assert repo.state() == before
    assert night.fleet.job(job).review == "open"
    assert b"new.txt" in night.review.diff(job)


def test_a_conflict_is_settled_in_the_worktree(night, repo):
    job = night.run("echo theirs > shop.txt")
    repo.commit({"shop.txt": "mine\n", "unrelated": "x"})
    workspace = night.fleet.job(job).workspace
    with pytest.raises(NotKept, match="Run `git merge main` there, settle and commit"):
        night.review.keep(job)
    repo.git("-C", workspace, "-c", "alias.try=!git merge main; true", "try")
    Path(workspace, "shop.txt").write_text("both\n")
    with pytest.raises(NotKept, match="A merge is under way there"):
        night.review.keep(job)
    repo.git("-C", workspace, "commit", "--quiet", "--all", "--no-edit")
    assert b"unrelated" not in night.review.diff(job)
    night.review.keep(job)
    assert (repo.path / "shop.txt").read_text() == "both\n"


def test_a_base_that_is_not_checked_out_is_merged_without_touching_the_checkout(night, repo):
    job = night.run("touch new")
    repo.git("switch", "--quiet", "--create", "feature")
    before = repo.state()
    night.review.keep(job)
    assert "new" in repo.files("main")
    assert repo.state() == before


def test_a_branch_that_was_merged_by_hand_is_only_cleared_away(night, repo):
    job = night.run("touch new")
    shutil.rmtree(night.fleet.job(job).workspace)
    repo.git("merge", "--quiet", "--no-ff", "--no-edit", f"lowtide/{job}")
    tip = repo.git("rev-parse", "main")
    assert night.review.keep(job).commit == tip
    assert repo.branches() == ["main"]


def test_a_limit_on_unreviewed_branches_holds_further_jobs_of_that_handler(night, fleet):
    night.apply("max_unreviewed = 2")
    scripts = ["true", "touch a", "touch b; exit 1", "touch c", "touch d"]
    _, first, failed, third, fourth = map(night.add, scripts)
    other = night.add("true", "plain")
    night.work()
    states = [fleet.job(job).state for job in (first, failed, third, fourth, other)]
    assert states == ["succeeded", "failed", "waiting", "waiting", "succeeded"]
    reason = fleet.why(third)["review"]
    assert reason.detail == "handler code is at its max_unreviewed: 2 to review"
    assert reason.fix in (f"lowtide keep|drop {first}", f"lowtide keep|drop {failed}")
    assert fleet.provider().backlog == {"review": 2}

    night.service.jobs.retry(failed)  # It has its branch already.
    with pytest.raises(WrongState, match="is still waiting"):
        night.review.drop(failed)
    night.work()
    assert fleet.job(failed).attempts == 2

    night.review.drop(failed)
    night.work()
    assert [fleet.job(job).state for job in (third, fourth)] == ["succeeded", "waiting"]
    night.apply()
    fleet.pass_time(1)
    night.work()
    assert fleet.job(fourth).state == "succeeded"


def test_a_branch_counts_against_the_limit_in_the_very_claim_that_settles_its_job(night, fleet):
    night.apply("max_unreviewed = 1")
    night.add("touch a")
    later = night.add("touch b")
    (claim,) = fleet.claim()
    assert fleet.claim(carrying=[night.perform(claim)]) == []
    assert "review" in fleet.why(later)


def test_a_branch_whose_job_was_deleted_holds_nothing_back(night, fleet):
    night.apply("max_unreviewed = 1")
    deleted, later = night.run("touch a"), night.run("true")
    assert "review" in fleet.why(later)
    fleet.store.redis.delete(f"rq:job:{deleted}")
    fleet.pass_time(1)
    night.work()
    assert fleet.job(later).state == "succeeded"


def test_unreviewed_work_outlasts_retention_until_it_is_reviewed(night, fleet):
    unreviewed, plain = night.run("touch a"), night.run("true")
    night.pass_days(30)
    with pytest.raises(NoSuchJob):
        fleet.job(plain)
    assert [job.id for job in night.service.jobs.page({}, None).jobs] == [unreviewed]
    night.review.keep(unreviewed)
    night.pass_days(8)
    assert night.service.jobs.page({}, None).jobs == []


def test_a_workspace_stays_for_as_long_as_its_job_waits_for_a_person(night, fleet):
    blocked, done = night.add("touch a", "plain"), night.add("touch a", "plain")
    first, second = map(night.perform, fleet.claim())
    fleet.store.run(*settle_call([first | {"state": "failed", "needs_person": True}, second]))
    paths = [fleet.job(job).workspace for job in (blocked, done)]

    def left_after(days):
        night.pass_days(days)
        for path in filter(os.path.exists, paths):
            os.utime(path, (0, 0))
        night.bench.host.tidy(lambda job_id: is_remembered(fleet.store, job_id))
        return list(map(os.path.exists, paths))

    assert left_after(1) == [True, True]
    assert left_after(30) == [True, False]
    night.service.jobs.resolve(blocked, "failed", None)
    assert left_after(8) == [False, False]


def test_a_job_that_is_lost_before_any_heartbeat_still_has_its_branch(night, fleet, repo):
    job = night.add("touch work")
    night.perform(*fleet.claim())
    fleet.pass_time(40)
    assert (fleet.job(job).state, fleet.job(job).review) == ("unknown", "open")
    night.review.keep(job)
    assert "work" in repo.files("main")


def test_a_job_that_is_lost_already_does_not_begin_to_write(night, fleet, repo):
    night.add("touch work")
    (claim,) = fleet.claim()
    fleet.pass_time(40)
    assert night.perform(claim)["state"] == "put_back"
    assert all("work" not in repo.files(branch) for branch in repo.branches())


@pytest.mark.parametrize("handler", ["code", "plain"])
def test_a_running_job_tells_its_place_and_silence_and_a_lost_one_keeps_its_place(
    night, fleet, repo, handler, capfd
):
    job = night.add("echo half > half; echo written; sleep 60", handler)
    (claim,) = fleet.claim()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(night.perform, claim)
        held = wait_until(lambda: night.bench.jobs.get(job), "the start")
        try:
            wait_until(lambda: held.log.unsent_size, "the job")
            held.heard_at -= 300
            night.beat(held)
            running = fleet.job(job)
            assert 300 <= (fleet.store.now() - running.heard_at).total_seconds() < 330
            (listed,) = night.service.fleet.status()[0].running
            assert (listed.id, listed.heard_at) == (job, running.heard_at)
            status._print(night.service, as_json=False)
            assert re.search(rf"{job} .* 5m", capfd.readouterr().out)
            if handler == "code":
                assert b"+half" in night.review.diff(job)
                with pytest.raises(WrongState, match="is still running"):
                    night.review.keep(job)
        finally:
            held.stop()
    fleet.pass_time(40)
    lost = fleet.job(job)
    assert (lost.state, lost.heard_at) == ("unknown", None)
    assert Path(lost.receipt.details["workspace"], "half").exists()
    if handler == "code":
        assert lost.review == "open"
        night.review.keep(job)
        assert "half" in repo.files("main")


def test_jobs_wait_while_their_handlers_base_cannot_be_had(night, fleet, repo):
    repo.git("checkout", "--quiet", "--detach")
    job = night.add("touch a")
    fleet.store.run(*settle_call([night.perform(claim) for claim in fleet.claim()]))
    assert (fleet.job(job).state, fleet.job(job).attempts) == ("waiting", 0)
    assert "is on no branch" in night.bench.fitness.unable(fleet.claimer.policy)["p:code"]


def test_a_review_answers_a_failed_job_that_needed_a_person(night, fleet):
    night.apply('publish = ["false"]')
    job = night.run("touch a")
    assert fleet.job(job).receipt.needs_person
    night.review.keep(job)
    assert night.service.jobs.page({"state": "needs_person"}, None).jobs == []
    assert not fleet.job(job).receipt.needs_person
    entry = night.service.fleet.audit(1)[0]
    assert (entry.action, str(entry.scope)) == ("keep", f"job:{job}")


def test_the_report_names_each_branch_until_it_is_reviewed_but_not_to_a_tenant(night, fleet, repo):
    def report(service=night.service):
        return "\n".join(report_lines(make_report(service, "1h", UTC)))

    old = night.run("touch a", tenant="acme")
    night.pass_days(30)
    failed = night.run("touch b; exit 1")
    assert f"To review in {repo}\n  {old} job 0: 1 file +0 -0; not checked\n" in report()
    assert f"  {failed} job 1: failed; 1 file" in report()
    assert "keep" not in report(night.service.acting_for(Caller("t", "acme")))
    night.review.keep(old)
    night.review.drop(failed)
    assert "Nothing needs you" in report()


def test_a_function_that_waits_for_its_children_publishes_once(night, fleet, repo, tmp_path):
    night.apply(f"""
        [handlers.lead]
        kind = "function"
        provider = "p"
        function = "tests.jobs.kinds.functions.write_in_two_steps"
        repo = "{repo}"
        publish = ["sh", "-c", "git ls-tree --name-only $LOWTIDE_BRANCH >> {tmp_path}/published"]
    """)
    night.run("first", target="lead")
    published = (tmp_path / "published").read_text().split()
    assert published == [".gitignore", "first", "second", "shop.txt"]


def test_a_branch_on_another_host_is_dropped_only_by_force(night, fleet, tmp_path):
    job = night.run("touch a")
    shutil.rmtree(tmp_path / "home")
    with pytest.raises(LowtideError, match="This host has no worktree"):
        night.review.drop(job)
    night.review.drop(job, force=True)
    assert fleet.job(job).review == "dropped"
    assert fleet.leaks() == []


def test_a_job_names_a_repository_only_within_what_its_handler_allows(night, repo, tmp_path):
    blog = Repo(tmp_path / "src" / "blog")
    for target, path in [("code", blog), ("plain", repo), ("os.getpid", repo)]:
        with pytest.raises(UsageError, match="may not work on"):
            night.add("true", target, repo=str(path))
    night.apply(f'repos = ["{tmp_path}/src"]')
    with pytest.raises(UsageError, match="whole path"):
        night.add("true", repo="blog")
    night.review.keep(night.run("touch post", repo=str(blog)))
    assert (blog.path / "post").exists()


def test_a_tenant_sees_no_place_and_reviews_nothing(night):
    job = night.run("touch a", tenant="acme")
    tenant = night.service.acting_for(Caller("t", "acme", ("code",)))
    view = job_view(tenant.jobs.read(job))
    assert (view["workspace"], view["branch"], view["details"]) == (None, None, {})
    for act in (tenant.review.diff, tenant.review.keep, tenant.review.drop):
        with pytest.raises(Forbidden):
            act(job)


def test_the_commands_and_routes_do_the_same(night, repo, serve, monkeypatch, capfd, server):
    night.apply(f'repos = ["{repo.path.parent}"]')
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    monkeypatch.chdir(repo.path)

    def lowtide(*words):
        with pytest.raises(SystemExit) as ended:
            main(words)
        printed = capfd.readouterr()
        return ended.value.code, printed.out + printed.err

    first = json.loads(lowtide("add", "code", "echo 1 > shop.txt", "--repo", ".", "--json")[1])[
        "id"
    ]
    second, third = night.add("echo 2 > shop.txt"), night.add("touch c")
    night.work()
    assert "+1\n" in lowtide("diff", first)[1]
    assert lowtide("keep", first)[1].startswith(f"Kept job {first} on main: 1 file changed")
    code, said = lowtide("keep", second)
    assert (code, "conflicts with main" in said) == (1, True)
    assert f"lowtide diff {second}" in lowtide("show", second)[1]
    assert f"lowtide diff {second}" in lowtide("why", second)[1]

    tax, other = night.add("touch tax"), night.add("touch other")
    cart = night.run("touch cart", after=[tax])
    web = serve(SETTINGS)
    headers = {"Authorization": f"Bearer {TOKENS['ana']}"}
    with httpx.Client(base_url=f"{web.url}/api/v1/jobs", headers=headers) as api:
        assert "shop.txt |" in api.get(f"/{second}/diff", params={"stat": True}).text
        assert api.post(f"/{second}/keep").status_code == 409
        assert api.post(f"/{second}/drop").json()["review"] == "dropped"
        assert api.post(f"/{third}/keep").json()["commit"] == repo.git("rev-parse", "main")

        code, said = lowtide("keep", "nobody", cart, tax)
        assert (code, f"takes along job {tax}" in said, "Not kept: nobody." in said) == (
            1,
            True,
            True,
        )
        kept = api.post("/keep", json={"ids": [tax, other]}).json()
        assert [[it["id"] for it in kept[name]] for name in ("refused", "reviewed")] == [
            [tax],
            [other],
        ]


def test_a_worktree_that_a_killed_worker_made_elsewhere_does_not_stop_a_keep(night, repo, tmp_path):
    job_id = night.run("touch work")
    repository = Repository.open(str(repo))
    Worktree.create(str(tmp_path / "other" / job_id), repository, repository.fresh_base(None))
    night.review.keep(job_id)
    assert "work" in repo.files("main")
    assert repo.branches() == ["main"]


def test_to_keep_a_branch_with_nothing_on_it_does_not_count_as_work_done(night):
    job_id = night.run("exit 1")
    assert night.review.keep(job_id).review == "dropped"
    assert fetch(night.fleet.store, job_id).review == "dropped"


def test_keep_refuses_while_a_submodule_has_work(night, repo):
    repo.git("update-index", "--add", "--cacheinfo", f"160000,{repo.git('rev-parse', '@')},lib")
    repo.commit({"x": "x"})
    job_id = night.run("echo 42 > lib/answer; touch top")
    with pytest.raises(NotKept, match="the submodule lib has changes"):
        night.review.keep(job_id)
    Path(fetch(night.fleet.store, job_id).workspace, "lib/answer").unlink()
    assert night.review.keep(job_id).review == "kept"
