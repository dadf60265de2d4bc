"""Tries a handler's `copy`, `setup` and `check` on the untouched base, as a job would."""

import os
import re
from pathlib import Path

from lowtide.base.text import first_few
from lowtide.doctor.finding import Finding
from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.on_branch import NotReady
from lowtide.jobs.git.repository import Repository
from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.kinds.project import Project

_CODE = re.compile(r"\.(py|[cm]?[jt]sx?|rb|go|rs|java|kt|c|cpp|php)$")
# With one of these spoilt, a check would fail whichever copy of the code it tests.
_OF_THE_CHECK = re.compile(
    r"test|spec|config|noxfile|(^|/)(\.|setup\.py|manage\.py|scripts/)", re.I
)
_OWN_INSTALL = (
    'Have `setup` install the project inside the worktree, and use that, like ".venv/bin/pytest". '
    "Do not `copy` a virtual environment."
)


def try_project(project: Project, repo: str, subject: str) -> Finding:
    handler = project.handler
    check = handler.check_command
    try:
        repository = Repository.open(repo)
        if any(f"{top}/" in word for top in (repo, repository.path) for word in check):
            detail = f"Its check uses {repo}, so it would test your checkout and not a job's work."
            return Finding(subject, "problem", detail, _OWN_INSTALL)
        with repository.locked():
            at = repository.fresh_base(handler.base)
        with project.on_trial(repository, at) as worktree:
            if check:
                return _try_check(project, worktree, subject)
    except (NotReady, GitError, OSError) as error:
        return Finding(subject, "problem", f"In {repo}, {error}.", "Until then its jobs wait.")
    return Finding(subject, "ok", f"A worktree of {at.base} gets ready.")


def _try_check(project: Project, worktree: Worktree, subject: str) -> Finding:
    if not (ran := project.check(worktree)).has_passed:
        detail = f"On the untouched {worktree.base}, the check {ran.failure_with_cause}"
        fix = (
            "Every job would pay for that. Mend it, or bring what it lacks with `setup` or `copy`."
        )
        return Finding(subject, "problem", detail, fix)
    if (spoilt := _spoil_code(worktree)) and project.check(worktree).has_passed:
        detail = (
            f"Its check passes even with a syntax error in {first_few(spoilt, 3)}, so it does not "
            "test the worktree's code. It may test your checkout's."
        )
        return Finding(subject, "problem", detail, _OWN_INSTALL)
    return Finding(
        subject, "ok", f"A worktree of {worktree.base} gets ready, and passes the check."
    )


def _spoil_code(worktree: Worktree) -> list[str]:
    spoilt = []
    for name in worktree.repository.git.names("ls-tree", "-rz", "--name-only", worktree.start):
        path = Path(worktree.path, name)
        is_own = path.is_file() and os.path.realpath(path) == str(path)
        if is_own and _CODE.search(name) and not _OF_THE_CHECK.search(name):
            path.unlink()  # `setup` may have linked it to another file.
            path.write_text("this is no code (\n")
            spoilt.append(name)
    return spoilt
