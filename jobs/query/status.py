"""The fleet at a glance, read in one round trip and without a write."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import accumulate
from typing import Any

from lowtide.admission.pause import Pause
from lowtide.admission.reasons import CODES, RUNNABLE, WEIGHTS, Reason, by_weight, explain
from lowtide.admission.scope import Scope
from lowtide.admission.spending import Used, cost_by_tier
from lowtide.base.units import from_micros, from_ms
from lowtide.jobs.query.records import ENDED, money
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.query.workers import (
    WorkerInfo,
    are_slots_taken,
    explain_no_worker,
    explain_unserved_handlers,
)
from lowtide.store import Script, Store

_STATUS = Script("jobs/status")
_PACING = ("rate", "tokens")

Reply = Mapping[str, Any]


@dataclass(frozen=True)
class Spending:
    scope: Scope
    period: str  # "daily" or "monthly"
    spent: Decimal
    reserved: Decimal
    limit: Decimal | None

    @property
    def room(self) -> Decimal:
        """What is left of its limit, if it has one."""
        return (self.limit or 0) - self.spent - self.reserved


@dataclass(frozen=True)
class Histogram:
    buckets: list[tuple[str, int]]  # cumulative, by upper bound in seconds, ending with "+Inf"
    sum_s: float

    @property
    def count(self) -> int:
        return self.buckets[-1][1]


@dataclass(frozen=True)
class ProviderStatus:
    name: str
    is_listed: bool  # False for the implied `default`, and for one that the policy lacks
    reasons: list[Reason]  # what holds the provider or some of its jobs, most telling first
    backlog: dict[str, int]  # each waiting job once, under its most telling reason
    runnable_since: datetime | None  # since when the oldest job that could run has waited
    running: int
    tracking: int
    workers: int
    slots: int  # of those workers, which may serve other providers with them too
    idle_slots: int
    qps: float | None
    concurrency: int | None
    in_peak: bool | None  # None without a peak table
    peak_changes_at: datetime | None
    breaker: str | None  # "closed", "open" or "half_open"; None without one
    spending: list[Spending]
    launched: int
    ended: dict[str, int]
    wait_time: Histogram
    run_time: Histogram
    used: Used  # ever; a correction adds to it, and takes nothing away
    refunded: Used  # what corrections have taken back of that
    tiers: dict[str, Decimal]  # the cost of `used`, by tier

    @property
    def waiting(self) -> int:
        return sum(self.backlog.values())

    @property
    def due(self) -> int:
        """The waiting jobs, without those whose time has not come."""
        return self.waiting - self.backlog.get("delayed", 0)

    @property
    def is_in_use(self) -> bool:
        return bool(self.is_listed or self.waiting or self.launched)

    @property
    def reasons_to_show(self) -> list[Reason]:
        """A reason such as the rate is worth telling only while jobs wait for it."""
        return [r for r in self.reasons if r.code not in RUNNABLE or r.code in self.backlog]


@dataclass(frozen=True)
class Running:
    id: str
    title: str
    started_at: datetime | None
    heard_at: datetime | None
    cost: Decimal | None


@dataclass(frozen=True)
class Status:
    """Of pauses, holds and tenants under a default budget, about 100 each are listed."""

    now: datetime
    policy_problem: str | None  # a key of reasons.POLICY_PROBLEMS
    providers: list[ProviderStatus]
    pauses: list[Pause]
    holds: list[Reason]
    holds_for_person: list[Reason]  # those of them that only a person can mend
    refused_keys: list[Reason]  # those of them that are for bad credentials
    outages: list[Reason]  # those of them that are for a provider that is down
    workers: list[WorkerInfo]
    tenant_spending: list[Spending]
    jobs: dict[str, int]  # by state; of the ended ones, those that are still kept
    needs_person: int
    at_risk: int  # jobs that have not ended, although their `by` is near or has passed
    has_more_tenants: bool  # than `tenant_spending` lists
    running: Sequence[Running] = ()  # see `read_running`

    def provider(self, name: str) -> ProviderStatus | None:
        return next((provider for provider in self.providers if provider.name == name), None)


def read_status(store: Store) -> Status:
    reply = store.run(_STATUS)
    now_ms = reply["now_ms"]
    workers = sorted(map(WorkerInfo.from_reply, reply["workers"]), key=lambda w: w.name)
    found = sorted(reply["providers"], key=lambda provider: provider["name"])
    providers = [_provider(provider, workers, reply) for provider in found]
    lost = Counter(state for _, state in reply["lost"])
    damage = [
        blocker["cause"]
        for provider in found
        for blocker in provider["blockers"]
        if blocker["code"] == "no_policy" and blocker["cause"] != "unknown_provider"
    ]
    return Status(
        now=from_ms(now_ms),
        policy_problem=reply.get("problem") or next(iter(damage), None),
        providers=providers,
        pauses=sorted(
            (Pause.from_reply(p, now_ms) for p in reply["pauses"]), key=lambda p: p.scope
        ),
        holds=[explain(hold, now_ms) for hold in reply["holds"]],
        holds_for_person=[explain(h, now_ms) for h in reply["holds"] if h.get("is_for_person")],
        refused_keys=[
            explain(h, now_ms) for h in reply["holds"] if h["cause"] == "bad_credentials"
        ],
        outages=[explain(hold, now_ms) for hold in reply["holds"] if hold["cause"] == "outage"],
        workers=workers,
        tenant_spending=sorted(map(_spending, reply["tenant_spending"]), key=lambda s: s.scope),
        jobs={
            "waiting": sum(provider.waiting for provider in providers),
            "running": sum(provider.running for provider in providers),
            "tracking": sum(provider.tracking for provider in providers),
            **{state: reply["jobs"][state] + lost[state] for state in ENDED},
        },
        needs_person=reply["needs_person"] + lost["unknown"],
        at_risk=reply["at_risk"],
        has_more_tenants=reply["has_more_tenants"],
    )


def read_running(store: Store) -> list[Running]:
    """Of the hundred jobs that started last, the ten that have been silent for longest."""
    jobs = list_jobs(store, "running", 100)
    jobs.sort(key=lambda job: (not job.heard_at, job.heard_at or job.created_at))
    return [Running(j.id, j.title, j.started_at, j.heard_at, j.cost) for j in jobs[:10]]


def _provider(found: Reply, workers: Sequence[WorkerInfo], reply: Reply) -> ProviderStatus:
    name, now_ms, stats = found["name"], reply["now_ms"], found["stats"] or {}
    shared = [explain(blocker, now_ms) for blocker in found["blockers"]]
    if no_worker := explain_no_worker(workers, name):
        shared.append(no_worker)
    reasons = list(shared)
    if "peak_blocker" in found:
        reasons.append(explain(found["peak_blocker"], now_ms))

    turn = [explain(blocker, now_ms) for blocker in found["turn_blockers"]]
    unserved = explain_unserved_handlers(workers, name)
    is_full = are_slots_taken(workers, name)
    ready = sum(account["jobs"].get("ready", 0) for account in found["accounts"])
    # A bucket is empty just after a launch and holds a token just before the next. So whether the
    # rate is what jobs wait for shows in the slots, and not in the bucket.
    if found.get("qps") and ready > found["burst"] and not is_full:
        pace = explain({"code": "rate", "scope": f"provider:{name}", "limit": found["qps"]}, now_ms)
        turn += [] if any(reason.code == "rate" for reason in shared) else [pace]
    reasons += turn

    backlog, since_ms = Counter[str](), []
    for account in found["accounts"]:
        own = [explain(blocker, now_ms) for blocker in account["blockers"]]
        codes = [r.code for r in shared + own + turn if not (is_full and r.code in _PACING)]
        for place, count in account["jobs"].items():
            # Jobs that one worker has left are only behind, if another can run them.
            is_left = place == "no_worker" and not unserved
            own_code = "behind" if place == "ready" or is_left else place
            code = place if place == "delayed" else min([*codes, own_code], key=WEIGHTS.__getitem__)
            backlog[code] += count
            if place == "ready" and count and code in RUNNABLE and "since_ms" in account:
                since_ms.append(account["since_ms"])
        if any(account["jobs"].values()):
            reasons += own
    if backlog["no_worker"]:
        reasons += unserved

    lost = [state for provider, state in reply["lost"] if provider == name]
    backlog["no_worker"] += lost.count("waiting")
    serving = [worker for worker in workers if worker.serves(name)]
    peak = found.get("peak") or {}
    return ProviderStatus(
        name=name,
        is_listed=found.get("is_listed", False),
        reasons=sorted(dict.fromkeys(reasons), key=by_weight),
        backlog={code: backlog[code] for code in CODES if backlog[code]},
        runnable_since=from_ms(min(since_ms)) if since_ms else None,
        running=found["active"] - found["tracking"] - len(lost),
        tracking=found["tracking"],
        workers=len(serving),
        slots=sum(worker.slots for worker in serving),
        idle_slots=sum(max(0, worker.slots - worker.busy) for worker in serving),
        qps=found.get("qps"),
        concurrency=found.get("concurrency"),
        in_peak=peak.get("is_now"),
        peak_changes_at=from_ms(peak["change_ms"]) if "change_ms" in peak else None,
        breaker=found.get("breaker"),
        spending=[_spending(period) for period in found["spending"]],
        launched=stats.get("launched", 0),
        ended={state: stats.get(f"ended:{state}", 0) for state in ENDED},
        wait_time=_histogram(stats, "wait", reply["bounds_s"]),
        run_time=_histogram(stats, "run", reply["bounds_s"]),
        used=Used.from_counts(stats, "used:"),
        refunded=Used.from_counts(stats, "refunded:"),
        tiers=cost_by_tier(from_micros(stats.get("used:cost", 0)), stats),
    )


def _spending(found: Reply) -> Spending:
    return Spending(
        scope=Scope.parse(found["scope"]),
        period=found["period"],
        spent=from_micros(found["spent"]),
        reserved=from_micros(found["reserved"]),
        limit=money(found, "limit"),
    )


def _histogram(stats: Reply, name: str, bounds_s: Sequence[float]) -> Histogram:
    bounds = [f"{bound:g}" for bound in bounds_s] + ["+Inf"]
    counts = accumulate(stats.get(f"{name}:{bound}", 0) for bound in bounds)
    return Histogram(list(zip(bounds, counts, strict=True)), stats.get(f"{name}:sum_ms", 0) / 1000)
