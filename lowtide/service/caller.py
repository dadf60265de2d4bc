"""Who is asking, and what they may ask for and see. An operator may do everything."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lowtide.admission.reasons import CODES, Reason
from lowtide.base.errors import LowtideError, did_you_mean
from lowtide.base.names import current_user
from lowtide.jobs.model.request import OPTIONS, JobRequest
from lowtide.jobs.policy.pools import with_members
from lowtide.jobs.query.records import JobRecord, NoSuchJob

if TYPE_CHECKING:
    from lowtide.jobs.policy.handlers import Handler


class Forbidden(LowtideError):
    """The caller's role does not allow this."""


@dataclass(frozen=True)
class Caller:
    name: str | None = None  # of its token; None for this host's user
    tenant: str | None = None  # None for an operator
    handlers: tuple[str, ...] = ()  # those that a tenant may submit
    providers: tuple[str, ...] = ()  # those that it may call through the meter
    allow_peak: bool = False  # for those calls
    door: str = "web"  # through which it came, if it has a name

    @property
    def is_operator(self) -> bool:
        return self.tenant is None

    @property
    def signature(self) -> str:
        """For the audit log."""
        return f"{self.name} ({self.door})" if self.name else current_user()

    def must_be_operator(self) -> None:
        if not self.is_operator:
            raise Forbidden("This needs an operator's token; yours is a tenant's.")

    def sign(self, request: JobRequest) -> None:
        """Make a tenant's request its own, or refuse it."""
        if self.is_operator:
            return
        if request.options.pop("tenant", self.tenant) != self.tenant:
            raise Forbidden(f"This token submits only as tenant {self.tenant}.")
        if refused := sorted(name for name in request.options if not OPTIONS[name].for_tenants):
            raise Forbidden(f"Only an operator may set {', '.join(refused)}. Leave that out.")
        if request.argv is not None or request.target not in self.handlers:
            hint = did_you_mean(str(request.target), self.handlers)
            raise Forbidden(f"This token may not submit {request.target!r}. {hint}")
        request.options["tenant"] = self.tenant

    def check_reply(self, job: JobRecord, handlers: Mapping[str, "Handler"]) -> None:
        """A reply is one more job for the handler, which may have got this one from a pool."""
        if job.handler not in with_members(self.handlers, handlers):
            self.sign(JobRequest(target=job.handler))

    def may_see(self, job: JobRecord) -> bool:
        return self.tenant in (None, job.tenant)

    def view(self, job: JobRecord) -> JobRecord:
        """The job without what this caller may not see. Another tenant's raises NoSuchJob."""
        if not self.may_see(job):
            raise NoSuchJob(job.id)
        if self.is_operator:
            return job
        receipt = job.receipt and replace(job.receipt, details={}, resolved_by=None)
        hidden: dict[str, Any] = dict.fromkeys(["workspace", "worker", "by", "note"])
        history = tuple(replace(entry, **hidden) for entry in job.history)
        return replace(
            job,
            worker=None,
            remote=None,
            workspace=None,
            branch=None,
            receipt=receipt,
            history=history,
        )

    def view_reasons(self, reasons: list[Reason]) -> list[Reason]:
        if self.is_operator:
            return reasons
        return list({Reason(r.code, CODES[r.code].for_tenants, r.until): 0 for r in reasons})
