"""The bodies of the API. Those of the replies are derived from what the service returns."""

from dataclasses import fields, is_dataclass
from datetime import timedelta
from decimal import Decimal
from functools import reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AwareDatetime, ConfigDict, Field, create_model

from lowtide.admission import audit, pause, policy, spending
from lowtide.admission.scope import Scope
from lowtide.base.model import Model, Name
from lowtide.jobs.control import resume
from lowtide.jobs.model import enqueued
from lowtide.jobs.model.request import OPTIONS
from lowtide.jobs.query import batches
from lowtide.service import changes, deletion, review, views
from lowtide.service.selectors import SELECTORS
from lowtide.service.tenants import TenantInfo

Span = Annotated[str | float | None, Field(description='Like "90s" or "1h30m", or in seconds.')]

_TYPE_OF: dict[str, Any] = {"whole": int, "flag": bool, "text": str, "name": str, "time": str}
_TYPE_OF |= {"jobs": list[str], "object": dict[str, Any], "header": str, "path": str}
_IN_JSON = {Decimal: float, timedelta: float, Scope: str}  # as `views.plain` writes them


class _Request(Model):
    model_config = ConfigDict(strict=True, defer_build=False)


class _Input(_Request):
    handler: Name
    text: str | None = None
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None


_OPTION_FIELDS: dict[str, Any] = {
    name: (_TYPE_OF.get(option.kind, str | float) | None, Field(None, description=option.help))
    for name, option in OPTIONS.items()
}
Submission = create_model("Submission", __base__=_Input, **_OPTION_FIELDS)


class ScopeRequest(_Request):
    """With no field, the whole fleet."""

    provider: str | None = None
    account: str | None = None
    tenant: str | None = None
    if_version: str | None = Field(None, description='Of the pause that you saw, or "none".')


class PauseRequest(ScopeRequest):
    reason: str = ""
    duration: Span = None


class Decision(_Request):
    """The job as you saw it. If it has changed since, nothing is done and the answer is 409."""

    if_state: str | None = None
    if_version: str | None = None


class Retry(Decision):
    """With `fresh`, it forgets the answers that it has paid for."""

    fresh: bool = False


class Reply(_Request):
    text: str
    key: str | None = None
    if_version: str | None = Field(None, description="Of the job, as you saw it.")


class Correction(Decision):
    """What all of the job's executions really used."""

    cost: str | float | None = None
    tokens: int | None = None
    reason: str = ""


class Resolution(Decision):
    """Either how the job ended, or the provider's id under which to go on polling it."""

    state: Literal["succeeded", "failed"] | None = None
    remote_id: Any = None


class _Edits(_Request):
    priority: int | None = None
    to: str | None = Field(None, description="The handler to give it to.")
    max_cost: str | float | None = None
    allow_peak: bool | None = None


class Edit(Decision, _Edits):
    """What to change about a waiting job."""


_SELECTOR_FIELDS: dict[str, Any] = {
    name: (str | None, Field(None, description=text)) for name, text in SELECTORS.items()
}
Selectors = create_model("Selectors", __base__=_Request, **_SELECTOR_FIELDS)


class Many(_Request):
    """`where` needs at least one selector. With `dry_run`, the jobs are only counted."""

    where: Selectors
    dry_run: bool = False
    as_of: AwareDatetime | None = Field(
        None, strict=False, description="Leave out the jobs that were added, or ended, after this."
    )


class RetryMany(Many):
    fresh: bool = False
    template: str | None = Field(None, description="Makes the text of a batch's rows anew.")


class ResolveMany(Many):
    state: Literal["succeeded", "failed"]


class EditMany(Many, _Edits):
    pass


class Budget(_Request):
    budget: str | float


class Results(Model):
    columns: list[str]
    rows: list[dict[str, Any]]
    is_complete: bool


class Review(_Request):
    if_diff: str | None = Field(None, description="The SHA-256 of the diff that you saw, in hex.")


class Keep(_Request):
    ids: list[str] = Field(min_length=1, description="The jobs, in order.")


class Drop(Review):
    force: bool = Field(False, description="Even if this host does not have its worktree.")


class Limits(policy.Tenant):
    """A tenant's, as in the settings file."""

    model_config = ConfigDict(defer_build=False)


class Rights(_Request):
    """What a token may submit, and call through the meter."""

    handlers: list[str] = Field(default_factory=list)
    providers: list[str] = Field(default_factory=list)


class Error(Model):
    error: str


def _schema(kind: Any, name: str = "") -> Any:
    if kind in _IN_JSON or not (get_args(kind) or is_dataclass(kind)):
        return _IN_JSON.get(kind, kind)
    if origin := get_origin(kind):
        parts = tuple(map(_schema, get_args(kind)))
        return reduce(or_, parts) if origin is UnionType else origin[parts]
    described: dict[str, Any] = {field.name: (_schema(field.type), ...) for field in fields(kind)}
    return create_model(name or kind.__name__, __base__=Model, **described)


Submitted = create_model("Submitted", __base__=_schema(enqueued.Enqueued), batch=(str | None, None))
Paused = _schema(pause.Pause, "Paused")
Job, Why, Resumed = _schema(views.Job), _schema(views.Why), _schema(resume.Resumed)
Reviewed, Kept = _schema(review.Reviewed), _schema(review.Kept)
AuditEntry, Tenant = _schema(audit.AuditEntry), _schema(TenantInfo)
_GROUPS: dict[str, Any] = dict.fromkeys(get_args(spending.Grouping), (str | None, None))
Spent = create_model("Spent", __base__=_schema(spending.Used), **_GROUPS)
JobWithResult = create_model("JobWithResult", __base__=Job, result=(Any, ...))
Deleted = _schema(deletion.Deleted)
Changed, Batch = _schema(changes.Changed), _schema(batches.BatchStatus, "Batch")


class Jobs(Model):
    jobs: list[Job]  # type: ignore[valid-type]
    is_complete: bool
    cursor: str | None
