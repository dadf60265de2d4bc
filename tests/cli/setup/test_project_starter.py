"""What `init --repo` proposes for a project."""

import tomllib

import pytest

from lowtide.cli.setup.project_starter import project_settings
from lowtide.jobs.git.repository import Repository

PYTEST = [".venv/bin/python", "-m", "pytest"]
PIP = (
    "python3 -m venv .venv && .venv/bin/pip install --quiet -r requirements.txt -e '.[test]' pytest"
)
PYPROJECT = "[project.optional-dependencies]\ntest = []\n"
PACKAGE = '{"scripts": {"test": "mocha"}}'


@pytest.mark.parametrize(
    ("files", "setup", "check"),
    [
        ({"README": ""}, None, None),
        ({"Makefile": "all:\ntest: all\n"}, None, ["make", "test"]),
        ({"uv.lock": "", "pyproject.toml": PYPROJECT}, ["uv", "sync"], PYTEST),
        ({"requirements.txt": "", "pyproject.toml": PYPROJECT}, ["sh", "-c", PIP], PYTEST),
        (
            {"package-lock.json": "", "package.json": PACKAGE},
            ["npm", "install"],
            ["npm", "run", "test"],
        ),
        ({"package-lock.json": "", "package.json": "{"}, ["npm", "install"], None),
    ],
)
def test_setup_and_check_follow_from_the_lock_files(repo, files, setup, check):
    repo.commit(files)
    settings = tomllib.loads(project_settings(Repository.open(str(repo))))
    assert (settings.get("setup"), settings.get("check")) == (setup, check)


def test_a_file_that_may_hold_keys_is_only_offered(repo):
    repo.commit({".env.example": ""})
    repo.write({".env": "KEY=1"})
    assert '\n# copy = [".env"]\n' in project_settings(Repository.open(str(repo)))
