"""Does the fleet do what its operator believes?"""

from collections.abc import Iterator
from typing import cast

from lowtide.admission.reasons import POLICY_PROBLEMS
from lowtide.admission.scope import Scope, is_pausable
from lowtide.base.errors import did_you_mean
from lowtide.doctor.finding import Finding, Level
from lowtide.host.settings import Settings
from lowtide.jobs.policy.applied import Applied
from lowtide.jobs.policy.fleet import FleetPolicy, apply
from lowtide.jobs.query.records import Lane
from lowtide.jobs.query.status import Status, read_status
from lowtide.jobs.query.workers import explain_no_worker
from lowtide.store import Store, keys

_LIKE_A_PAUSE = "[Ll][Oo][Ww][Tt][Ii][Dd][Ee]?[Pp][Aa][Uu]*"
_MOST_SHOWN = 3


def check_fleet(store: Store, settings: Settings, applied: Applied) -> Iterator[Finding]:
    status = read_status(store)
    yield _policy(store, settings, applied, status)
    with store.errors():
        yield from list(_pause_keys(store, applied.policy or settings.policy)) or [
            Finding("pause keys", "ok", "None is misspelt.")
        ]
        yield from list(_unserved(status)) or [
            Finding("workers", "ok", f"{len(status.workers)} alive, and no provider lacks one.")
        ]
        yield from list(_stock_workers(store, status)) or [
            Finding("stock workers", "ok", "None listens on a gated queue.")
        ]


def _policy(store: Store, settings: Settings, applied: Applied, status: Status) -> Finding:
    if status.policy_problem or not applied.policy:
        problem = POLICY_PROBLEMS[status.policy_problem or applied.problem or "unreadable"]
        return Finding(
            "policy", "problem", f"Nothing may start: {problem}.", "Run `lowtide apply`."
        )
    if not settings.path:
        return Finding("policy", "ok", "It is applied. There is no file here to compare it with.")
    # A file that names no zone means that of the host that applied it.
    zone = settings.policy.timezone or applied.policy.timezone
    changes = apply(store, settings.policy.model_copy(update={"timezone": zone}), dry_run=True)
    if not changes:
        return Finding("policy", "ok", f"It is that of {settings.path}.")
    shown = "; ".join(changes[:_MOST_SHOWN]) + ("; ..." if changes[_MOST_SHOWN:] else "")
    fix = "Compare them with `lowtide apply --dry-run`, then run `lowtide apply`."
    return Finding("policy", "warning", f"{settings.path} is not what is applied: {shown}", fix)


def _pause_keys(store: Store, policy: FleetPolicy) -> Iterator[Finding]:
    found = {key.decode(errors="replace") for key in store.redis.scan_iter(_LIKE_A_PAUSE, 1000)}
    names = cast(list[bytes], store.redis.zrange(keys.LANES, 0, -1))
    lanes = [Lane.parse(name.decode()) for name in names]
    accounts = {(lane.provider, lane.account) for lane in lanes}
    accounts |= {(name, a) for name, p in policy.providers.items() for a in p.accounts}
    accounts |= {(h.provider, h.account) for h in policy.handlers.values() if h.account}
    known = {f"{keys.PAUSE}:provider:{name}" for name in policy.provider_names}
    known |= {
        f"{keys.PAUSE}:account:{provider}:{name}" for provider, name in accounts if name != "*"
    }
    tenants = {*policy.tenants, *(lane.tenant for lane in lanes)} - {"*"}
    known |= {f"{keys.PAUSE}:tenant:{name}" for name in tenants} | {keys.PAUSE}

    for key in sorted(found - known - {keys.PAUSES}):
        scope = Scope.parse(key.removeprefix(f"{keys.PAUSE}:"))
        # An account or a tenant needs no listing, so its first job may be yet to come.
        may_come = (
            is_pausable(scope)
            and scope.kind in ("account", "tenant")
            and scope.provider in (None, *policy.provider_names)
        )
        same_name = [k for k in known if k.rpartition(":")[2] == key.rpartition(":")[2]]
        yield Finding(
            "pause keys",
            "warning" if may_come else "problem",
            f"The key {key!r:.120} pauses {'no known job' if may_come else 'nothing'}.",
            f"{did_you_mean(key, same_name or known)} Set the right key, then DEL this one.",
        )


def _unserved(status: Status) -> Iterator[Finding]:
    if not status.workers and not status.jobs["waiting"]:
        yield Finding("workers", "warning", "None is alive.", "Run `lowtide worker`.")
        return
    for provider in status.providers:
        reason = explain_no_worker(status.workers, provider.name)
        if reason and (provider.waiting or provider.is_listed):
            level: Level = "problem" if provider.waiting else "warning"
            detail = f"{provider.waiting:,} waiting, and {reason.detail}."
            fix = f"Run `{reason.fix}` on a host that can." if reason.fix else "Mend that host."
            yield Finding("workers", level, detail, fix)


def _stock_workers(store: Store, status: Status) -> Iterator[Finding]:
    import rq  # slow to import

    found = rq.Worker.all(connection=store.redis)
    ours = {name.decode() for name in cast(list[bytes], store.redis.hkeys(keys.WORKERS))}
    providers = {provider.name for provider in status.providers}
    for worker in sorted(found, key=lambda worker: worker.name):
        gated = [name for name in worker.queue_names() if Lane.parse(name).provider in providers]
        if gated and worker.name not in ours and not worker.death_date:
            yield Finding(
                "stock workers",
                "problem",
                f"RQ worker {worker.name} on {worker.hostname} takes jobs from "
                f"{', '.join(gated)}, past every pause and limit.",
                "Restart it with `rq worker --worker-class lowtide.Worker`.",
            )
