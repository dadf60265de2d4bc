"""Runs a handler's `publish` command, which may push a finished branch or open a pull request."""

from lowtide.base.errors import LowtideError
from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.meter import real_keys
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.policy.handlers import LocalHandler
from lowtide.jobs.process.environment import find_program, minimal_environment, read_variables
from lowtide.jobs.process.launch import cut_short
from lowtide.jobs.process.output import Stream
from lowtide.jobs.process.supervision import NotStarted, Process
from lowtide.jobs.process.supervisors import Supervisors
from lowtide.jobs.running.job import RunningJob


class NotPublished(LowtideError):
    """The message is the cause."""


def publish(
    handler: LocalHandler,
    directory: str,
    supervisors: Supervisors,
    job: RunningJob,
    worktree: Worktree,
    summary: str,
) -> str:
    """It runs in the user's repository, so the hooks and scripts that it finds are the user's.

    Returns what the receipt says of it.
    """
    own = real_keys.without(read_variables(handler.publish_env), job.claim.policy)
    program, *words = handler.publish
    argv = [find_program(program, directory) or program, *words]
    environment = {
        **minimal_environment(),
        **own,
        "LOWTIDE_JOB_ID": job.id,
        "LOWTIDE_TITLE": job.claim.job.title,
        "LOWTIDE_BRANCH": worktree.branch,
        "LOWTIDE_BASE": worktree.base,
    }
    stdout, stderr = (Stream(job.log.write, Secrets(own)) for _ in range(2))
    job.log.note("publishing the branch")
    job.ends_at = None  # The job may have used up its own time.
    stdin = summary.encode(errors="replace")
    try:
        with Process(supervisors, argv, environment, worktree.repo, stdin=stdin) as process:
            ending = process.follow(job, stdout, stderr)
    except NotStarted as error:
        raise NotPublished(str(error)) from error
    assert ending
    if stopped := cut_short(ending, job, argv[0], ""):
        raise NotPublished(stopped.error or stopped.state)
    if ending.status:
        raise NotPublished(f"{ending.describe_exit()} {stderr.last_line()}")
    return stdout.last_line() or "yes"
