"""The `copy`, `setup` and `check` that `lowtide init --repo` proposes, from a project's files."""

import json
import re
import shlex
import tomllib
from contextlib import suppress
from typing import NamedTuple

from lowtide.base.loose_json import parse_object
from lowtide.jobs.git.copying import files_to_copy
from lowtide.jobs.git.repository import Repository

# None insists on its lock file, which an agent that adds a dependency cannot update.
_NODE = {
    "pnpm-lock.yaml": "pnpm install --no-frozen-lockfile",
    "yarn.lock": "yarn install",
    "bun.lock": "bun install",
    "package-lock.json": "npm install",
    "package.json": "npm install --no-package-lock",
}
_PYTHON = {
    "uv.lock": "uv sync",
    "poetry.lock": "env POETRY_VIRTUALENVS_IN_PROJECT=true poetry install",
}
_REQUIREMENTS = re.compile(r"((dev|test)[-_])?requirements([-_](dev|tests?))?\.txt")
_FOR_TESTS = ("test", "tests", "testing", "dev")
_PYTEST = ".venv/bin/python -m pytest"


class _Commands(NamedTuple):
    setup: tuple[str, ...] = ()
    check: tuple[str, ...] = ()


def project_settings(repository: Repository) -> str:
    """Lines of a handler's table. It goes by what is committed, since a worktree has only that."""
    names = repository.git.names("ls-tree", "-z", "--name-only", "HEAD")
    python, node = _python(repository, names), _node(repository, names)
    setup, check = python.setup + node.setup, python.check + node.check
    if not check and re.search(r"(?m)^test *:", _read(repository, names, "Makefile")):
        check = ("make test",)
    lines = [
        "# Runs in each new worktree, with the network.",
        f"setup = {_words(setup)}" if setup else '# setup = ["npm", "install"]',
        "# Decides whether the work is done.",
        f"check = {_words(check)}" if check else '# check = ["make", "test"]',
    ]
    # They often hold keys, so the user decides.
    if not files_to_copy(repository, None) and (private := files_to_copy(repository, [".env*"])):
        lines += [
            "# Uncomment this if the tests need these files. The agent can then read them.",
            f"# copy = {json.dumps(sorted({path.split('/')[0] for path in private}))}",
        ]
    return "".join(f"{line}\n" for line in lines)


def _python(repository: Repository, names: list[str]) -> _Commands:
    for lock, install in _PYTHON.items():
        if lock in names:
            return _Commands((install,), (_PYTEST,))
    wanted = [word for name in filter(_REQUIREMENTS.fullmatch, names) for word in ("-r", name)]
    settings = {}
    with suppress(tomllib.TOMLDecodeError):
        settings = tomllib.loads(_read(repository, names, "pyproject.toml"))
    if "setup.py" in names or settings.keys() & {"project", "build-system"}:
        extras = settings.get("project", {}).get("optional-dependencies", {})
        wanted += ["-e", next((f".[{name}]" for name in _FOR_TESTS if name in extras), ".")]
    if not wanted:
        return _Commands()
    install = shlex.join([".venv/bin/pip", "install", "--quiet", *wanted, "pytest"])
    return _Commands(("python3 -m venv .venv", install), (_PYTEST,))


def _node(repository: Repository, names: list[str]) -> _Commands:
    if not (install := next((_NODE[name] for name in _NODE if name in names), None)):
        return _Commands()
    scripts = (parse_object(_read(repository, names, "package.json")) or {}).get("scripts") or {}
    # What `npm init` writes there always fails.
    has_tests = "test" in scripts and "no test specified" not in str(scripts)
    return _Commands((install,), (f"{install.split()[0]} run test",) * has_tests)


def _read(repository: Repository, names: list[str], name: str) -> str:
    return repository.git("cat-file", "-p", f"HEAD:{name}") if name in names else ""


def _words(commands: tuple[str, ...]) -> str:
    """JSON's lists and escapes are TOML's too."""
    return json.dumps(
        ["sh", "-c", " && ".join(commands)] if commands[1:] else shlex.split(commands[0])
    )
