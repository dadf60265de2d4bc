"""Which jobs this host would only burn, so that its worker leaves them to others."""

import time
from collections.abc import Iterable

from lowtide.jobs.kinds import table
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.meter.meter import lacks
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.handlers import FunctionHandler, Handler
from lowtide.jobs.query.workers import handler_key
from lowtide.jobs.running.job import RunningJob

_RECHECK_S = 2.0
_ANY_JOB = FunctionHandler(function="os.getpid")  # It needs only what every job needs.


class Fitness:
    def __init__(self, host: Host) -> None:
        self._host = host
        # Pairs of provider and handler that jobs have shown to go together, beside the policy's.
        self._seen: set[tuple[str, str]] = set()
        self._unable: dict[str, str] = {}
        self._checked: tuple[FleetPolicy, float] | None = None

    def unable(self, policy: FleetPolicy) -> dict[str, str]:
        """Those providers and handlers, and why."""
        checked = self._checked
        if not checked or checked[0] is not policy or time.monotonic() > checked[1]:
            self._checked = (policy, time.monotonic() + _RECHECK_S)
            self._unable = dict(self._find_lacks(policy))
        return self._unable

    def is_unfit_for(self, handler: Handler, job: RunningJob) -> bool:
        """Asked of a job that failed for nothing. If so, the worker claims no more like it."""
        name, provider = job.claim.job.handler, job.claim.job.lane.provider
        if not table.lacks(handler if name else _ANY_JOB, self._host, job.is_metered):
            return False
        if name:
            self._seen = self._seen | {(provider, name)}
        self._checked = None
        return True

    def _find_lacks(self, policy: FleetPolicy) -> Iterable[tuple[str, str]]:
        if lack := table.lacks(_ANY_JOB, self._host):
            return [(provider, lack) for provider in policy.provider_names]
        pairs = self._seen | {(handler.provider, name) for name, handler in policy.handlers.items()}
        found = {name: lacks(limits) for name, limits in policy.providers.items()}
        for provider, name in sorted(pairs):
            handler, is_metered = policy.handlers.get(name), bool(policy.provider(provider).api)
            if not handler:
                continue
            lack = next(filter(None, map(found.get, handler.also_calls)), None)
            if lack := lack or table.lacks(handler, self._host, is_metered):
                found[handler_key(provider, name)] = f"handler {name} cannot run: {lack}"
        return [(provider, lack) for provider, lack in found.items() if lack]
