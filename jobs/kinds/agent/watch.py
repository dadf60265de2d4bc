"""What is done about an agent while it runs: holding its account, and stopping it early."""

import time
from collections.abc import Callable, Mapping

from lowtide.jobs.kinds.agent.agent import Agent
from lowtide.jobs.kinds.agent.windows import holds_for
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.policy.handlers import AgentHandler
from lowtide.jobs.process.supervision import Ending
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.sessions import SessionKeeper

_KEEPS_TRYING = "the provider turned the agent away, and it kept trying"


class Watch:
    def __init__(
        self,
        agent: Agent,
        job: RunningJob,
        environment: Mapping[str, str],
        handler: AgentHandler,
        keeper: SessionKeeper,
        on_work: Callable[[], None],
    ) -> None:
        self._agent, self._job, self._keeper = agent, job, keeper
        self._environment, self._share = environment, handler.subscription_share
        self._parks_at_hold = "hold" in handler.park
        self._on_work: Callable[[], None] | None = on_work
        self._steps = 0
        self._held: set[str] = set()  # the reasons that were given
        self._stopped_for: Hold | None = None

    def look(self, stop: Callable[[], None]) -> None:
        agent = self._agent
        agent.look(self._environment, is_last=False)
        self._keep_share()
        if self._on_work and agent.reports.spent:
            self._on_work()
            self._on_work = None if agent.session else self._on_work
        self._park_between_steps(stop)
        # The meter places its own holds, and makes the agent's next try wait for them.
        if not (hold := agent.waits_out) or self._job.is_metered or self._stopped_for:
            return
        agent.waits_out = None
        if agent.reports.spent and not self._parks_at_hold:  # Its retries may save that work.
            self._hold(hold, _KEEPS_TRYING)
        else:
            self._stopped_for = hold
            stop()

    def look_last(self) -> None:
        self._agent.look(self._environment, is_last=True)
        self._keep_share()

    def explain(self, ending: Ending) -> Ending:
        """If we stopped the agent ourselves, its run counts as having exited, not as canceled."""
        agent = self._agent
        if ending.cause != "canceled":
            return ending
        if self._job.is_past_cap:
            # Where its last step was the one past the cap, the work is whole and paid for.
            return Ending("exited") if agent.completed else ending
        if self._job.cancellation.requested:
            return ending
        if self._stopped_for:
            agent.error, agent.reports.hold = _KEEPS_TRYING, self._stopped_for
        elif agent.stopped_for and not agent.completed:
            agent.error = agent.stopped_for
        elif agent.stopped_for:  # It was quicker, and its verdict stands.
            agent.stopped_for = ""
        else:
            return ending
        return Ending("exited")

    def _park_between_steps(self, stop: Callable[[], None]) -> None:
        """Just after a tool has ended, no command is cut off and the next call has hardly begun."""
        agent = self._agent
        has_stepped, self._steps = agent.steps > self._steps, agent.steps
        is_between = has_stepped and not (agent.is_in_tool or agent.stopped_for or agent.completed)
        if is_between and (reason := self._keeper.why_park):
            agent.stopped_for = reason
            stop()

    def _keep_share(self) -> None:
        if self._share is not None:
            for reason, hold in holds_for(self._agent.windows, self._share, time.time()).items():
                if reason not in self._held:
                    self._held.add(reason)
                    self._hold(hold, reason)

    def _hold(self, hold: Hold, reason: str) -> None:
        if meter := self._job.meter:
            meter.place_hold(hold, reason)
