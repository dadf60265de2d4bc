"""The fleet as Prometheus metrics.

Every value is read from Redis at the scrape. Nothing is counted in this process, so a restart
loses nothing and every exporter of a fleet gives the same numbers.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from operator import attrgetter
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from lowtide.admission.reasons import CODES
from lowtide.admission.scope import Scope, is_pausable
from lowtide.admission.usage import BATCH, FLEX
from lowtide.base.errors import LowtideError
from lowtide.dispatcher.health import DispatcherHealth, read_health
from lowtide.dispatcher.router.inbox import VERDICTS, read_funnel
from lowtide.jobs.query.status import ProviderStatus, Spending, Status, read_status
from lowtide.store import Store

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_SCOPES = 100  # accounts and tenants in one metric

_VERDICTS = [verdict for verdict in VERDICTS if verdict not in ("new", "scoring")]
logger = logging.getLogger(__name__)

Value = float | Decimal | datetime | None  # None: no series
LabelledValue = tuple[Any, ...]  # the labels, then the value


class Exporter(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._is_up = True

    def scrape(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        try:
            status, health = read_status(self._store), read_health(self._store)
            funnel = read_funnel(self._store)
        except LowtideError as error:
            if self._is_up:
                logger.warning("%s", error)
            self._is_up = False
            # An empty backlog would look like good news, so nothing else is reported.
            yield _redis_up(False)
            return
        self._is_up = True
        yield _redis_up(True)
        for describe in (_jobs, _providers, _pauses, _money, _used, _workers):
            yield from describe(status)
        yield from _dispatcher(health)
        yield from _triage(funnel)


def _redis_up(is_up: bool) -> Metric:
    return _metric("redis_up", "1 if the fleet could be read from Redis.", [], [(is_up,)])


def _jobs(status: Status) -> Iterator[Metric]:
    yield _metric(
        "backlog_jobs",
        "Waiting jobs, each under the most telling reason that it waits for.",
        ["provider", "reason"],
        [(p.name, code, p.backlog.get(code, 0)) for p in status.providers for code in CODES],
    )
    yield _by_provider(
        status,
        "runnable_age_seconds",
        "For how long the oldest job that could run has been free to; 0 if there is none.",
        lambda p: _age_s(p.runnable_since or status.now, status.now),
    )
    yield _by_provider(status, "running_jobs", "Jobs in a worker's slot.", lambda p: p.running)
    yield _by_provider(
        status, "tracking_jobs", "Jobs being polled at a remote provider.", lambda p: p.tracking
    )
    yield _metric(
        "unknown_jobs", "Jobs that may or may not have run.", [], [(status.jobs["unknown"],)]
    )
    yield _metric(
        "needs_person_jobs",
        "Jobs that wait for a person's decision, the unknown ones included.",
        [],
        [(status.needs_person,)],
    )
    yield _metric(
        "at_risk_jobs",
        "Jobs that have not ended, although their `by` is near or has passed.",
        [],
        [(status.at_risk,)],
    )
    yield _metric(
        "launches_total",
        "Executions that were admitted.",
        ["provider"],
        [(p.name, p.launched) for p in status.providers],
    )
    yield _metric(
        "outcomes_total",
        "Jobs that ended.",
        ["provider", "outcome"],
        [(p.name, state, count) for p in status.providers for state, count in p.ended.items()],
    )
    waits = HistogramMetricFamily(
        "lowtide_wait_duration_seconds", "How long jobs waited to launch.", labels=["provider"]
    )
    runs = HistogramMetricFamily(
        "lowtide_run_duration_seconds", "How long executions took.", labels=["provider"]
    )
    for provider in status.providers:
        for family, times in ((waits, provider.wait_time), (runs, provider.run_time)):
            family.add_metric([provider.name], times.buckets, times.sum_s)
    yield from (waits, runs)


def _providers(status: Status) -> Iterator[Metric]:
    yield _metric(
        "policy_ok",
        "0 if the policy is missing or damaged, so that workers fail closed.",
        [],
        [(status.policy_problem is None,)],
    )
    yield _by_provider(status, "peak", "1 in a provider's peak hours.", lambda p: p.in_peak)
    yield _by_provider(
        status,
        "peak_change_timestamp_seconds",
        "When the peak next begins or ends.",
        lambda p: p.peak_changes_at,
    )
    yield _by_provider(
        status,
        "breaker_open",
        "1 while a provider's breaker is open or probing.",
        lambda p: p.breaker != "closed" if p.breaker else None,
    )
    for name, holds, text in [
        ("held", status.holds, "while a provider, account or worker is left alone after a refusal"),
        (
            "hold_needs_person",
            status.holds_for_person,
            "while a hold is for bad credentials, no credit, or an error that jobs repeat",
        ),
        ("outage", status.outages, "while a provider is held because it is down"),
    ]:
        held: dict[Scope, Value] = {Scope.parse(hold.scope): True for hold in holds if hold.scope}
        yield _by_scope(
            name, f"1 {text}.", {**dict.fromkeys(_provider_scopes(status), False), **held}
        )


def _pauses(status: Status) -> Iterator[Metric]:
    pauses = {pause.scope: pause for pause in status.pauses if is_pausable(pause.scope)}
    yield _by_scope(
        "paused",
        "1 while a scope is paused. Accounts and tenants are listed only then.",
        {scope: scope in pauses for scope in [Scope("global"), *_provider_scopes(status), *pauses]},
    )
    yield _by_scope(
        "pause_age_seconds",
        "For how long a scope has been paused.",
        {scope: pause.since and _age_s(pause.since, status.now) for scope, pause in pauses.items()},
    )
    yield _by_scope(
        "pause_end_timestamp_seconds",
        "When a timed pause ends.",
        {scope: pause.until for scope, pause in pauses.items()},
    )


def _share_left(row: Spending) -> Decimal:
    """The alert goes by the share. A small budget has little room even while it is untouched."""
    return row.room / row.limit if row.limit else Decimal(0)


def _money(status: Status) -> Iterator[Metric]:
    rows = [row for provider in status.providers for row in provider.spending]
    # Should there be too many tenants to list, those nearest to their budgets matter most.
    rows += sorted(status.tenant_spending, key=_share_left)[:MOST_SCOPES]
    for name, attribute, text in [
        ("spent", "spent", "Money spent in this period, in the policy's currency."),
        ("reserved", "reserved", "Money set aside for jobs that are under way."),
        ("budget", "limit", "The most that may be spent in this period."),
    ]:
        amounts = [(s.scope.kind, s.scope.name, s.period, getattr(s, attribute)) for s in rows]
        yield _metric(name, text, ["scope", "name", "period"], amounts)


def _used(status: Status) -> Iterator[Metric]:
    for name, amount, text in [
        ("cost_total", "used.cost", "Money charged, in the policy's currency."),
        ("estimated_cost_total", "used.estimated", "The part of the cost that nothing measured."),
        ("refunded_total", "refunded.cost", "Money that corrections have taken back."),
        ("estimated_refunded_total", "refunded.estimated", "Estimates that were taken back."),
        ("saved_total", "used.saved", "Money saved by the cheap hours and the cheaper tiers."),
        ("tokens_total", "used.tokens", "Tokens that were metered or reported."),
        ("calls_total", "used.calls", "Calls that passed the meter or had a permit."),
    ]:
        yield _by_provider(status, name, text, attrgetter(amount))
    # Zeros too: `rate` would miss the first charge of a series that begins with it.
    usual = dict.fromkeys([FLEX, BATCH], Decimal(0))
    yield _metric(
        "tier_cost_total",
        "Money charged, by the tier that it was bought at.",
        ["provider", "tier"],
        [
            (p.name, tier, cost)
            for p in status.providers
            for tier, cost in (usual | p.tiers).items()
        ],
    )


def _workers(status: Status) -> Iterator[Metric]:
    slots, busy = sum(w.slots for w in status.workers), sum(w.busy for w in status.workers)
    yield _metric("workers", "Workers that are alive.", [], [(len(status.workers),)])
    yield _metric(
        "slots", "The workers' slots.", ["state"], [("busy", busy), ("idle", slots - busy)]
    )
    yield _by_provider(
        status, "provider_workers", "Workers that can serve a provider.", lambda p: p.workers
    )
    yield _metric(
        "provider_slots",
        "The slots of the workers that can serve a provider. Providers may share them.",
        ["provider", "state"],
        [
            (p.name, state, count)
            for p in status.providers
            for state, count in (("busy", p.slots - p.idle_slots), ("idle", p.idle_slots))
        ],
    )


def _dispatcher(health: DispatcherHealth) -> Iterator[Metric]:
    yield _metric(
        "source_last_success_timestamp_seconds",
        "When a source was last read; 0 if it never was.",
        ["source"],
        [(source.name, source.last_success or 0) for source in health.sources],
    )
    yield _metric(
        "source_interval_seconds",
        "How often a source should be read.",
        ["source"],
        [(source.name, source.interval.total_seconds()) for source in health.sources],
    )
    yield _metric(
        "undelivered_receipts",
        "Notifications and write-backs that wait to be delivered.",
        ["channel"],
        [(channel.name, channel.undelivered) for channel in health.channels],
    )
    yield _metric(
        "undelivered_age_seconds",
        "The age of the oldest undelivered receipt; 0 if there is none.",
        ["channel"],
        [(c.name, c.oldest_age.total_seconds() if c.oldest_age else 0) for c in health.channels],
    )
    yield _metric(
        "triage_waiting_messages",
        "Messages that wait for their verdict or their job.",
        ["channel"],
        [(waiting.channel, waiting.count) for waiting in health.messages],
    )


def _triage(funnel: dict[str, dict[str, int]]) -> Iterator[Metric]:
    yield _metric(
        "triage_received_total",
        "Messages that the router has stored.",
        ["channel"],
        [(channel, counts.get("received", 0)) for channel, counts in funnel.items()],
    )
    # Zeros too: `rate` would miss the first message of a series that begins with it.
    yield _metric(
        "triage_verdicts_total",
        "Messages by the verdict that they got.",
        ["channel", "verdict"],
        [(channel, v, counts.get(v, 0)) for channel, counts in funnel.items() for v in _VERDICTS],
    )


def _age_s(since: datetime, now: datetime) -> float:
    return max(0.0, (now - since).total_seconds())


def _provider_scopes(status: Status) -> list[Scope]:
    return [Scope("provider", provider.name) for provider in status.providers]


def _by_provider(
    status: Status, name: str, text: str, read: Callable[[ProviderStatus], Value]
) -> Metric:
    return _metric(name, text, ["provider"], [(p.name, read(p)) for p in status.providers])


def _by_scope(name: str, text: str, values: dict[Scope, Value]) -> Metric:
    wide = [scope for scope in sorted(values) if scope.kind in ("global", "provider")]
    narrow = sorted(values.keys() - wide)[:MOST_SCOPES]
    return _metric(
        name, text, ["scope", "name"], [(s.kind, s.name, values[s]) for s in wide + narrow]
    )


def _metric(name: str, text: str, labels: Sequence[str], rows: Iterable[LabelledValue]) -> Metric:
    """As in Prometheus, the name of a counter ends in `_total`. Any other is that of a gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"lowtide_{name}", text, labels=labels)
    for *values, value in rows:
        if value is not None:
            number = value.timestamp() if isinstance(value, datetime) else float(value)
            family.add_metric(values, number)
    return family
