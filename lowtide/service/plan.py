"""The coming peaks and schedules, and what the peaks mean for each provider's backlog."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta

from lowtide.admission import peaks
from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.units import to_ms
from lowtide.dispatcher.schedules.state import Schedule, State
from lowtide.host.settings import Settings
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import JobRecord
from lowtide.jobs.query.status import Status
from lowtide.service import Service
from lowtide.service.forecast import Forecast, forecast

_SAMPLED_JOBS = 500


@dataclass(frozen=True)
class Peak:
    start: datetime
    end: datetime


@dataclass(frozen=True)
class Plan:
    provider: str
    earliest_start: datetime | None
    peaks: list[Peak]
    estimate: Forecast | None
    warnings: list[str]


@dataclass(frozen=True)
class Planner:
    """Given only the settings, it plans without Redis, and so makes no estimates."""

    settings: Settings
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    applied: FleetPolicy | None = None
    _status: Status | None = None
    _waiting: Sequence[JobRecord] = ()  # a sample
    _served: Sequence[Schedule] = ()

    @classmethod
    def of_fleet(cls, settings: Settings, service: Service) -> "Planner":
        waiting = service.jobs.page({"state": "waiting"}, _SAMPLED_JOBS).jobs
        status, health = service.fleet.status()
        return cls(settings, status.now, service.fleet.policy(), status, waiting, health.schedules)

    def policies(self, provider: str | None) -> dict[str, FleetPolicy]:
        """That provider, or else all, each with the policy that defines it."""
        # As in `add`, the applied policy comes first, and the local file fills in.
        known = {n: p for p in (self.settings.policy, self.applied) if p for n in p.provider_names}
        if not provider:
            return {name: p for name, p in known.items() if name in p.providers} or known
        if provider not in known:
            raise UsageError(f"There is no provider {provider!r}. {did_you_mean(provider, known)}")
        return {provider: known[provider]}

    def plan(self, policy: FleetPolicy, name: str, start: datetime, days: int) -> Plan:
        status = self._status
        estimate = forecast(policy, status, name, self._waiting, start) if status else None
        if not (rules := policy.provider(name).peak):
            return Plan(name, start, [], estimate, [])
        zone, end = policy.zone.key, midnight_of(start) + timedelta(days=days)
        coming = [Peak(*span) for span in peaks.peaks_between(rules, zone, start, end)]
        earliest = peaks.earliest_start(rules, zone, start)
        return Plan(name, earliest, coming, estimate, peaks.warnings(rules, start))

    def schedules(self) -> list[Schedule]:
        """Those that dispatchers serve, and those of the settings that none has taken up yet."""
        found = {schedule.name: schedule for schedule in self._served}
        for name, local in self.settings.dispatcher.schedules.items():
            zone = local.timezone or self.settings.policy.zone.key
            state = State(local.cron, zone, local.handler, to_ms(self.now), seen_ms=0)
            found.setdefault(name, state.describe(name, self.now))
        return list(found.values())


def midnight_of(moment: datetime) -> datetime:
    return datetime.combine(moment.date(), time.min, moment.tzinfo)
