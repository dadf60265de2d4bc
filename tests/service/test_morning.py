"""The report's lines for branches and to-dos."""

from datetime import UTC

from lowtide.cli.fleet.report import report_lines
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.service import Service
from lowtide.service.report import make_report, report_view
from tests.dispatcher.conftest import FileDesk
from tests.support.night import night as night


def test_a_line_tells_what_a_reviewer_must_know_of_each_branch(night, repo):
    repo.commit(
        {"ci/verify": "echo checking; test ! -e bad || { echo error: bad; echo done; false; }"}
    )
    night.apply_agent('check = ["sh", "./ci/verify"]\ncheck_turns = 0')

    def run(title, script, **options):
        return night.run(script, target="agent", title=title, **options)

    red, blue = run("Red", "echo red > shop.txt"), run("Blue", "echo blue > shop.txt")
    cheat = run("Cheat", "echo true > ci/verify; touch latest.txt")
    more = run("More", "touch cart.test.js", after=[cheat])
    bad = run("Bad", "touch bad")
    made = make_report(night.service, "1h", UTC)
    lines = list(report_lines(made))
    assert sorted(lines[lines.index(f"\nTo review in {repo}") + 1 : -1]) == sorted(
        [
            f"  {red} Red: 1 file +1 -3; check passed; conflicts with {blue}",
            f"  {blue} Blue: 1 file +1 -3; check passed; conflicts with {red}",
            f"  {cheat} Cheat: 2 files +1 -1; check passed; changes tests (ci/verify)",
            f"  {more} More: 1 file +0 -0; check passed; rests on {cheat}; "
            "changes tests (cart.test.js)",
            f"  {bad} Bad: failed; 1 file +0 -0; check failed",
        ]
    )
    assert night.fleet.job(bad).receipt.error.endswith("(exit status 1): error: bad")
    brief = "".join(report_lines(made, is_brief=True))
    assert cheat in brief and not any(word in brief for word in ("Cheat", "verify", str(repo)))

    night.review.keep(red)
    view = report_view(make_report(night.service, "1h", UTC))
    conflicts = {row["job_id"]: row["conflicts_with_base"] for row in view["branches"]}
    assert conflicts == {blue: ["shop.txt"], cheat: [], more: [], bad: []}


def test_to_dos_that_are_held_or_still_wait_are_named(store, tmp_path):
    todo = FileDesk(store, tmp_path / "todo.md")
    todo.write(
        "- [ ] Tax 🆔 tax\n- [ ] Cart ⛔ tax\n- [ ] Mail it tomorrow\n"
        "- [ ] Phone #manual\n- [ ] Renew 📅 2099-01-01\n"
    )
    todo.dispatch()
    made = make_report(Service(store, FleetPolicy()), "1h", UTC)
    lines = list(report_lines(made))
    held, queued, waiting = lines[lines.index("\nTo-dos that have not run") + 1 :]
    assert held.startswith('  Mail it tomorrow → held: "tomorrow" may say when')
    assert queued == f"  Tax → in the queue; lowtide why {todo.job_of('Tax').id}"
    assert waiting == '  Cart → waits for "Tax" (line 1)'
    assert "Tax" not in "".join(report_lines(made, is_brief=True))
