"""The files in which a project says what its `setup` is to install."""

import os
import re

_LOCKS = {
    *("uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock"),
    *("package-lock.json", "pnpm-lock.yaml", "yarn.lock", "bun.lock"),
    *("Cargo.lock", "go.sum", "Gemfile.lock", "composer.lock"),
}
_LISTS = {
    *("pyproject.toml", "setup.py", "setup.cfg", "Pipfile", "package.json"),
    *("Cargo.toml", "go.mod", "Gemfile", "composer.json"),
}
_REQUIREMENTS = re.compile(r"requirements.*\.txt$")


def is_lock(path: str) -> bool:
    return os.path.basename(path) in _LOCKS


def names_dependencies(path: str) -> bool:
    return is_lock(path) or os.path.basename(path) in _LISTS or bool(_REQUIREMENTS.search(path))
