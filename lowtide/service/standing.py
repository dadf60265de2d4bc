"""How the branches that wait for a review stand to their base, and to each other."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations

from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.repository import HEADS
from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.query.records import JobRecord


@dataclass(frozen=True)
class Standing:
    """Of what is committed. Other branches go by the ids of their jobs."""

    paths: list[str]  # that its diff changes
    rests_on: list[str]  # which `keep` takes along
    conflicts_with_base: list[str]  # the files, with those that still have markers
    conflicts_with: list[str] = field(default_factory=list)


def on_this_host(jobs: Sequence[JobRecord]) -> dict[str, Worktree]:
    """By the job's id. One that cannot be read must not hide the others."""
    worktrees = {}
    for job in jobs:
        with suppress(GitError, OSError):
            if (found := Worktree.find(job.workspace or "")) and found.repository:
                worktrees[job.id] = found
    return worktrees


def standings(jobs: Sequence[JobRecord]) -> dict[str, Standing]:
    worktrees, found = on_this_host(jobs), dict[str, Standing]()
    id_of = {worktree.branch: job_id for job_id, worktree in worktrees.items()}
    touched: dict[str, set[str]] = {}  # with what it rests on
    for job_id, worktree in worktrees.items():
        with suppress(GitError):
            repository, tip = worktree.repository, worktree.tip()
            base = repository.find(HEADS + worktree.base) or worktree.start
            touched[job_id] = {*repository.changed(worktree.start, tip)}
            names = worktree.diff(tip, "--name-only", "-z").decode(errors="replace")
            found[job_id] = Standing(
                names.split("\0")[:-1],
                [id_of[branch] for branch in worktree.others_held() if branch in id_of],
                sorted({*repository.conflicts(base, tip), *worktree.unsettled(tip)}),
            )
    for one, other in combinations(found, 2):
        ours, theirs = worktrees[one], worktrees[other]
        # A merge for every pair would take too long for a morning's report.
        if (ours.repo, ours.base) == (theirs.repo, theirs.base) and touched[one] & touched[other]:
            with suppress(GitError):
                if ours.repository.conflicts(ours.tip(), theirs.tip()):
                    found[one].conflicts_with.append(other)
                    found[other].conflicts_with.append(one)
    return found
