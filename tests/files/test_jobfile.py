import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from lowtide.base.errors import UsageError
from lowtide.jobs.model.request import OPTIONS, JobRequest
from tests.files.reading import read_jobs
from tests.support import ROOT

DEFAULTS = JobRequest(target="report", account="main")
EXPECTED = [
    JobRequest(
        target="report", account="main", args=["写本周的周报, part 1\nof 2"], key="007", priority=2
    ),
    JobRequest(
        target="report",
        account="main",
        tenant="other",
        args=['"Dune" in brief'],
        cost=Decimal("0.05"),
    ),
]


@pytest.fixture
def read(tmp_path):
    def read(text, codec="utf-8", defaults=DEFAULTS, encoding=None):
        path = tmp_path / "jobs.csv"
        path.write_bytes(text.encode(codec))
        return read_jobs(path, defaults, encoding=encoding)

    return read


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize(
    "text",
    [
        "text,key,priority,tenant,cost\n"
        '"写本周的周报, part 1\nof 2",007,2\n"""Dune"" in brief",,,other,0.05',
        "sep=;\r\nJobs;;\r\n;;\r\nText;Key;Priority;Tenant;Cost;;\r\n"
        '"写本周的周报, part 1\r\nof 2";007;2,0;;;;'
        '\r\n;;;;;;\r\n"""Dune"" in brief";;;other;0,05 €;;\r\n',
        '\tkey\ttext\tpriority\ttenant\tcost\n0\t007\t"写本周的周报, part 1\nof 2"\t2\n'
        '1\t\t"Dune" in brief\t\tother\t$0.05\n',
        '{"text": "写本周的周报, part 1\\nof 2", "key": "007", "priority": 2, "cost": null}\n\n'
        '{"text": "\\"Dune\\" in brief", "tenant": "other", "cost": 0.05}\n',
    ],
)
def test_every_way_of_saving_gives_the_same_jobs(read, text, codec):
    found = [(job.target, job.args, job.options) for job in read(text, codec).values()]
    assert found == [(job.target, job.args, job.options) for job in EXPECTED]


@pytest.mark.parametrize(
    ("name", "text"),
    [("jobs.csv", "```csv\ntext\nx\n```\n"), ("jobs.json", '[\n {\n  "text": "x"\n }\n]')],
)
def test_a_code_fence_or_an_array_around_the_rows_is_no_job(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [job.args for job in read_jobs(tmp_path / name, DEFAULTS).values()] == [["x"]]


def test_a_named_encoding_is_used(tmp_path):
    (path := tmp_path / "jobs.csv").write_text("text\nОтчёт\n", encoding="cp1251")
    assert read_jobs(path, DEFAULTS, encoding="cp1251")[2].args == ["Отчёт"]


def test_under_a_lone_heading_each_line_is_a_text(read):
    jobs = read('text\none, two; three\n\n"four, five"\n')
    assert {row: job.args for row, job in jobs.items()} == {
        2: ["one, two; three"],
        4: ["four, five"],
    }


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("tokens", '"12,000"', 12_000),
        ("tokens", "1 200", 1200),
        ("cost", '"1.234,5"', Decimal("1234.5")),
        ("timeout", "0:30:00", timedelta(minutes=30)),
        ("at", "2027/1/4 9:00", datetime(2027, 1, 4, 9)),
        ("at", "1/14/2027 9:00 PM", datetime(2027, 1, 14, 21)),
        ("by", "2027-01-04T09:00+08:00", datetime(2027, 1, 4, 1, tzinfo=UTC)),
        ("deadline", "2h", "2h"),
        ("allow_peak", "TRUE", True),
        ("allow_peak", "no", False),
    ],
)
def test_cells_are_read_as_spreadsheets_write_them(read, column, cell, value):
    jobs = read(f"text,{column.replace('_', ' ').title()}\nx,{cell}")
    assert jobs[2].options[column] == value


@pytest.mark.parametrize(
    ("column", "cell", "given"),
    [
        ("tenant", "bolt", {"tenant": "acme"}),
        ("cost", "469", {"cost": "0.01"}),
        ("priority", "3", {"priority": 0}),
        ("allow_peak", "yes", {"allow_peak": False}),
        ("at", "09:00", {"delay": "1h"}),
    ],
)
def test_a_cell_that_contradicts_the_command_line_is_refused(read, column, cell, given):
    with pytest.raises(UsageError, match=f"row 3: `{column}` is '{cell}', which contradicts --"):
        read(f"text,{column}\nx,\ny,{cell}", defaults=JobRequest(target="report", **given))


def test_a_cell_may_say_what_the_command_line_says(read):
    defaults = JobRequest(target="report", timeout="90s", cost="0.5", tenant="acme")
    job = read("text,timeout,cost,tenant\nx,0:01:30,$0.50,", defaults=defaults)[2]
    assert job.options == {"timeout": timedelta(seconds=90), "cost": 0.5, "tenant": "acme"}


def test_ordinary_words_are_no_misspelt_options(read):
    assert len(read("text,act,cat,lat,buy,count,entries\nx,1,2,3,4,5,6")[2].offered) == 6


@pytest.fixture
def fill(tmp_path):
    def fill(text, template, **options):
        (path := tmp_path / "jobs.txt").write_text(text, encoding="utf-8")
        defaults = JobRequest(target="report", **options)
        return list(read_jobs(path, defaults, template=template).values())

    return fill


def test_with_a_template_every_column_is_data(fill):
    names = [*OPTIONS, "token", "tenant_id", "review"]
    (job,) = fill(
        f"{','.join(names)}\n{'7,' * (len(names) - 1)}good", "{review}", tenant="acme", key=""
    )
    assert (job.args, job.options, list(job.offered)) == (["good"], {"tenant": "acme"}, names)


def test_an_option_takes_a_template_of_its_own(fill):
    table = "Customer,Rank,Limit,Minutes,review\nacme,2,$0.50,5,good\nbolt,,,,bad\n"
    given = {"priority": "{rank}", "max_cost": "{limit}", "timeout": "{minutes}m"}
    first, second = fill(table, "{review}", tenant="{Customer}", **given)
    assert first.options == {
        "tenant": "acme",
        "priority": 2,
        "max_cost": Decimal("0.5"),
        "timeout": timedelta(minutes=5),
    }
    assert second.options == {"tenant": "bolt"}
    assert fill(table, "{review}", title="{{rank}}")[0].options == {"title": "{rank}"}
    with pytest.raises(UsageError, match="row 4: `customer` is empty, and the tenant is made"):
        fill(table + ",,,,ugly", "{review}", tenant="{Customer}")


@pytest.mark.parametrize(
    ("table", "template", "text"),
    [
        (
            "Team,What's wrong?,Note: more\nred,printer jams,x",
            "For {Team}: {What's wrong?} / {Note: more} {{Note: more}} {mood: 'good'}",
            "For red: printer jams / x {Note: more} {mood: 'good'}",
        ),
        ("Note: more\nx", '{"a": 1} {Note: more}', '{"a": 1} x'),
        ('id,"Good, bad or ugly?"\n1,good', "B {Good, bad or ugly?}", "B good"),
        ('id,"Q1\nWhy?"\n1,because', "{Q1 Why?}", "because"),
        ("Team\nTeam,Name\nred,Ada", "{team} {name}", "red Ada"),
        ("\ttext\n7\tteapot", None, "teapot"),
        ("text,id\nx,1\n\ufefftext,id\n", None, "x"),
        ("who,damage\nAda,Total\nBob,none", "{who} {damage}", "Ada Total"),
    ],
)
def test_any_heading_is_found_and_filled_in(fill, table, template, text):
    jobs = fill(table, template)
    assert (jobs[0].args, len(jobs)) == ([text], 1 + ("Bob" in table))


@pytest.mark.parametrize(
    ("table", "template", "message"),
    [
        ("a,What’s wrong?\n1,2", "{a} {What's wrong?}", "Did you mean 'what’s_wrong"),
        ("a,Note: more\n1,2", "{a} {Note: mor}", "Did you mean 'note:_more'"),
        ('{"a": 1}\n{"a": 2, "dc:title": "x"}', "{a} {dc:title}", "row 1: the template names"),
        ("who,owes\nAda,30\nTotal,30", "Remind {who} to pay {owes}", "row 3: 'Total' looks"),
    ],
)
def test_no_row_runs_without_its_data(fill, table, template, message):
    with pytest.raises(UsageError, match=message):
        fill(table, template)


def test_a_column_without_a_heading_is_called_by_its_place(read):
    first, second = read(",text,,x,,\n17,hi,keepme,1,,\n18,ho,,,last,").values()
    assert first.row == {"Column 1": "17", "text": "hi", "Column 3": "keepme", "x": "1"}
    assert second.row["Column 5"] == "last"


def test_the_columns_that_set_options_are_those_of_the_manual():
    manual = (ROOT / "docs/batches.md").read_text(encoding="utf-8")
    table = manual.partition("| Column | Cell |")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", table)))
    assert {*listed} == {"text", *(name for name, it in OPTIONS.items() if it.is_column)}


def test_other_columns_are_the_rows_own_even_if_another_option_has_their_name(read):
    job = read("text,My notes,batch,max_cost,key\nx,mine,7,,k")[2]
    assert job.row == {"text": "x", "My notes": "mine", "batch": "7", "max_cost": "", "key": "k"}
    assert job.offered == {"my_notes": "mine", "batch": "7", "max_cost": ""}
    assert job.options == {"account": "main", "key": "k"}


def test_a_template_takes_its_columns_as_data_and_leaves_other_braces(tmp_path):
    (path := tmp_path / "a.csv").write_text("Shop\nThe review,cost,priority\n{cost} ok,dear,3\n")
    template = '{The review}, {cost}. Say {"a": {"b": 1}} or {{cost}}'
    job = read_jobs(path, DEFAULTS, template=template)[3]
    assert job.args == ['{cost} ok, dear. Say {"a": {"b": 1}} or {cost}']
    assert job.options == {"account": "main"}
    for template, words in [("{cost} {the reviw}", "mean 'the_review'"), ("{}", "names no column")]:
        with pytest.raises(UsageError, match=words):
            read_jobs(path, DEFAULTS, template=template)


LATE_CHINESE = "text\r\n" + f"{'x' * 30_001}\r\n" * 80 + "总结这一周的笔记，写成周报\r\n"


@pytest.mark.parametrize(("codec", "named"), [("utf-8", None), ("utf-16", None), ("gbk", "gbk")])
def test_what_comes_late_in_a_large_file_is_decoded(read, codec, named):
    jobs = read(LATE_CHINESE, codec, encoding=named)
    assert (len(jobs), jobs[82].args) == (81, ["总结这一周的笔记，写成周报"])


def test_what_comes_too_late_for_the_guess_is_refused_and_not_misread(read):
    with pytest.raises(UsageError, match=r"not text in utf-8.*name its encoding"):
        read(LATE_CHINESE, "gb18030")


@pytest.mark.parametrize("codec", ["utf-8", "gb18030"])
@pytest.mark.parametrize("heading", ["text", "text "])
def test_the_guess_may_see_only_half_a_character(read, codec, heading):
    text = "总结这一周的笔记，写成周报" * 90_000
    assert read(f"{heading}\n{text}", codec)[2].args == [text]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("text,key\nrésumé,1\n\0", "holds a NUL"),
        ("prompt,key\nx,1", "no `text` column.*--template"),
        ("text,key,key\nx,1,2", "row 1: two columns are `key`"),
        ("text,tennant\nx,acme", "Did you mean 'tenant'"),
        ('text,key\n"two\nlines",1\n,2', "row 3: `text` is empty"),
        ("text,key\none, two,1", "row 2: more cells than the header"),
        ('text,key\nfine,1\n"open,2\nnext,3', "row 3: a double quote is not closed"),
        ("text,priority\nx,high", "row 2: `priority`: 'high' is not a number"),
        ("text,priority\nx,1.5", "not a whole number"),
        ("text;tokens\nx;1.000", "ambiguous"),
        ("text;cost\nx;1,234", "Write 1234 or 1.234"),
        ("text,at\nx,1/4/2027 9:00", "Write 2027-01-04 or 2027-04-01"),
        ("text,deadline\nx,46401.375", "a spreadsheet's number for a date"),
        ("text,cost\nx,1\nTotal,1", "row 3: 'Total' looks like a row of totals"),
        ("text,note\nx,1\ny,Total:\n,\n", "row 3: 'Total:' looks like a row of totals"),
        ("note,text\nSubtotal,3\nz,y", "row 2: 'Subtotal' looks like a row of totals"),
        ('{"text": "x", "Text": "y"}', "row 1: two columns are `text`"),
        ("text,allow_peak\nx,maybe", "neither true nor false"),
        ('{"text": "x"}\n{"text": "y"', "row 2: not a JSON object"),
        ('{"text": ["x"]}', "row 1: `text`: must be a single value"),
    ],
)
def test_a_bad_file_names_the_row_at_fault(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("template", "key", "message"),
    [
        ("{reveiw}", None, "no `reveiw` column.*Check the name in the template"),
        ("{review}", "{idd}", "row 2: the template names `idd`.*Did you mean 'id'"),
        ("{review}", "{id}", "row 3: `id` is empty, and the key is made of it"),
    ],
)
def test_a_template_that_does_not_fit_the_file_is_refused(tmp_path, template, key, message):
    (path := tmp_path / "jobs.csv").write_text("id,review\n0,good\n,bad\n")
    with pytest.raises(UsageError, match=message):
        read_jobs(path, JobRequest(target="report", key=key), template=template)


@pytest.mark.parametrize(
    ("rest", "ending"),
    [
        ("a,2", "delete the row."),
        (',2\na,3\nTotal,4\n,5\n"open', "The same goes for 2 other rows: 3, 6."),
        (",2\n" * 30, "21, 22 and more."),
    ],
)
def test_a_refusal_names_the_other_rows_with_that_fault(read, rest, ending):
    with pytest.raises(UsageError, match=f"row 2: `text` is empty.*{re.escape(ending)}$"):
        read(f"text,order\n,1\n{rest}")


def test_add_stores_a_file_whole_or_not_at_all(project):
    project.apply('providers.api = {}\nhandlers.report = { kind = "command", argv = ["cat"] }')
    rows = "text,key,provider\n" + "".join(f"part {n},k{n},api\n" for n in range(60))
    project.write("jobs.csv", rows + "last,k60,apo\n")
    refusal = project.run("add", "report", "--from", "jobs.csv", status=2).stderr
    assert "jobs.csv, row 62: There is no provider 'apo'. Did you mean 'api'?" in refusal

    added = project.json("add", "report", "--from", "-", stdin=rows + "part 0,k0,api\n")
    assert [job["duplicate"] for job in added] == [False] * 60 + [True]


def test_add_takes_the_encoding_that_it_is_told(project):
    project.apply('handlers.report = { kind = "command", argv = ["cat"] }')
    (project.folder / "jobs.csv").write_bytes("text\nПривет\n".encode("koi8-r"))
    (job,) = project.json("add", "report", "--from", "jobs.csv", "--encoding", "koi8-r")
    assert project.json("show", job["id"])["title"] == "Привет"


@pytest.mark.parametrize("text", ["review,Key\ngood,k1", '{"review":"a"}\n{"review":"b","key":1}'])
def test_a_template_does_not_pass_over_keys_unasked(tmp_path, text):
    def keys(key):
        jobs = read_jobs(path, JobRequest(target="report", key=key), template="{review}")
        return [job.options.get("key") for job in jobs.values()]

    (path := tmp_path / "jobs").write_text(text)
    with pytest.raises(UsageError, match=re.escape('--key "{key}"')):
        keys(None)
    assert {*keys("")} == {None}
    assert all(keys("{review}"))
