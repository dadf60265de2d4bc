"""The names of the package, as a user's program and its type checker see them."""

import ast
import inspect
import shutil
import subprocess
import sys
from importlib import import_module

import pytest

import lowtide


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def test_mypy_knows_every_public_name_and_no_other(tmp_path):
    # This one file decides which names exist, so mypy is spared all that it imports.
    shutil.copy(lowtide.__file__, tmp_path / "lowtide.py")
    lines = ["import lowtide", "lowtide.reprot(cost=1)", "from lowtide import Cleint"]
    lines += [f"lowtide.{name}" for name in lowtide.__all__]
    (tmp_path / "program.py").write_text("\n".join(lines))
    options = ["--strict", "--no-site-packages", "--follow-imports=silent"]
    done = python("-m", "mypy", *options, "program.py", cwd=tmp_path)
    errors = [line for line in done.stdout.splitlines() if ": error: " in line]
    assert len(errors) == 2, done.stdout + done.stderr
    assert 'has no attribute "reprot"' in errors[0]
    assert 'has no attribute "Cleint"' in errors[1]


def test_a_program_gets_each_name_that_mypy_knows():
    known = {
        alias.asname: getattr(import_module(node.module), alias.name)
        for node in ast.walk(ast.parse(inspect.getsource(lowtide)))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lowtide.")
        for alias in node.names
    }
    assert {name: getattr(lowtide, name) for name in lowtide.__all__} == known


def test_a_misspelt_name_fails_at_run_time_too():
    with pytest.raises(AttributeError, match="reprot"):
        _ = lowtide.reprot


def test_a_name_is_imported_only_when_it_is_used():
    show = "print(*sorted(m for m in sys.modules if m.startswith(('lowtide', 'redis'))))"
    done = python("-c", f"import sys, lowtide; {show}; lowtide.report; {show}")
    at_first, later = map(str.split, done.stdout.splitlines())
    assert at_first == ["lowtide"]
    assert lowtide.report.__module__ in later and "redis" not in later


def test_the_service_loads_nothing_that_only_a_worker_needs():
    done = python("-c", "import sys, lowtide.service; print(*sys.modules)")
    loaded = set(done.stdout.split())
    assert "lowtide.service" in loaded
    assert not loaded & {"aiohttp", "genai_prices", "openpyxl", "lowtide.jobs.kinds.project"}
