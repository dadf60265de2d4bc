"""What the module of each kind of handler has, and how its `run` is called."""

import logging
import traceback
from typing import Any, Protocol

from lowtide.jobs.kinds.host import Host
from lowtide.jobs.model.outcome import Happened
from lowtide.jobs.policy.handlers import BaseHandler
from lowtide.jobs.process.result_file import is_too_large, move_to_file
from lowtide.jobs.process.supervision import NotStarted
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.steps import Steps

logger = logging.getLogger(__name__)


class Kind(Protocol):
    """Each `handler` is of the kind's own class of settings."""

    def lacks(self, handler: Any, host: Host, is_metered: bool) -> str | None:
        """Why this host cannot run the handler's jobs at present."""

    def run(self, handler: Any, host: Host, job: RunningJob) -> Happened | Steps[Happened]:
        """Blocks until all the job's processes have ended, or else gives steps that wait for it.

        It raises NotStarted only if no code of the job has run. After it has returned "tracking",
        it is called again for each poll, and `job.claim.is_poll` says so.
        """


def attempt(kind: Kind, handler: BaseHandler, host: Host, job: RunningJob) -> Steps[Happened]:
    """Never raises."""
    try:
        begun = kind.run(handler, host, job)
        happened = begun if isinstance(begun, Happened) else (yield from begun)
        if is_too_large(happened.result_json):
            move_to_file(happened, host.workspaces.result_path(job))
        return happened
    except NotStarted as error:
        return host.could_not_start(error)
    except Exception as error:
        return lost_track(job, error)


def lost_track(job: RunningJob, error: Exception) -> Happened:
    """To be called while `error` is being handled."""
    logger.exception("Lost track of job %s", job.id)
    problem = f"lowtide lost track of the job: {type(error).__name__}: {error}"
    return Happened("unknown", error=problem, traceback=traceback.format_exc())
