"""Tables with any heading, as people save them, come back from `results` with every cell."""

import csv
import io
import json
import random
from contextlib import closing

import pytest

from lowtide.base.errors import UsageError
from lowtide.base.names import column_name
from lowtide.files.jobfile import JobFile
from lowtide.jobs.model.payload import read_call
from lowtide.jobs.model.request import OPTIONS, JobRequest
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.service import Service
from lowtide.service.preview import preview

HEADINGS = [
    *("What's wrong?", "Note: more", "Good, bad or ugly?", 'Size (")', '"Quoted"', "a;b", "a|b"),
    *("Q1\nWhy?", "客户", "Prénom", "#", "%", "=SUM", "2027", "State", "result", "lowtide_state"),
    *("Order ID", "order_id", "text", "cat", "token", "tenant_id", "[x]", "", "", "", *OPTIONS),
]
FROM_FILE = NewBatch(skips_known_rows=True)
CELLS = ["", "007", "1,5", "a;b", "a\tb", 'say "hi"', "two\nlines", "总结", "{text}", "=1+1", "|"]


def saved(chance, headings, rows):
    """The text of a file, and how its name ends."""
    if all(headings) and chance.random() < 0.25:
        objects = [dict(zip(headings, row, strict=True)) for row in rows]
        return "".join(f"{json.dumps(it)}\n" for it in objects), ".jsonl"
    writer = csv.writer(
        file := io.StringIO(),
        delimiter=chance.choice(",;\t|"),
        quoting=chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=chance.choice(["\n", "\r\n"]),
    )
    margin = [""] * chance.choice([0, 0, 3])
    above = chance.choice([[], [], [["Export of May"], []]])
    writer.writerows(row + margin for row in [*above, headings, *rows, []])
    return file.getvalue(), ".csv"


@pytest.fixture
def batches(fleet):
    fleet.apply('handlers.say = { kind = "command", argv = ["cat"] }')
    return Service(fleet.store, FleetPolicy()).batches


def add(batches, path, template=None, **options):
    with closing(JobFile(path, JobRequest(target="say", **options), template=template)) as file:
        return batches.add(file, FROM_FILE)


def test_every_cell_comes_back_or_the_file_is_refused_with_the_cause(batches, store, tmp_path):
    for seed in range(300):
        chance = random.Random(seed)
        asked = chance.choice([it for it in HEADINGS[:26] if it])
        headings = [asked, *chance.sample([it for it in HEADINGS if it != asked], seed % 5 + 1)]
        chance.shuffle(headings)
        rows = [
            [chance.choice(CELLS) + f"row {n}" * (heading == asked) for heading in headings]
            for n in range(3)
        ]
        text, suffix = saved(chance, headings, rows)
        path = tmp_path / f"rows{suffix}"
        path.write_bytes(text.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"])))
        template = "Do {" + asked.replace("\n", " ") + "}"
        names = [column_name(heading) for heading in headings if heading]
        if len({*names}) < len(names) and (suffix == ".csv" or column_name(asked) == "order_id"):
            with pytest.raises(UsageError, match="two columns are `order_id`"):
                add(batches, path, template)
            continue

        jobs = add(batches, path, template, key="")
        results = batches.results(jobs[0].batch)
        for job, row, found in zip(jobs, rows, results.rows, strict=True):
            assert read_call(store, job.id).args == [f"Do {row[headings.index(asked)]}"], seed
            cells = {h or f"Column {at}": row[at - 1] for at, h in enumerate(headings, 1)}
            assert {h: found.get(h, "") for h in cells} == cells, seed
            assert found.keys() <= {*results.columns}, seed


def test_a_batch_takes_only_the_rows_that_it_lacks(batches, fleet, tmp_path):
    def added(rows, template="{review}", **options):
        (path := tmp_path / "rows.csv").write_text(f"order,review\n{rows}")
        jobs = add(batches, path, template, **{"batch": "b"} | options)
        return sum(not job.duplicate for job in jobs)

    many = "".join(f"{n},good\n" for n in range(40))
    assert added(many + "7,good\n") == 41  # A row may be there twice on purpose.
    assert len(fleet.drain()) == 41
    assert added("7,good\n" + many, priority=3) == 0
    assert added("40,bad\n" + many + "7,good\n7,good\n") == 2
    assert batches.read("b").rows == 43
    defaults = JobRequest(target="say", batch="b")
    with closing(JobFile(tmp_path / "rows.csv", defaults, template="{review}")) as file:
        assert preview(Service(fleet.store, FleetPolicy()), file, FROM_FILE).duplicates == 43

    row = "1,good\n"
    assert [added(row, "Say {review}"), added(row, tenant="acme"), added(row, batch="c")] == [1] * 3
    assert [added("50,keyed\n", key="k{order}"), added("50,keyed\n")] == [1, 0]
    fleet.drain()
    batches.delete("b")
    assert added(row) == 1
