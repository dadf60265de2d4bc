"""A whole night on one repository, from `init` to the last review, for any agent to play."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from lowtide.testing import Fleet

CHECK = '["sh", "-c", "! grep -r UNFINISHED --include=*.txt ."]'
QUESTION = "Which colour?\n1. Red\n2. Blue"
LIMIT = None  # in the place of a turn's last words: the provider refuses until it is morning


class Turn(NamedTuple):
    hears: str  # a part of the prompt that begins it
    runs: str
    says: str | None


TODOS = {
    "Greet-task": [
        Turn("Greet-task", "echo Helo > greeting.txt", "Greeted.\nDONE"),
        Turn("It is spelt Hello", "sed -i s/Helo/Hello/ greeting.txt", "Spelt it.\nDONE"),
    ],
    "Paint-task": [
        Turn("Paint-task", "echo primer >> paint.txt", f"BLOCKED: {QUESTION}"),
        Turn("Blue, please", "echo blue >> paint.txt", "Painted.\nDONE"),
    ],
    "Price-task": [
        Turn("Price-task", "echo UNFINISHED > prices.txt", "Priced.\nDONE"),
        Turn("prices.txt:UNFINISHED", "echo 19 > prices.txt", "Priced it all.\nDONE"),
    ],
    "Clear-task": [Turn("Clear-task", "echo > shop.txt", "Cleared.\nDONE")],
    "Count-task": [
        Turn("Count-task", "echo one >> count.txt", LIMIT),
        Turn("You were interrupted", "echo two >> count.txt", "Counted.\nDONE"),
    ],
}


def play_night(command, repo, agent, *, provider="", handler=""):
    """In the current folder, with that TOML laid over what `init` writes. Returns the report."""
    command("init", "--agent", agent, "--repo", repo)
    name = {"dsh": "deepseek", "claude": "anthropic", "codex": "openai"}[agent]
    settings = f"""
        [providers.{name}]
        {provider}
        [handlers.agent]
        check = {CHECK}
        {handler}
    """
    with Path("lowtide.toml").open("r+", encoding="utf-8") as file:
        text = file.read().replace('path = "todo.md"', 'path = "todo.md"\noutbox = "outbox.md"')
        file.seek(0)
        file.write(text)
    todo, before = Path("todo.md"), repo.state()
    todo.write_text("".join(f"- [ ] {title}\n" for title in TODOS))

    with Fleet(settings, isolation="process") as fleet:

        def work():
            command("dispatch", "--once")
            fleet.run(timeout=300)
            command("dispatch", "--once")
            return json.loads(command("report", "--json"))

        def steps(report):
            return {
                need["job_id"]: [step.split()[1] for step in [need["next"], *need["then"]]]
                for need in report["needs_you"]
                if need["job_id"]
            }

        fleet.move_to("2099-01-05T18:00Z")
        report, review = work(), ["diff", "keep|drop"]
        greet, paint, price, clear, count = (job.id for job in fleet.submitted)
        printed = command("report")
        assert [job["id"] for job in report["parked"]] == [count], printed
        assert steps(report) == {
            **dict.fromkeys([greet, price, clear], review),
            paint: ["reply", *review],
        }, printed
        assert f"lowtide why {count}" in printed
        assert "lowtide resume" not in printed
        assert "Which colour? 1. Red 2. Blue" in printed
        assert f"{greet} Greet-task: 1 file +1; check passed" in printed
        assert fleet.client.job(price).receipt.details["check"] == "passed after 2 turns"
        assert "is still parked" in command("keep", count, status=1)

        todo.write_text(re.sub(r"(lowtide: asks.*\n)", r"\1  Blue, please\n", todo.read_text()))
        corrected = json.loads(command("reply", greet, "It is spelt Hello", "--json"))["id"]
        assert "a reply on this branch" in command("drop", greet, status=1)
        fleet.advance("1h")
        report = work()
        answered = json.loads(command("show", paint, "--json"))["reply"]
        expected = dict.fromkeys([corrected, answered, price, clear, count], review)
        assert (steps(report), report["parked"]) == (expected, []), command("report")
        counted = fleet.client.job(count).receipt
        assert (counted.attempts, counted.times_parked) == (1, 1)
        assert todo.read_text().count("- [x]") == 5, todo.read_text()
        assert "- [ ]" not in Path("outbox.md").read_text()
        assert repo.state() == before

        assert "+Hello" in command("diff", greet)
        for job in (paint, price, count, corrected):
            command("keep", job)
        command("drop", clear)
        assert {path.name: path.read_text() for path in repo.path.glob("*.txt")} == {
            "shop.txt": "one\ntwo\nthree\n",
            "greeting.txt": "Hello\n",
            "paint.txt": "primer\nblue\n",
            "prices.txt": "19\n",
            "count.txt": "one\ntwo\n",
        }
        assert len(repo.files("main")) == 6
        assert (repo.branches(), repo.git("status", "--porcelain")) == (["main"], "")

        report, printed = work(), command("report")
        assert (report["needs_you"], len(fleet.submitted)) == ([], 7), printed
        assert (printed.count("kept on main"), printed.count("dropped")) == (4, 1), printed
        return report
