"""What operators can do with the fleet as a whole."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING

from lowtide.admission.audit import AuditEntry, read_audit
from lowtide.admission.pause import Pause, pause
from lowtide.admission.scope import Scope
from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.units import parse_duration
from lowtide.dispatcher.health import DispatcherHealth, read_health
from lowtide.jobs.control.resume import Resumed, resume
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.query.status import Status, read_running, read_status
from lowtide.jobs.upkeep.sweep import sweep_if_nobody_does
from lowtide.service.caller import Caller
from lowtide.service.shared import Shared
from lowtide.store import Store

if TYPE_CHECKING:
    from lowtide.jobs.policy.fleet import FleetPolicy


@dataclass(frozen=True)
class Fleet:
    _any_store: Store
    _caller: Caller
    _shared: Shared

    @property
    def _store(self) -> Store:
        """Every operation here goes through this, so none can forget to check the caller's role."""
        self._caller.must_be_operator()
        return self._any_store

    def status(self) -> tuple[Status, DispatcherHealth]:
        sweep_if_nobody_does(self._store)
        status = read_status(self._store)
        if status.jobs["running"]:
            status = replace(status, running=read_running(self._store))
        return status, read_health(self._store)

    def policy(self) -> "FleetPolicy | None":
        return read_applied(self._store).policy

    def pause(
        self,
        scope: Scope,
        reason: str,
        duration: str | float | timedelta | None,
        if_version: str | None = None,
    ) -> Pause:
        """With `if_version`, only while that is the version of the scope's pause, or "none"."""
        length = None if duration is None else parse_duration(duration)
        self.check_provider(scope)
        return pause(
            self._store,
            scope,
            reason=reason,
            duration=length,
            by=self._caller.signature,
            if_version=if_version,
        )

    def resume(self, scope: Scope, if_version: str | None = None) -> Resumed:
        resumed = resume(self._store, scope, by=self._caller.signature, if_version=if_version)
        if not resumed.lifted:  # a pause that outlived its provider can still be lifted
            self.check_provider(scope)
        return resumed

    def audit(self, limit: int) -> list[AuditEntry]:
        return read_audit(self._store, limit)

    def check_provider(self, scope: Scope) -> None:
        """A pause for a misspelt provider would stop nothing, and a worker for one would idle."""
        applied = self.policy() if scope.provider else None
        if applied and scope.provider not in applied.provider_names:
            known = {*applied.provider_names, *self._shared.local_policy.provider_names}
            if scope.provider not in known:
                hint = did_you_mean(scope.provider, known)
                raise UsageError(f"There is no provider {scope.provider!r}. {hint}")
