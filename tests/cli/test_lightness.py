"""What a command loads is most of what it costs. `make bench` has the times."""

import subprocess
import sys

SETTINGS = '[providers.p]\n[handlers.h]\nkind = "command"\nargv = ["cat"]\nprovider = "p"\n'
RUNS_JOBS = (
    *(f"lowtide.jobs.{room}" for room in ("worker", "kinds", "git", "process", "running", "meter")),
    *("lowtide.dispatcher.todos", "lowtide.dispatcher.daemon", "lowtide.web", "lowtide.base.dates"),
    *("rq", "aiohttp", "httpx", "jsonschema", "regex", "holidays", "chardet", "pydantic_settings"),
)
MODELS = "lowtide.base.model"  # Typer loads pydantic itself.
COMMANDS = """
from lowtide.cli import main
for line in {lines!r}:
    try:
        main(line.split())
    except SystemExit as exit:
        assert not exit.code, line
"""


def loaded_by(project, program, among):
    program += "\nimport sys; print(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=project.folder,
        env=project.env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return sorted({*among} & {*done.stderr.split()})


def test_a_command_loads_only_what_it_uses(project):
    project.apply(SETTINGS)
    adding = COMMANDS.format(lines=["add h text"])
    submitting = "from lowtide import Client; Client().submit('h', 'text')"
    assert loaded_by(project, adding + "\n" + submitting, RUNS_JOBS) == []

    job = project.json("list")[0]["id"]
    lines = ["status", "status --json", "list", "pause", "resume", "audit"]
    lines += [f"{command} {job}" for command in ("why", "show", "logs", "cancel", "retry")]
    assert loaded_by(project, COMMANDS.format(lines=lines), [*RUNS_JOBS, MODELS]) == []


def test_a_command_inside_a_job_loads_no_client_of_redis(project):
    assert loaded_by(project, COMMANDS.format(lines=["job --help"]), ["redis", MODELS]) == []
