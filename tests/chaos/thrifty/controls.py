"""Builds with mistakes in provider batches, in journals and in fallbacks."""

from collections.abc import Callable

from tests.chaos.processes import Stuck
from tests.chaos.run import Run
from tests.chaos.thrifty.trial import Trial, run_thrifty
from tests.chaos.trial import Findings

_MILD_FAULTS = ["drop connections", "freeze dispatcher", "freeze child", "pause first"]
# A row would fail for ever over an answer that it cannot get rid of.
_KEEPS_A_COPY = """if call("HGET", "rq:job:" .. id, "lt_handler"):find("talk") then
      call("HSET", key .. ":copy", name, text)
    end
    if call("HSETNX\""""
_MOST_ROUNDS = 20
_SEVERAL = 3


def slipshod(run: Run) -> Findings:
    """A control: a build with mistakes in sending, finding and collecting provider batches."""
    batching = "jobs/meter/batching"
    run.tamper(f"{batching}/sending.py", "errand.protocol.search(intent, known)", "None, False")
    run.tamper(f"{batching}/results.py", "reader.name_tier(BATCH)", "pass")
    run.tamper(f"{batching}/following.py", "replies[call_id]", "next(iter(replies.values()))")
    run.tamper("jobs/lua/for_provider_batch.lua", "if pause.find(scope) then", "if false then")

    def has_had_its_chance(trial: Trial) -> bool:
        created = [batch for vendor in trial.vendors for batch in list(vendor.created)]
        in_pauses = sum(
            closure.began + 0.2 < batch.created_at < closure.ended
            for batch in list(trial.vendors[0].created)
            for closure in trial.history.closures
        )
        return in_pauses >= 2 and sum(batch.fate.create == "lost" for batch in created) >= 2

    return _run(run, has_had_its_chance)


def forgetful(run: Run) -> Findings:
    """A control: a build whose journals lose some answers, and keep those that they should not."""
    journal, read = "jobs/meter/journal.py", "self._store.redis.hget(self._key, name)"
    run.tamper(journal, "packed and Kept", 'entry.name < "d" and packed and Kept')
    run.tamper(journal, read, f"""{read} or {read.replace("_key", '_key + ":copy"')}""")
    run.tamper("jobs/lua/lib/records/journal.lua", 'if call("HSETNX"', _KEEPS_A_COPY)

    def has_had_its_chance(trial: Trial) -> bool:
        fresh_halfway = sum(
            sum(purchase.sent_at < act.asked_at for purchase in story.purchases) > 1
            for story in trial.stories()
            for act in story.acts
            if act.kind == "fresh" and not story.is_row
        )
        return fresh_halfway >= _SEVERAL

    return _run(run, has_had_its_chance)


def restless(run: Run) -> Findings:
    """A control: a build whose jobs leave a member that works, and stay at one that may not."""
    pools = "jobs/lua/lib/waiting/pools.lua"
    run.tamper(pools, "or has_met_outage(job, name)", 'or job.id < "4" and name:find("first")')
    run.tamper("admission/lua/lib/pause.lua", "= pause.find(scope) or nil", "= nil")
    run.tamper("admission/lua/lib/caps.lua", "cap.limit - cap.spent - cap.reserved", "1e9")

    def has_had_its_chance(trial: Trial) -> bool:
        is_passed = any(budget.booked > budget.amount for budget in trial.customer.budgets)
        return trial.rounds >= 2 * _SEVERAL and is_passed

    return _run(run, has_had_its_chance)


def _run(run: Run, has_had_its_chance: Callable[[Trial], bool]) -> Findings:
    def is_over(trial: Trial) -> bool:
        if trial.rounds > _MOST_ROUNDS:
            raise Stuck(f"the planted mistakes had no chance in {_MOST_ROUNDS} rounds")
        return has_had_its_chance(trial)

    return run_thrifty(run, _MILD_FAULTS, until=is_over, is_hasty=True)


MUST_CATCH: dict[Callable[[Run], Findings], set[str]] = {
    slipshod: {
        "paid twice",
        "not its own answer",
        "sent while paused",
        "left at the provider",
        "books against the bill",
        "charged against the bill",
    },
    forgetful: {
        "paid twice",
        "replayed after retry --fresh",
        "replayed the answer that failed it",
    },
    restless: {"moved without a cause", "started while closed", "over the budget"},
}
