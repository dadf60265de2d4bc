"""lowtide for Python programs."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from lowtide.admission.scope import Scope
from lowtide.admission.spending import Grouping
from lowtide.base.errors import UsageError, as_text
from lowtide.handles import Batch, Job, Target
from lowtide.host.settings import load_settings
from lowtide.jobs.control.control import Edit
from lowtide.jobs.in_job.current import Then
from lowtide.jobs.in_job.permit import Permit
from lowtide.jobs.model.request import JobRequest, Options
from lowtide.jobs.submit.enqueue import BadRequest, NewBatch
from lowtide.service import Service
from lowtide.service.changes import Changed
from lowtide.service.deletion import Deleted
from lowtide.service.jobs import JobPage
from lowtide.service.requests import request_from_python
from lowtide.service.selectors import Selectors
from lowtide.service.spend import Day
from lowtide.service.tenants import NewToken, TenantInfo, TenantSettings, TokenInfo
from lowtide.service.views import status_view
from lowtide.store import Store

if TYPE_CHECKING:
    from lowtide.service.review import Kept

T = TypeVar("T")


class Client:
    """Submits jobs and operates the fleet. One may be shared between threads.

    Without a URL, it finds Redis by the settings of this folder and the environment.
    """

    def __init__(self, redis_url: str | None = None) -> None:
        settings = load_settings()
        self._service = Service(Store.connect(redis_url or settings.server_url()), settings.policy)
        self._jobs = self._service.jobs

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._service.store.close()

    @overload
    def submit(
        self,
        target: str | Callable[..., Then | Awaitable[Then]],
        text: str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Job[Any]: ...
    @overload
    def submit(
        self,
        target: Callable[..., Awaitable[T]],
        text: str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Job[T]: ...
    @overload
    def submit(
        self,
        target: Callable[..., T],
        text: str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Job[T]: ...
    def submit(
        self,
        target: Target,
        text: str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Job[Any]:
        """Store a job for a handler's name, a function or its dotted path."""
        request = request_from_python(
            {"target": target, "text": text, "args": args, "kwargs": kwargs, **options}
        )
        (job,) = self._jobs.submit([request])
        return Job(job.id, self._service, job.duplicate, target)

    def submit_many(
        self,
        /,
        jobs: Iterable[Mapping[str, Any]],
        *,
        budget: str | float | Decimal | None = None,
        notify_once: bool = False,
        **shared: Any,
    ) -> list[Job]:
        """Store a batch. Each job is a dict of `submit`'s arguments, laid over `shared`.

        All are checked before any is stored. A job's `row` is a dict of its own columns.
        """
        batch = NewBatch.of(budget, notify_once)
        requests: list[JobRequest] = []
        targets: list[Target | None] = []
        try:
            for job in jobs:
                if not isinstance(job, Mapping):
                    raise UsageError('write it as a dict, like {"target": "ocr", "args": [url]}.')
                requests.append(request_from_python({**shared, **job}))
                targets.append(job.get("target", shared.get("target")))
        except UsageError as error:
            raise UsageError(f"jobs[{len(requests)}]: {error}") from None
        try:
            stored = self._service.batches.add(requests, batch)
        except BadRequest as error:
            raise UsageError(f"jobs[{error.index}]: {error}") from None
        return [
            Job(job.id, self._service, job.duplicate, target)
            for job, target in zip(stored, targets, strict=True)
        ]

    @overload
    def job(self, job_id: str, *, of: None = None) -> Job[Any]: ...
    @overload
    def job(self, job_id: str, *, of: Callable[..., Awaitable[T]]) -> Job[T]: ...
    @overload
    def job(self, job_id: str, *, of: Callable[..., T]) -> Job[T]: ...
    def job(self, job_id: str, *, of: Callable[..., Any] | None = None) -> Job[Any]:
        """`of` is the job's function, if that is typed and `wait` should follow it."""
        return Job(self._jobs.read(as_text(job_id, "id")).id, self._service, _target=of)

    def as_completed(
        self, jobs: Iterable[Job[T]], timeout: float | None = None
    ) -> Iterator[Job[T]]:
        """Each job once it has ended, in whatever state. `timeout` is for all of them."""
        by_id = {job.id: job for job in jobs}
        return (by_id[job_id] for job_id in self._jobs.as_completed(list(by_id), timeout))

    def batch(self, name: str) -> Batch:
        """By its name, or by the id that is its jobs' `batch`."""
        return Batch(self._service.batches.read(name).name, self._service.batches)

    def jobs(
        self, *, limit: int | None = 50, cursor: str | None = None, **selectors: Unpack[Selectors]
    ) -> JobPage[Job]:
        """The jobs that match, the latest to change first. A limit of None gives all."""
        page = self._jobs.page(selectors, limit, cursor)
        return JobPage([Job(job.id, self._service) for job in page.jobs], page.cursor)

    def cancel(self, *, dry_run: bool = False, **selectors: Unpack[Selectors]) -> Changed:
        """Cancel the jobs that match and have not ended. A dry run only counts them."""
        return self._service.changes.cancel(selectors).make(dry_run=dry_run)

    def delete(self, *, dry_run: bool = False, **selectors: Unpack[Selectors]) -> Deleted:
        """Remove the ended jobs that match, and every copy of their text. The money stays."""
        return self._service.changes.delete(selectors).make(dry_run=dry_run)

    def retry(
        self,
        *,
        fresh: bool = False,
        template: str | None = None,
        dry_run: bool = False,
        **selectors: Unpack[Selectors],
    ) -> Changed:
        """Run the failed jobs again that match, or those of the `state` that is given.

        A `template` makes the text of each row of a `batch` anew.
        """
        change = self._service.changes.retry(selectors, fresh=fresh, template=template)
        return change.make(dry_run=dry_run)

    def resolve(
        self,
        outcome: Literal["succeeded", "failed"],
        *,
        dry_run: bool = False,
        **selectors: Unpack[Selectors],
    ) -> Changed:
        """Say how the jobs ended that match and need a person."""
        return self._service.changes.resolve(selectors, outcome).make(dry_run=dry_run)

    def edit(
        self,
        *,
        priority: int | None = None,
        to: str | None = None,
        max_cost: str | float | Decimal | None = None,
        allow_peak: bool | None = None,
        dry_run: bool = False,
        **selectors: Unpack[Selectors],
    ) -> Changed:
        """Change the waiting jobs that match. `to` is the handler to give them to."""
        changes = Edit(priority, to, max_cost, allow_peak)
        return self._service.changes.edit(selectors, changes).make(dry_run=dry_run)

    def keep(self, *job_ids: str) -> "Kept":
        """Merge each job's branch into its base, in turn. A refusal does not stop the rest."""
        return self._service.review.keep_all(job_ids)

    def permit(
        self,
        provider: str,
        *,
        cost: str | float | Decimal | None = None,
        tokens: int | None = None,
        model: str | None = None,
        tenant: str | None = None,
        account: str | None = None,
        allow_peak: bool = False,
        timeout: str | float | timedelta | None = None,
    ) -> Permit:
        """Admission for one paid call outside any job, under the same limits as the fleet's.

        `cost` and `tokens` are the most that the call is expected to use.
        """
        ask = self._service.calls.permits(provider, account, tenant, allow_peak=allow_peak)
        return Permit(ask, cost, tokens, model, timeout)

    def status(self) -> dict[str, Any]:
        """What `lowtide status --json` prints."""
        return status_view(*self._service.fleet.status())

    def spend(
        self,
        *,
        since: Day | None = None,
        until: Day | None = None,
        by: Grouping | Sequence[Grouping] = "provider",
        tenant: str | None = None,
    ) -> list[dict[str, Any]]:
        """The rows of `lowtide spend --json`, with money as Decimal. By default, of this month."""
        return self._service.spend.read(since, until, by, tenant).rows

    def pause(
        self,
        provider: str | None = None,
        *,
        account: str | None = None,
        tenant: str | None = None,
        reason: str = "",
        duration: str | float | timedelta | None = None,
    ) -> None:
        """Start nothing more of a provider, an account, a tenant, or else of anything."""
        self._service.fleet.pause(Scope.of(provider, account, tenant), reason, duration)

    def resume(
        self, provider: str | None = None, *, account: str | None = None, tenant: str | None = None
    ) -> int:
        """Lift a pause, a hold or an open breaker. Returns how many waiting jobs that releases."""
        return sum(
            self._service.fleet.resume(Scope.of(provider, account, tenant)).released.values()
        )

    def set_tenant(self, name: str, **settings: Unpack[TenantSettings]) -> TenantInfo:
        """Add a tenant, or replace all of its limits. They are in force at once."""
        return self._service.tenants.set(name, settings)

    def tenant(self, name: str) -> TenantInfo:
        """Its limits, and what it has spent today and this month."""
        return self._service.tenants.read(name)

    def tenants(self, *, limit: int = 100, after: str | None = None) -> list[TenantInfo]:
        """By name. `after` is the last name of the page before."""
        return self._service.tenants.page(limit, after)

    def remove_tenant(self, name: str) -> None:
        """With its tokens. Its jobs and what it has spent stay."""
        self._service.tenants.remove(name)

    def create_token(
        self, tenant: str, *, handlers: Sequence[str] = (), providers: Sequence[str] = ()
    ) -> NewToken:
        """A tenant's token for the HTTP API and the meter. Only its hash is stored."""
        return self._service.tenants.create_token(tenant, handlers, providers)

    def tokens(self, tenant: str) -> list[TokenInfo]:
        return self._service.tenants.tokens(tenant)

    def revoke_token(self, tenant: str, token_id: str) -> None:
        self._service.tenants.revoke_token(tenant, token_id)
