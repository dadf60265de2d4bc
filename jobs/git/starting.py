"""What a job finds in its worktree: the base, the work that it builds on, and its own so far."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from lowtide.base.errors import UsageError
from lowtide.base.text import first_few
from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.merging import combine
from lowtide.jobs.git.repository import HEADS, Repository, Start
from lowtide.jobs.git.worktree import JOB_TRAILER, LOOSE_WORK, Worktree
from lowtide.jobs.policy.handlers import LocalHandler
from lowtide.jobs.query.records import JobRecord, fetch_many
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.submit.repo import choose_repo


class Starting:
    """lowtide does every merge. Where one conflicts, the job finds the markers in its files."""

    def __init__(self, handler: LocalHandler, job: RunningJob, path: str) -> None:
        self._handler, self._job, self._path = handler, job, path
        self.conflicts: list[str] = []  # also those that can have no marker, such as a picture's
        self.has_caught_up = False

    def open(self) -> Worktree:
        found = Worktree.find(self._path)
        if not (found and found.exists and not found.is_outdated):
            if not (
                repo := found.repo if found else choose_repo(self._handler, self._job.own_repo)
            ):
                raise UsageError("its worktree is gone, and its handler has no `repo` any more.")
            return self._afresh(Repository.open(repo), found, is_usable=False)
        if found.is_preparing:
            found = found.after_preparing()
        if found.commit(LOOSE_WORK):  # A merge or `setup` would undo what no commit can hold.
            return found.noting(is_ready=True)
        if self._job.session or self._job.claim.job.stage or found.has_own_work:
            return self._go_on(found)
        return self._afresh(found.repository, found, is_usable=True)

    def _afresh(
        self, repository: Repository, found: Worktree | None, *, is_usable: bool
    ) -> Worktree:
        earlier, kept = self._earlier(repository)
        base = next((worktree.base for worktree in (found, *earlier) if worktree), None)
        at = self._fresh_base(repository, base)
        worktree = found if found and is_usable else Worktree.create(self._path, repository, at)
        rests_on = {name: held for other in earlier for name, held in other.rests_on.items()}
        rests_on |= {other.branch: other.tip() for other in earlier}
        rests_on.pop(worktree.branch, None)
        if worktree.has_own_work:  # Its branch has outlived its folder.
            known: dict[str, Any] = {"rests_on": rests_on}
            if found:
                known = {name: getattr(found, name) for name in ("rests_on", "took_in", "marked")}
            return self._go_on(worktree.noting(**known))
        names = first_few([other.branch for other in earlier])
        commits = [at.commit, *(rests_on[other.branch] for other in earlier), *kept]
        began, self.conflicts = combine(repository, commits, f"Merge {names or at.base}\n")
        if self.conflicts and not self._handler.is_agent:
            raise UsageError(
                f"the work that it builds on ({names or at.base}) conflicts in "
                f"{first_few(self.conflicts)}. Settle that there, or drop a branch, and retry."
            )
        if names:
            self._job.log.note(f"starting from {names}")
        marked = began if self.conflicts else ""
        return worktree.moved_to(
            began, base=at.base, start=at.commit, began=began, rests_on=rests_on, marked=marked
        )

    def _earlier(self, repository: Repository) -> tuple[list[Worktree], list[str]]:
        """The worktrees of the jobs that it builds on, and the commits of those that were kept.

        A job that has left no branch here stands for those that it built on in turn.
        """
        worktrees: dict[str, Worktree] = {}
        kept: list[str] = []
        ids, seen = [self._job.id], {self._job.id}
        while jobs := fetch_many(self._job.shared.store, ids):
            ids = []
            for job in jobs:
                details = job.receipt.details if job.receipt else {}
                is_here = details.get("repo") == repository.path and job.workspace != self._path
                if job.id != self._job.id and (worktree := self._worktree_of(job, repository)):
                    worktrees[worktree.branch] = worktree
                elif is_here and job.review == "open":
                    raise UsageError(f"it builds on {job.branch}, which is on another host.")
                elif is_here and job.review == "kept":
                    kept += _last_commit(repository, job.id, details["base"])
                else:
                    ids += [job_id for job_id in job.builds_on if job_id not in seen]
                    seen.update(job.builds_on)
        return list(worktrees.values()), kept

    def _worktree_of(self, job: JobRecord, repository: Repository) -> Worktree | None:
        found = Worktree.find(job.workspace) if job.branch and job.workspace else None
        return (
            found if found and found.repo == repository.path and found.path != self._path else None
        )

    def _go_on(self, worktree: Worktree) -> Worktree:
        job, repository = self._job, worktree.repository
        if job.claim.job.stage:
            if not self._handler.is_agent:
                return worktree
            worktree = self._take_in_children(worktree)
        # An agent that was only interrupted should find the files as it remembers them.
        is_midway = job.claim.job.stage or (job.session and job.session.stopped_in == job.id)
        for commit, is_wanted in self._tips_of_base(worktree):
            if (is_wanted and not is_midway) or repository.conflicts(commit, worktree.tip()):
                start = commit if repository.contains(commit, worktree.start) else worktree.start
                worktree = self._merge(worktree, [commit], worktree.base, start=start)
        return worktree

    def _tips_of_base(self, worktree: Worktree) -> Iterator[tuple[str, bool]]:
        """The remote's, and the one that `keep` merges into; and whether to take each in anyway."""
        fetched = None
        with suppress(GitError):  # It can go on without, as it has a base already.
            if (self._handler.base or "").endswith(f"/{worktree.base}"):
                fetched = self._fresh_base(worktree.repository, None).commit
        if fetched:
            yield fetched, True
        if local := worktree.repository.find(HEADS + worktree.base):
            # The user may not have meant their own commits to be pushed yet.
            yield local, not (fetched and self._handler.publish)

    def _take_in_children(self, worktree: Worktree) -> Worktree:
        done = [
            job for _, job, _ in self._job.requests.children() if job and job.state == "succeeded"
        ]
        children = [*filter(None, (self._worktree_of(job, worktree.repository) for job in done))]
        if not children:
            return worktree
        tips = {child.branch: child.tip() for child in children}
        took_in = {
            name: held for each in (worktree, *children) for name, held in each.took_in.items()
        }
        return self._merge(worktree, [*tips.values()], first_few([*tips]), took_in=took_in | tips)

    def _merge(
        self, worktree: Worktree, commits: Sequence[str], names: str, **changes: Any
    ) -> Worktree:
        tip, message = worktree.tip(), f"Merge {names} into {worktree.branch}\n"
        merged, conflicts = combine(worktree.repository, [tip, *commits], message)
        if merged != tip:
            self._job.log.note(f"merging {names} into its branch")
            self.has_caught_up = True
        self.conflicts += conflicts
        # Its children's work counts as its own, and the base's does not.
        began = merged if tip == worktree.first and "start" in changes else worktree.first
        marked = merged if conflicts else worktree.marked
        return worktree.moved_to(merged, began=began, marked=marked, **changes)

    def _fresh_base(self, repository: Repository, otherwise: str | None) -> Start:
        with repository.locked():
            return repository.fresh_base(self._handler.base or otherwise)


def _last_commit(repository: Repository, job_id: str, base: str) -> list[str]:
    """A job that was kept is in the local branch, but a base like `origin/main` may lack it."""
    wanted = ("--max-count=1", "--fixed-strings", f"--grep={JOB_TRAILER}{job_id}")
    return repository.git("rev-list", "--ignore-missing", *wanted, HEADS + base, "--").split()
