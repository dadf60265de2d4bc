"""Merges a job's branch into its base, unless that would break the base."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from lowtide.base.errors import LowtideError
from lowtide.base.text import first_few, one_line
from lowtide.host.settings import load_settings
from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.on_branch import NotReady
from lowtide.jobs.git.repository import Conflict, Start
from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.handlers import AgentHandler, agents_among
from lowtide.jobs.query.records import JobRecord
from lowtide.store import Store


class NotMerged(LowtideError):
    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(cause)
        self.way_out = way_out


def merge_checked(
    store: Store, jobs: Sequence[JobRecord], worktree: Worktree, work: str
) -> tuple[str, bool]:
    """The base's new tip, and whether a check ran. The first job takes the others along."""
    job, policy = jobs[0], read_applied(store).policy_or_blank
    agents = agents_among(policy.handlers)
    names = dict.fromkeys(each.handler for each in jobs)
    checkers = [agents[name] for name in names if name in agents and agents[name].check]
    by_agent = f' Or leave that to the agent: `lowtide reply {job.id} "Settle it"`.'
    by_agent *= job.handler in agents
    checked: list[str] = []

    def vet(merged: str) -> None:
        for handler in checkers:
            if failure := _failure(handler, policy, job, worktree, merged):
                cause = f"merged with {worktree.base}, the check {failure}"
                raise NotMerged(cause, f" Mend it there, and keep again.{by_agent}")
            checked.append(merged)

    try:
        if changed := first_few(worktree.changed_submodules()):
            raise NotMerged(
                f"the submodule {changed} has changes that no branch holds. "
                "Take them over by hand, and undo them there"
            )
        if unsettled := first_few(worktree.unsettled(work)):
            cause = f"the markers of a conflict are left in {unsettled}"
            raise NotMerged(cause, f" Settle it there, and keep again.{by_agent}")
        message = f"Merge {worktree.branch}: {one_line(job.title, 100)}\n"
        return worktree.repository.merge(work, worktree.base, message, vet), bool(checked)
    except Conflict as error:
        raise NotMerged(str(error), _by_hand(worktree) + by_agent) from None
    except GitError as error:
        raise NotMerged(str(error)) from None
    except NotReady as error:
        raise NotMerged(f"it cannot be checked as merged, since {error}") from None


def _failure(
    handler: AgentHandler, policy: FleetPolicy, job: JobRecord, worktree: Worktree, merged: str
) -> str | None:
    # These load all that runs jobs, for which no other command should wait.
    from lowtide.jobs.kinds.host import Host
    from lowtide.jobs.kinds.project import Project

    home = Path(worktree.path).parents[1]  # the worker's, which this user's need not be
    with closing(Host(home=home, private_paths=load_settings().private_paths)) as host:
        project = Project.without_job(handler, host, policy, job.id)
        with project.on_trial(worktree.repository, Start(worktree.base, merged)) as trial:
            ran = project.check(trial)
    return None if ran.has_passed else ran.failure_with_cause


def _by_hand(worktree: Worktree) -> str:
    if not worktree.exists:
        return ""
    if worktree.is_merging:
        return " A merge is under way there: settle it, run `git commit -a`, and keep again."
    merge = shlex.join(["git", "merge", worktree.base])
    return f" Run `{merge}` there, settle and commit that, and keep again."
