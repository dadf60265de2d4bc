"""Jobs that start from other jobs' branches, and what a review says of that."""

from pathlib import Path

import pytest

from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.kinds.agent.turns import Turns
from lowtide.jobs.worker.settlement import settle_call
from lowtide.service.review import NotKept
from tests.support.night import night as night
from tests.support.repositories import Repo


def standings(night):
    return night.review.standings(night.review.waiting())


def test_a_chain_shows_each_step_alone_and_is_kept_as_one(night, fleet, repo):
    tax = night.add("echo 19 > tax")
    idle = night.add("test -e tax", after=[tax])  # It leaves no branch.
    cart = night.add("cat tax > cart", after=[idle])
    bill = night.add("cat cart > bill", after=[cart])
    night.work()
    assert {id_: (it.paths, it.rests_on) for id_, it in standings(night).items()} == {
        tax: (["tax"], []),
        cart: (["cart"], [tax]),
        bill: (["bill"], [tax, cart]),
    }
    (kept,) = night.review.keep_all([bill, tax]).reviewed
    assert (kept.took_along, kept.diffstat) == ([tax, cart], "1 file changed, 1 insertion(+)")
    assert [fleet.job(job).review for job in (tax, cart, bill)] == ["kept"] * 3
    assert ((repo.path / "bill").read_text(), repo.branches()) == ("19\n", ["main"])


def test_a_job_starts_from_a_merge_of_several_and_leaves_other_repositories_out(
    night, repo, tmp_path
):
    night.apply(f'repos = ["{tmp_path}"]')
    earlier = [night.add("echo a > a"), night.add("echo b > b")]
    elsewhere = night.add("touch post", repo=str(Repo(tmp_path / "blog")))
    both = night.run("test ! -e post; cat a b > both", after=[*earlier, elsewhere])
    night.review.keep(earlier[0])
    assert standings(night)[both].paths == ["both"]
    assert night.review.keep(both).took_along == earlier[1:]
    assert (repo.path / "both").read_text() == "a\nb\n"


def test_dropped_work_shows_in_the_diff_of_the_branch_that_still_has_it(night):
    tax = night.add("touch tax")
    cart = night.run("touch cart", after=[tax])
    assert night.review.drop(tax).carried_by == [cart]
    assert (standings(night)[cart].paths, standings(night)[cart].rests_on) == (["cart", "tax"], [])


def test_an_earlier_branch_that_has_gone_on_keeps_its_review(night, fleet, repo):
    tax = night.add("touch tax")
    cart = night.run("touch cart", after=[tax])
    Path(fleet.job(tax).workspace, "later").touch()
    kept = night.review.keep(cart)
    assert (kept.took_along, kept.took_part_of, fleet.job(tax).review) == ([], [tax], "open")
    assert "later" not in repo.files("main")


def test_a_failed_job_that_wrote_nothing_takes_nothing_along(night, repo):
    tax = night.add("touch tax")
    assert night.review.keep(night.run("exit 1", after=[tax])).review == "dropped"
    assert "tax" not in repo.files("main")


def test_work_that_was_kept_but_not_pushed_is_built_on(night, fleet, repo, tmp_path):
    repo.git("clone", "--quiet", "--bare", ".", tmp_path / "origin")
    repo.git("remote", "add", "origin", tmp_path / "origin")
    night.apply('base = "origin/main"')
    night.review.keep(tax := night.run("touch tax"))
    cart = night.run("cp tax cart", builds_on=[tax])
    assert standings(night)[cart].paths == ["cart"]


def test_earlier_branches_that_conflict_go_to_an_agent_but_to_no_command(night, fleet, repo):
    night.apply_agent()
    earlier = [night.add(f"echo {word} > shop.txt") for word in ("red", "blue")]
    command = night.add("touch ran", after=earlier)
    agent = night.run("grep red shop.txt; echo purple > shop.txt", target="agent", after=earlier)
    assert "conflicts in shop.txt" in fleet.job(command).receipt.error
    assert standings(night)[earlier[0]].conflicts_with == earlier[1:]
    assert night.review.keep(agent).took_along == earlier
    assert (repo.path / "shop.txt").read_text() == "purple\n"


def test_a_child_has_its_parents_files_and_an_agent_then_has_the_childs(night, fleet, repo):
    night.apply_agent('spawns = ["code"]')
    lead = night.add("touch plan", "agent")
    (claim,) = fleet.claim()
    with pytest.MonkeyPatch.context() as patch:
        run = Turns._run

        def and_spawn(*given):
            happened = run(*given)
            asked = {"handler": "code", "args": ["cp plan part"], "kwargs": {}, "title": None}
            night.bench.jobs[lead].answer("spawn", asked)
            child = night.perform(*fleet.claim())  # while its parent still runs
            fleet.store.run(*settle_call([child]))
            return happened

        patch.setattr(Turns, "_run", and_spawn)
        fleet.store.run(*settle_call([night.perform(claim)]))
    night.work()
    assert Path(fleet.job(lead).workspace, "part").exists()
    assert len(night.review.keep(lead).took_along) == 1
    assert ({"plan", "part"} <= {*repo.files("main")}, repo.branches()) == (True, ["main"])


def test_a_conflict_goes_back_to_the_agent_until_no_marker_is_left(night, fleet, repo):
    night.apply_agent()
    job = night.run("echo theirs > shop.txt", target="agent")
    repo.commit({"shop.txt": "mine\n", "unrelated": "x"})
    assert standings(night)[job].conflicts_with_base == ["shop.txt"]
    with pytest.raises(NotKept, match=f"lowtide reply {job}"):
        night.review.keep(job)

    lazy = night.reply(job, "grep mine shop.txt; grep theirs shop.txt")
    assert lazy.receipt.error == "the markers of a conflict are left in shop.txt"
    assert "left conflicts in shop.txt" in Path(lazy.workspace, "prompt.log").read_text()
    with pytest.raises(NotKept, match="markers of a conflict"):
        night.review.keep(job)

    assert night.reply(job, "echo both > shop.txt").state == "succeeded"
    assert b"unrelated" not in night.review.diff(job)
    night.review.keep(job)
    assert (repo.path / "shop.txt").read_text() == "both\n"
    assert "<<<<<<<" not in repo.git("log", "--patch", "-m")


@pytest.mark.parametrize("change", ["rm shop.txt", r"printf '\0blue' > shop.txt"])
def test_a_conflict_that_can_have_no_markers_must_be_settled_too(night, repo, change):
    night.apply_agent()
    job = night.run(change, target="agent")
    repo.commit({"shop.txt": "mine\n"})
    assert "a conflict are left in CONFLICT-" in night.reply(job, "true").receipt.error
    with pytest.raises(NotKept, match="markers of a conflict"):
        night.review.keep(job)

    assert night.reply(job, "grep shop.txt CONFLICT-*; rm CONFLICT-*").state == "succeeded"
    assert "CONFLICT" not in repo.git("log", "--all", "--name-only", "-m")


def test_a_retry_finds_the_markers_too(night, fleet, repo):
    job = night.run(
        "grep -q '^<<<<<<<' shop.txt || { echo theirs > shop.txt; exit 1; }; rm shop.txt"
    )
    repo.commit({"shop.txt": "mine\n"})
    night.service.jobs.retry(job)
    night.work()
    assert fleet.job(job).state == "succeeded"


def test_two_branches_that_pass_alone_cannot_break_the_base_together(night, fleet, repo):
    repo.commit({"test.sh": "true\n"})
    night.apply_agent("""
        setup = ["touch", "ready.log"]
        check = ["sh", "-ec", "test -e ready.log; sh test.sh"]
    """)
    scripts = ["echo '! grep four shop.txt' > test.sh", "echo four >> shop.txt", "touch other"]
    tighter, longer, other = (night.add(script, "agent") for script in scripts)
    night.work()
    kept = night.review.keep_all([tighter, longer, other])
    assert [(it.id, it.is_checked) for it in kept.reviewed] == [(tighter, False), (other, True)]
    (refused,) = kept.refused
    assert "merged with main, the check `sh -ec" in refused.error
    assert "(exit status 1): four" in refused.error
    assert "four" not in (repo.path / "shop.txt").read_text()
    assert repo.branches() == [f"lowtide/{longer}", "main"]

    assert night.reply(longer, "test -e other; sed -i s/four/4/ shop.txt").state == "succeeded"
    night.review.keep(longer)
    assert (repo.path / "shop.txt").read_text().endswith("4\n")


def test_a_base_that_moves_during_the_check_is_checked_again(night, repo):
    job = night.run("touch new")
    repo.commit({"first": "x"})
    worktree, vetted = Worktree.find(night.fleet.job(job).workspace), []

    def vet(merged):
        vetted.append(repo.files(merged))
        if not vetted[1:]:
            repo.commit({"second": "x"})

    worktree.repository.merge(worktree.tip(), "main", "Merge", vet)
    assert vetted[1] == repo.files("main") == sorted([*vetted[0], "second"])
