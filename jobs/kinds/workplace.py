"""Where a job's process works, and with which variables: in a folder, or on a branch."""

import errno
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from lowtide.admission.usage import NOTHING_USED
from lowtide.base.errors import UsageError
from lowtide.jobs.git.on_branch import OnBranch
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.kinds.project import Project
from lowtide.jobs.meter import real_keys
from lowtide.jobs.model.outcome import Happened, not_started
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.policy.handlers import LocalHandler
from lowtide.jobs.process.environment import read_variables, through_meter
from lowtide.jobs.process.launch import Launch
from lowtide.jobs.process.lifeline import Lifeline
from lowtide.jobs.process.patterns import is_pattern, matched_variables
from lowtide.jobs.process.supervision import SHORTAGES, HostFault, NotStarted, describe_shortage
from lowtide.jobs.process.workspace import Checkout
from lowtide.jobs.running.job import RunningJob

Work = Callable[[Launch], Happened]


def lacks_variables(names: Sequence[str]) -> str | None:
    found = read_variables(names)
    missing = [name for name in names if name not in found and not is_pattern(name)]
    return f"the worker's environment lacks {', '.join(missing)}" if missing else None


def needed_variables(names: Sequence[str]) -> dict[str, str]:
    """Raises NotStarted if the worker lacks one."""
    if not names:
        return {}
    if lack := lacks_variables(names):
        raise NotStarted(lack)
    return read_variables(names)


def with_matches(variables: Mapping[str, str], host: Host, job: RunningJob) -> Mapping[str, str]:
    """And those that the patterns in its handler's `env` give."""
    if not (listed := job.handler.variables):
        return variables
    policy = job.claim.policy
    own = {*host.own_variables, *policy.withheld}
    return {**matched_variables(listed, own, policy.handlers), **variables}


def secrets_among(variables: Mapping[str, str], job: RunningJob) -> Secrets:
    keys = real_keys.of(job.claim.policy).values()
    return Secrets(variables, keys) if variables else _only_keys(*keys)


@lru_cache(maxsize=1)
def _only_keys(*keys: str) -> Secrets:
    return Secrets({}, keys)


def lacks_workplace(handler: LocalHandler, host: Host) -> str | None:
    lack = _lacks_for_branch(handler, host) if handler.uses_git else None
    return lack or host.workspaces.lacks(handler)


def in_workplace(
    handler: LocalHandler,
    host: Host,
    job: RunningJob,
    variables: Mapping[str, str],
    work: Work,
    lifeline: Lifeline | None = None,
) -> Happened:
    """Give `work` its environment and its workspace, and add that to what happened."""
    if not host.worktrees.is_for(handler, job):
        return _in_folder(handler, host, job, variables, work)
    if lack := _lacks_for_branch(handler, host):
        raise NotStarted(lack)
    in_checkout = partial(_in_folder, handler, host, job, variables, work)
    prepare = Project(handler, host, job, job.claim.policy, lifeline).prepare
    on_branch = OnBranch(handler, job, host.worktrees, host.supervisors, host.directory, prepare)
    return on_branch.run(in_checkout)


def _lacks_for_branch(handler: LocalHandler, host: Host) -> str | None:
    lack = host.worktrees.lacks(handler)
    return lack or (host.lacks_program(handler.publish[0]) if handler.publish else None)


def _in_folder(
    handler: LocalHandler,
    host: Host,
    job: RunningJob,
    variables: Mapping[str, str],
    work: Work,
    checkout: Checkout | None = None,
) -> Happened:
    variables = with_matches(variables, host, job)
    secrets, workspace = secrets_among(variables, job), None
    variables = real_keys.without(variables, job.claim.policy)
    if job.is_metered and job.meter:
        variables = through_meter(variables, job.meter)
    try:
        with host.workspaces.enter(handler, job, checkout) as workspace:
            if job.cancellation.requested:
                return Happened("canceled", usage=NOTHING_USED)
            job.place = job.place or {"workspace": workspace.path}
            happened = work(Launch(job, {**host.environment, **variables}, secrets, workspace))
    except NotStarted as error:
        return host.could_not_start(error)
    except (UsageError, OSError) as error:
        if workspace:  # The job may have begun.
            raise
        return _without_workspace(handler, host, error)
    if workspace.kept:
        happened.details["workspace"] = workspace.path
    elif happened.session:
        happened.session = replace(happened.session, has_files=False)
    return happened


def _without_workspace(handler: LocalHandler, host: Host, error: UsageError | OSError) -> Happened:
    if isinstance(error, UsageError):
        return not_started(str(error), needs_person=True)
    is_home_locked = error.errno == errno.EROFS and not handler.workspace
    kind = HostFault if is_home_locked or error.errno in SHORTAGES else NotStarted
    cause = describe_shortage(error.errno)
    return host.could_not_start(kind(f"cannot use the workspace {error.filename}: {cause}"))
