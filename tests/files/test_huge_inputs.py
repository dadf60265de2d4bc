"""Past a stated limit, an input gets a refusal that names it."""

import os
from pathlib import Path

import pytest

from lowtide import Client, report
from lowtide.base.errors import UsageError
from lowtide.base.textfile import MIB, read_text
from lowtide.base.units import format_money, parse_duration, parse_money
from lowtide.host.settings import load_settings
from lowtide.jobs.model.request import OPTIONS, JobRequest
from tests.files.reading import read_jobs

DIGITS = "9" * 5000


@pytest.mark.parametrize(("size", "cause"), [(2**30, "limit of 256 MiB"), (MIB, "not text")])
def test_a_binary_given_as_a_job_file(tmp_path, size, cause):
    (file := tmp_path / "disk.img").touch()
    os.truncate(file, size)
    with pytest.raises(UsageError, match=cause):
        read_jobs(file, JobRequest(target="echo"))


def test_a_file_without_an_end():
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        read_text(Path("/dev/zero"), most_bytes=MIB)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nested over 20"),
        ("a = " + "{a=" * 5000 + "1" + "}" * 5000, "nested over 20"),
        ("providers" + ".a" * 5000 + " = 1", "nested over 20"),
        ("[providers" + ".a" * 30 + "]", "nested over 20"),
        (f"max_backlog = {DIGITS}", "over 30 digits"),
        (f"retention = 0x{DIGITS}", "over 30 digits"),
        ("#" * (4 * MIB + 1), "limit of 4 MiB"),
    ],
    ids=range(7),
)
def test_settings(tmp_path, text, cause):
    (file := tmp_path / "lowtide.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_settings(file)


@pytest.mark.parametrize("value", ["[" * 5000, f'{{"p": {{"qps": {DIGITS}}}}}'], ids=range(2))
def test_variables(monkeypatch, value):
    monkeypatch.setenv("LOWTIDE_PROVIDERS", value)
    with pytest.raises(UsageError, match="LOWTIDE_"):
        load_settings()


@pytest.mark.parametrize("column", ["priority", "tokens", "cost", "timeout"])
def test_a_long_number_in_a_cell(tmp_path, column):
    (file := tmp_path / "jobs.csv").write_text(f"text,{column}\nhello,{DIGITS}\n")
    with pytest.raises(UsageError, match=f"row 2: `{column}`"):
        read_jobs(file, JobRequest(target="echo"))


@pytest.mark.parametrize("parse", [parse_duration, parse_money])
def test_a_long_number_from_a_program(parse):
    with pytest.raises(UsageError, match="a huge value is not"):
        parse(10**5000)


def test_a_long_number_in_json_lines(tmp_path):
    (file := tmp_path / "jobs.jsonl").write_text(f'{{"text": "a", "priority": {DIGITS}}}')
    with pytest.raises(UsageError, match="`priority`: a number has at most 100"):
        read_jobs(file, JobRequest(target="echo"))


def test_a_long_number_as_any_option(fleet):
    fleet.apply()
    for name in (name for name, option in OPTIONS.items() if option.kind != "flag"):
        with pytest.raises(UsageError, match="a huge value"):
            fleet.add(**{name: 10**5000})


def test_a_long_number_as_an_argument_of_the_client(project):
    project.apply("")
    with Client(project.env["LOWTIDE_REDIS_URL"]) as tide:
        job = tide.submit("os.getpid")
        for method, names in [
            (tide.job, ["job_id"]),
            (tide.jobs, ["state", "cursor", "limit", "since", "search"]),
            (tide.pause, ["account", "reason", "duration"]),
            (tide.spend, ["by", "since", "until"]),
            (job.cancel, ["if_state", "if_version"]),
            (job.edit, ["to", "priority", "max_cost"]),
            (job.wait, ["timeout"]),
            (report, ["model", "follow_ups"]),
        ]:
            for name in names:
                with pytest.raises(UsageError, match="a huge value"):
                    method(**{name: [10**5000]})


def test_a_vanishing_amount_is_short_in_print():
    assert len(format_money(parse_money("1e-999999999"))) == 32


def test_a_rows_own_columns(fleet):
    fleet.apply()
    with pytest.raises(UsageError, match=r"The row takes 1,048,588 bytes, over the limit of 1 MiB"):
        fleet.add(row={"notes": "x" * MIB})
