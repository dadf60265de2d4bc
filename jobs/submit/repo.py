"""Which repository a job works on. Its producer asks, and its worker asks again."""

import os
from pathlib import Path

from lowtide.base.errors import UsageError
from lowtide.jobs.policy.handlers import BaseHandler


def choose_repo(handler: BaseHandler, wanted: str | None) -> str | None:
    """The job's own, if the handler allows that, or else the handler's."""
    own, folders, _ = handler.repositories
    if wanted is None:
        if folders and not own:
            raise UsageError(f"Name a repository under {' or '.join(folders)}, with --repo.")
        return own
    if not wanted.startswith(("/", "~")):
        raise UsageError(f"Give the whole path of the repository, not {wanted!r:.80}.")
    real = _resolve(wanted)
    if is_own_repo(handler, wanted) or any(real.is_relative_to(_resolve(f)) for f in folders):
        return str(real)
    raise UsageError(
        f"This job may not work on {wanted!r:.200}. Use a handler that has it as its `repo`, "
        "or has it or a folder above it in its `repos`."
    )


def is_own_repo(handler: BaseHandler, path: str) -> bool:
    own = handler.repositories.own
    return bool(own and _resolve(path) == _resolve(own))


def _resolve(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
