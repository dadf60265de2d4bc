"""Which folders a handler may have as its workspace. Settings ask, and the worker asks again."""

import os
from collections.abc import Iterable
from pathlib import Path

from lowtide.base.errors import UsageError
from lowtide.jobs.policy.handlers import BaseHandler


def check_workspace(handler: BaseHandler, private_paths: Iterable[Path]) -> None:
    """Refuse a fixed workspace from which a job could hand itself work or change the rules."""
    if (fixed := handler.fixed_workspace) is None:
        return
    workspace = Path(os.path.realpath(os.path.expanduser(fixed)))
    for path in private_paths:
        # A link inside the workspace can be replaced, and one outside it may lead in.
        places = (Path(os.path.realpath(path)), Path(os.path.realpath(path.parent), path.name))
        if any(place.is_relative_to(workspace) for place in places):
            raise UsageError(
                f"the workspace {fixed} holds {path}, so a job could hand itself work. "
                "Choose another folder, or move that out of it."
            )
