"""Trials of something that is known to be wrong, and what the judge must find in each."""

import time
from collections.abc import Callable
from functools import partial

from tests.chaos import chances
from tests.chaos.deleted import run_deleted
from tests.chaos.faults import UNFIT
from tests.chaos.history import History
from tests.chaos.migrated import run_migrated
from tests.chaos.processes import wait_for
from tests.chaos.rewound import run_rewound
from tests.chaos.run import Run
from tests.chaos.servers import WithoutWaiting
from tests.chaos.squeezed import run_squeezed
from tests.chaos.stock import run_stock_rq
from tests.chaos.storm import Storm
from tests.chaos.thrifty import controls as thrifty
from tests.chaos.trial import Findings, run_trial
from tests.chaos.workload import billed_job, long_idempotent_job, slow_job, tangled_job, varied_job

_KEEPS_ITS_POLICY = "self.policy, self._revision = self.policy if self._revision else policy,"
_FORGETS_IN_A_REPLY = 'if self.id in (session := self.claim.job.session or "")'
_DROPS_A_PAGE = """if title.endswith(".4"): return asked
        parent = {"""
_TAKES_RUNNING_FOR_DONE = """
    if state == "running" or state == "waiting" and id < "4" then state = "succeeded" end
    if state == "canceled" then"""
_FORGETS_THE_SPENDING = """for _, key in ipairs(redis.call("KEYS", KEY.SPENT .. "*")) do
    redis.call("HDEL", key, job.lane.tenant_scope) end"""


def muddled(run: Run) -> Findings:
    """A control: a build with mistakes in following the policy, in families and in schedules."""
    run.tamper("jobs/worker/claims.py", "self.policy, self._revision = policy,", _KEEPS_ITS_POLICY)
    run.tamper("jobs/model/outcome.py", 'Happened("put_back", error', 'Happened("failed", error')
    run.tamper("admission/lua/lib/concurrency.lua", "scope) >= limit", "scope) >= limit * 3")
    requests, dependencies = "jobs/running/requests.py", "jobs/lua/lib/relatives/dependencies.lua"
    run.tamper(requests, "(job.id, job.stage,", "(job.id, job.attempt,")
    run.tamper(requests, "for stored in page]", "for stored in reversed(page)]")
    run.tamper(requests, "parent = {", _DROPS_A_PAGE)
    perform = "yield from table.run(handler, host, job)"
    twice = f"(claim.job.stage and ({perform}), ({perform}))[1]"
    run.tamper("jobs/worker/perform.py", perform, twice)
    run.tamper(dependencies, 'if state == "canceled" then', _TAKES_RUNNING_FOR_DONE)
    scheduler, enqueue = "dispatcher/schedules/scheduler.py", "self._enqueuer.enqueue([request])"
    run.tamper(scheduler, 'key=f"occurrence:{state.job}",', "")
    run.tamper(scheduler, enqueue, f"for request.id in [None] * (state.done_ms % 3): {enqueue}")

    def rounds(storm: Storm, history: History) -> None:
        for _ in range(2):
            storm.mixed([*UNFIT])
        move = partial(storm.mixed, ["move handler", "pause east"])
        for _ in range(2):
            move()
        chances.repeat(move, until=lambda: chances.every_family_ran(storm.fleet))

    return run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=12, make_job=tangled_job)


def careless(run: Run) -> Findings:
    """A control: a build with mistakes in batches, indexes, sessions, branches and tasks."""
    batches = "jobs/lua/lib/relatives/batches.lua"
    run.tamper(batches, "indexes.OPEN) > 0 or", "indexes.OPEN) > 1 or")
    run.tamper(batches, "{ spent = used.cost,", "{ spent = 1,")
    run.tamper("jobs/lua/lib/records/indexes.lua", '"tenant " .. lane.tenant', '"tenant acme"')
    run.tamper("jobs/running/job.py", "if session := self.claim.job.session", _FORGETS_IN_A_REPLY)
    run.tamper("jobs/git/staging.py", "wanted = changed + ", "wanted = changed + 0 * ")
    run.tamper(
        "jobs/threads/event_loop.py", "if left.cancel()", "if left is task and left.cancel()"
    )

    def rounds(storm: Storm, history: History) -> None:
        wait_for(lambda: chances.every_kind_ran(storm.fleet, history), "every kind of job to run")

    return run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=12, make_job=varied_job)


def miscounted(run: Run) -> Findings:
    """A control: a build with four mistakes in its books."""
    run.tamper("jobs/lua/lib/money/calls.lua", "cost = paid.guess,", "cost = 0,")
    run.tamper("jobs/lua/lib/money/calls.lua", "caps.hold(who, -bound)", "")
    run.tamper("admission/lua/lib/caps.lua", "cap.limit - cap.spent - cap.reserved", "1e9")
    run.tamper("jobs/lua/lib/money/charges.lua", "charge(row, cost or 0,", "charge(row, 1,")

    def rounds(storm: Storm, history: History) -> None:
        def kill() -> None:
            storm.alone("kill worker")
            time.sleep(2)

        chances.repeat(kill, until=lambda: chances.calls_were_lost(storm.fleet))
        wait_for(lambda: chances.a_budget_ran_out(storm.fleet), "a budget to run out")

    return run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=10, make_job=billed_job)


def unfenced(run: Run) -> Findings:
    """A control: a build in which any execution's outcome counts."""
    run.tamper(
        "jobs/lua/lib/running/settling.lua", "reservation.fence == outcome.execution", "true"
    )

    def rounds(storm: Storm, history: History) -> None:
        freeze = partial(storm.alone, "freeze worker long")
        chances.repeat(freeze, until=lambda: chances.jobs_ran_again(storm.fleet))

    return run_trial(
        run.network, run.folder, run.seed, rounds, jobs_per_s=5, make_job=long_idempotent_job
    )


def unreplicated(run: Run) -> Findings:
    """A control: a split brain under a backlog, without wait_for_replicas or any witness."""
    run.tamper("jobs/lua/lib/running/setback.lua", "if is_behind then", "if false then")

    def rounds(storm: Storm, history: History) -> None:
        wait_for(lambda: chances.jobs_wait(storm.fleet), "a backlog")
        storm.alone("split brain")

    return run_trial(
        run.network,
        run.folder,
        run.seed,
        rounds,
        redis=WithoutWaiting,
        jobs_per_s=50,
        make_job=slow_job,
    )


def wasteful(run: Run) -> Findings:
    """A control: a build that drops rows and unknown jobs, and does not weigh results."""
    records = "jobs/lua/lib/records"
    run.tamper(f"{records}/sizes.lua", '#(outcome.return_value or "")', "0")
    run.tamper(f"{records}/keeping.lua", "or batches.keep(job)", "")
    ending = "jobs/lua/lib/running/ending.lua"
    run.tamper(
        ending, 'if state ~= "unknown" then keeping.note_end', "if true then keeping.note_end"
    )
    run.tamper(f"{records}/dropping.lua", '{ "succeeded",', '{ "unknown", "succeeded",')
    run.tamper(f"{records}/keeping.lua", "return keeping.is_for_person(job)", "return false")
    return run_squeezed(run, 150)


def indiscreet(run: Run) -> Findings:
    """A control: a build whose deletions miss the events' bytes and the files, and take money."""
    run.tamper("jobs/control/erasing.py", '_step_through(store, "rewrite_events")', "")
    run.tamper("jobs/worker/eraser.py", "if job_id in deleted]\n\n", "if not job_id]\n\n")
    drop = "dropping.drop(job, true)"
    run.tamper("jobs/lua/delete.lua", drop, f"{drop} {_FORGETS_THE_SPENDING}")
    return run_deleted(run, 0)


def oblivious(run: Run) -> Findings:
    """A control: a build that after a loss doubts no job, books no lost run and pauses nothing."""
    setback = "jobs/lua/lib/running/setback.lua"
    run.tamper(setback, 'job.state ~= "waiting" or may_run_again(job)', "true")
    run.tamper(setback, 'call("SET", KEY.PAUSE, cause', 'call("PSETEX", KEY.PAUSE, 300, cause')
    run.tamper(setback, "if not outcome.payer or", "if true or")
    return run_rewound(run, 0)


def garbled(run: Run) -> Findings:
    """A control: a migration that loses rows of spending, and takes running jobs for harmless."""
    run.tamper(
        "migrate/money.py", "in rows.items() if amount)", 'in rows.items() if "bulk" in row)'
    )
    run.tamper("migrate/money.py", '"held": held,', '"held": held, "idempotent": True,')
    return run_migrated(run, 1, stride=1000)


def stock(run: Run) -> Findings:
    """A control: stock RQ."""
    return run_stock_rq(run.network, run.folder, run.seed, most_kills=300)


MUST_CATCH: dict[Callable[[Run], Findings], set[str]] = {
    muddled: {
        "called another provider",
        "failed against the ledger",
        "started while closed",
        "over the concurrency",
        "lost",
        "child doubled",
        "released twice",
        "released too early",
        "wrong inputs",
        "job without an occurrence of its own",
        "occurrence missed",
    },
    careless: {
        "selector against the jobs",
        "step paid twice",
        "tally of a batch",
        "task outlived its job",
        "totals of a batch",
        "work cannot be kept",
    },
    miscounted: {
        "charged against the bill",
        "doctor finds a fault",
        "money still held",
        "over the budget",
        "usage does not add up",
    },
    unfenced: {"succeeded against the ledger"},
    unreplicated: {"started twice"},
    wasteful: {"over the byte cap", "row lost", "dropped while needed"},
    indiscreet: {"text left in Redis", "text left on a host", "spending deleted"},
    oblivious: {"started twice", "started before the resume", "spending not booked"},
    garbled: {"started twice", "books against the bill", "usage does not add up"},
    stock: {"lost"},
    **thrifty.MUST_CATCH,
}
