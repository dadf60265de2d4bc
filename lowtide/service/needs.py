"""What needs a person, and is about no single job."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from lowtide.admission.pause import Pause
from lowtide.admission.reasons import APPLY, POLICY_PROBLEMS, Reason
from lowtide.admission.scope import Scope, is_pausable
from lowtide.admission.tenants import set_at_run_time
from lowtide.base.errors import did_you_mean
from lowtide.base.text import count_of
from lowtide.base.units import format_duration
from lowtide.dispatcher.health import DispatcherHealth
from lowtide.jobs.query.status import Status
from lowtide.service import Service
from lowtide.service.full_budgets import full_budgets
from lowtide.store import keys

_SLOWEST_POLL = timedelta(minutes=10)
_STEPS = {"no_worker": "lowtide worker", "host": "lowtide doctor"}  # for reasons without a `fix`


@dataclass(frozen=True)
class Need:
    what: str  # holds no words of a job or of a person, so it may be shown to anyone
    detail: str
    next: str  # the command to run
    job_id: str | None = None
    then: tuple[str, ...] = ()  # further commands, of which a person chooses one
    is_review: bool = False  # and nothing more, so its line among the `branches` says it all


def of_fleet(service: Service, status: Status) -> Iterator[Need]:
    """What holds work until someone steps in."""
    if problem := status.policy_problem:
        yield Need("nothing may start", POLICY_PROBLEMS[problem], APPLY)
    for pause in status.pauses:
        if stray := stray_pause(pause, status):
            yield stray
        elif not pause.until:
            detail = ": ".join(filter(None, [f"by {pause.by}", pause.reason]))
            yield Need(f"{pause.scope.label} is paused", detail, pause.scope.resume_command)
    for hold in status.holds_for_person:
        detail = f"{how_to_mend(service, status, hold)}, then resume."
        yield Need("a hold needs mending", detail, str(hold.fix))
    yield from _of_budgets(service, status)
    for provider in status.providers:
        for reason in provider.reasons if provider.waiting and not problem else ():
            step = _STEPS.get(reason.code, reason.fix)
            # A pause or a hold that does not end by itself is named above.
            if step and reason.code not in ("paused", "hold"):
                waiting = (
                    f"provider {provider.name} has {count_of(provider.waiting, 'job')} waiting"
                )
                yield Need(f"{waiting} ({reason.code})", reason.detail, step)


def of_batches(service: Service) -> Iterator[Need]:
    for batch, reason in service.batches.out_of_budget():
        waiting = count_of(batch.states["waiting"], "job")
        yield Need(
            f"batch {batch.name} has {waiting} waiting (budget)", reason.detail, str(reason.fix)
        )


def of_dispatcher(health: DispatcherHealth, now: datetime) -> Iterator[Need]:
    for source in health.sources:
        step = f"lowtide sources show {source.name}"
        if now - source.last_poll > source.interval + _SLOWEST_POLL:
            ago = format_duration(now - source.last_poll)
            yield Need(f"{source.name} was last polled {ago} ago", "", "lowtide dispatch")
        elif source.error:
            yield Need(f"the last poll of {source.name} failed", source.error, step)
        if held := source.counts.get("held"):
            yield Need(f"{source.name} holds {count_of(held, 'task')}", "", step)
    for destination in health.channels:
        if destination.error:
            what = (
                f"{count_of(destination.undelivered, 'receipt')} did not reach {destination.name}"
            )
            yield Need(what, destination.error, "lowtide receipts")
    for waiting in health.messages:
        if waiting.count and not waiting.is_routine:
            what = f"{waiting.channel} has {count_of(waiting.count, 'message')} waiting"
            yield Need(what, waiting.reason, f"lowtide triage list --channel {waiting.channel}")


def stray_pause(pause: Pause, status: Status) -> Need | None:
    """Set if the pause's key, which a person may have typed, stops no job."""
    scope, names = pause.scope, [provider.name for provider in status.providers]
    if is_pausable(scope) and scope.provider in (None, *names):
        return None
    if is_pausable(scope):
        hint = f"There is no provider {scope.provider!r}. {did_you_mean(scope.provider, names)}"
    else:
        hint = did_you_mean(
            f"{keys.PAUSE}:provider:{str(scope).rpartition(':')[2]}",
            [f"{keys.PAUSE}:provider:{name}" for name in names],
        )
    detail = f"the key is {keys.PAUSE}:{scope}. {hint} Set the right key, then DEL this one."
    return Need("a pause key pauses nothing", detail, "lowtide doctor")


def how_to_mend(service: Service, status: Status, hold: Reason) -> str:
    """A hold for a person in words, with what has to come before its resume."""
    if hold not in status.refused_keys:
        return f"{hold.detail}. Mend that"
    provider, policy = Scope.parse(hold.scope or "").name.partition(":")[0], service.fleet.policy()
    variables: list[str] = []
    if policy and (api := policy.provider(provider).api) and api.key_env:
        variables = [api.key_env]
    elif policy:
        handlers = [it for it in policy.handlers.values() if it.provider == provider]
        variables = sorted({name for handler in handlers for name in handler.variables})
    place = " or ".join(variables) or "its variable"
    return f"{hold.detail}. Put a valid key in {place} and restart the workers"


def _of_budgets(service: Service, status: Status) -> Iterator[Need]:
    held = (provider.name for provider in status.providers if "budget" in provider.backlog)
    found = {it.scope: it for name in held for it in full_budgets(service, status, name)}
    for name, reason in found.items():
        scope = Scope.parse(name or "")
        # A batch's budget is told with the batch, and reserved money comes back by itself.
        if scope.kind not in ("provider", "tenant") or not (reason.until or reason.fix):
            continue
        detail, step = reason.detail, APPLY
        how = f"raise `budget` under [{scope.kind}s.{scope.name}]"
        if scope.kind == "tenant" and set_at_run_time(service.store, [scope.name]):
            how, step = "raise it", f"lowtide tenant set {scope.name} --daily|--monthly AMOUNT"
        if reason.until:
            detail += f". It renews in {format_duration(reason.until - status.now)}"
            detail += f"; to go on sooner, {how}"
        yield Need(f"a {scope.kind}'s budget holds jobs", detail, step)
