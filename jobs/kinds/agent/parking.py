"""Which of an agent's endings are only a wait in the middle of its work."""

from collections.abc import Collection
from dataclasses import replace

from lowtide.base.text import one_line
from lowtide.jobs.kinds.agent.agent import Agent
from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.process.launch import Launch

GO_ON = (
    b"You were interrupted by a limit that had nothing to do with your work, and may now go on. "
    b"Continue the task where you stopped, and do not repeat what is done."
)


def park(outcome: Outcome, agent: Agent, launch: Launch, causes: Collection[str]) -> Outcome:
    """For an agent that has a session. One with no work in it yet is simply put back."""
    bill = launch.execution.bill
    if outcome.state not in ("failed", "put_back") or (bill and bill.is_over_max_cost):
        return outcome
    refusal, needs = bill and bill.refusal, None
    if agent.stopped_for:
        reason = agent.stopped_for
    elif refusal and refusal.reason.code in causes and refusal.is_for_a_while:
        reason, needs = str(refusal), refusal.blocker.get("needed")
    elif outcome.hold and "hold" in causes:
        reason = outcome.hold.kind.replace("_", " ") + (f": {agent.error}" if agent.error else "")
        if refusal and refusal.hold:
            # The agent only retells the meter's refusal, and Codex calls any of them a spent quota.
            reason = str(refusal)
    else:
        return outcome
    return replace(
        outcome,
        state="put_back",
        error=one_line(launch.secrets.mask(reason), 400),
        needs=needs,
        needs_person=False,
        is_parked=bool(agent.resumes or agent.reports.spent),
    )


def wait_for_children(outcome: Outcome) -> Outcome:
    """Ignore the agent's verdict, and resume it once its children have ended, in whatever state."""
    if outcome.state not in ("succeeded", "failed") or outcome.is_at_cap:
        return outcome
    step = payload.encode(payload.HANDLER, [], {}).decode()
    return replace(
        outcome, state="succeeded", error="", needs_person=False, next_step=step, run_anyway=True
    )
