"""A table in, and its results out, on real workers."""

import csv

from lowtide import Client

ROWS = 5000
APP = """
import os

def classify(text, stars, *, shop="nobody", cost=None):
    with open(os.path.join(os.path.dirname(__file__), "ran"), "a") as ran:
        ran.write(text + "\\n")
    if int(stars) % 500 == 7 and os.path.exists(os.path.join(os.path.dirname(__file__), "down")):
        raise OSError("the provider is down")
    return [text, stars, shop, cost]
"""


def test_rows_come_back_in_order_and_failures_are_run_again_once(project, monkeypatch):
    project.write("app.py", APP)
    project.apply('handlers.classify = { kind = "function", function = "app.classify" }')
    rows = "".join(f"review {n},{n},acme,0.01\n" for n in range(ROWS))
    project.write("in.csv", "Review,stars,Shop,cost\n" + rows)
    down = project.write("down", "")
    project.start("worker", "--quiet", "--isolation", "thread", "--slots", "16")
    project.start("worker", "--quiet", "--slots", "1")
    add = ["classify", "--from", "in.csv", "--template", "Classify: {review}", "--batch", "reviews"]
    add += ["--cost", "{cost}"]
    assert {job["batch"] for job in project.json("add", *add)} == {"reviews"}
    status = project.json("batch", "reviews", "--wait", status=1)
    assert (status["total"], status["states"]["failed"], status["cost"]) == (ROWS, 10, 50)

    down.unlink()
    refusal = project.run("retry", "--batch", "reviews", status=2).stderr
    assert "would retry 10 jobs (10 failed)" in refusal
    assert project.run("retry", "--batch", "reviews", "--yes").stdout == "Retried 10 jobs.\n"
    monkeypatch.chdir(project.folder)
    with Client(project.env["LOWTIDE_REDIS_URL"]) as tide:
        assert tide.batch("reviews").wait(60).states["succeeded"] == ROWS
        assert tide.retry(batch="reviews").matched == 0
        (job,) = tide.submit_many([{"text": "t", "row": {"Stars": 1}}], target="classify")
        tide.batch(job.batch).wait(60)
        assert [row["result"] for row in tide.batch(job.batch).results()] == [
            ["t", 1, "nobody", None]
        ]
    assert len(project.read("ran").splitlines()) == ROWS + 10 + 1
    # A column replaces a parameter's default, also without a template or a batch's name.
    project.write("plain.csv", "text,stars,shop\nu,2,acme\n")
    (added,) = project.json("add", "classify", "--from", "plain.csv", "--wait")
    assert added["result"] == ["u", "2", "acme", None]

    project.run("results", "reviews", "-o", "out.csv")
    with (project.folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        heading, *found = csv.reader(file)
    assert heading == [
        "Review",
        "stars",
        "Shop",
        "cost",
        "state",
        "result",
        "error",
        "lowtide_cost",
    ]
    assert [(row[0], row[5]) for row in found] == [
        (f"review {n}", f'["Classify: review {n}", "{n}", "acme", "0.01"]') for n in range(ROWS)
    ]


def test_a_file_that_is_added_again_adds_nothing_unless_that_is_asked_for(project):
    project.apply('handlers.say = { kind = "command", argv = ["cat"] }')
    project.write("in.csv", "Rank,review,Cost\n1,good,2\n2,good,2\n")
    add = ["add", "say", "--from", "in.csv", "--template", "{review}", "--batch", "b"]
    first = project.run(*add, "--cost", "2", "--priority", "{rank}", "--budget", "5")
    again = project.run(*add)
    assert again.stdout == first.stdout
    assert "these columns are only data: 'Cost'." in again.stderr
    assert (
        "Added 0 jobs; 2 had been added before.\nTo run those once more, give --again"
        in again.stderr
    )
    asked = project.run(*add, "--cost", "{cost}", "--again", "--dry-run").stdout
    assert "would add 2 jobs" in asked and "The budget of 5.00 would hold some back" in asked
