"""lowtide for async programs: `Client` and `Job`, with `await` before whatever asks Redis.

Each operation is the plain one, run on a few threads. Waiting takes none of them.
"""

import asyncio
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import islice
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, cast, overload

from lowtide.client import Client
from lowtide.handles import Batch, Job, Result, Target
from lowtide.jobs.in_job.current import Then
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.model.request import Options
from lowtide.jobs.query.batches import BatchStatus
from lowtide.jobs.query.history import HistoryEntry
from lowtide.service.batches import BatchWait
from lowtide.service.jobs import JobPage
from lowtide.service.waits import End, check_timeout, describe_unended, result_of

_THREADS = 8  # and so the most connections that its operations take
_ROWS_AT_ONCE = 200

P = ParamSpec("P")
T = TypeVar("T")
Later = Coroutine[Any, Any, T]


class _Mirror:
    """Stands for `_plain`, an object of the plain client."""

    _plain: Any
    _threads: ThreadPoolExecutor

    async def _run(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        in_context = partial(copy_context().run, work, *args, **kwargs)  # which has the trace
        value = await asyncio.get_running_loop().run_in_executor(self._threads, in_context)
        return self._mirror(value)

    def _mirror(self, value: Any) -> Any:
        if isinstance(value, JobPage):
            return JobPage(map(self._mirror, value), value.cursor)
        if isinstance(value, Batch):
            return AsyncBatch(value, self._threads)
        if isinstance(value, list):
            return [self._mirror(item) for item in value]
        return AsyncJob(value, self._threads) if isinstance(value, Job) else value


def _awaited(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Later[T]]:
    @wraps(method)
    async def mirrored(self: _Mirror, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return await self._run(method, self._plain, *args, **kwargs)

    return mirrored


def _giving_jobs(
    method: Callable[Concatenate[Any, P], list[Job]],
) -> Callable[Concatenate[Any, P], Later[list["AsyncJob"]]]:
    return cast(Callable[..., Any], _awaited(method))


def _giving_a_page(
    method: Callable[Concatenate[Any, P], JobPage[Job]],
) -> Callable[Concatenate[Any, P], Later[JobPage["AsyncJob"]]]:
    return cast(Callable[..., Any], _awaited(method))


def _unawaited(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """For a method that does not ask Redis."""

    @wraps(method)
    def mirrored(self: _Mirror, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._plain, *args, **kwargs)

    return mirrored


@dataclass(frozen=True, repr=False)
class AsyncJob(_Mirror, Generic[Result]):
    """A handle on a job. Await its methods, and its properties but for `id` and `duplicate`."""

    _plain: Job[Result]
    _threads: ThreadPoolExecutor = field(compare=False)

    def __repr__(self) -> str:
        return f"Async{self._plain!r}"

    @property
    def id(self) -> str:
        return self._plain.id

    @property
    def duplicate(self) -> bool:
        return self._plain.duplicate

    @property
    def state(self) -> Later[str]:
        return self._run(getattr, self._plain, "state")

    @property
    def receipt(self) -> Later[Receipt | None]:
        return self._run(getattr, self._plain, "receipt")

    @property
    def key(self) -> Later[str | None]:
        return self._run(getattr, self._plain, "key")

    @property
    def batch(self) -> Later[str | None]:
        return self._run(getattr, self._plain, "batch")

    @property
    def version(self) -> Later[str]:
        return self._run(getattr, self._plain, "version")

    @property
    def history(self) -> Later[list[HistoryEntry]]:
        return self._run(getattr, self._plain, "history")

    async def wait(self, timeout: float | None = None) -> Result:
        """The return value. A timeout, or canceling the wait, leaves the job as it is."""
        jobs, patience_s = self._plain._jobs, check_timeout(timeout)
        end = asyncio.wrap_future(jobs.waits.watch(self.id))
        try:
            await asyncio.wait([end], timeout=patience_s)
        finally:
            is_late = end.cancel()
        if is_late:  # It may have ended just now. If not, the error says in what state it is.
            job, result = await self._run(jobs.read_with_result, self.id, sweep=False)
        else:
            job, result = end.result()
        return self._plain._load(result_of(job, result, timeout))

    async def reply(self, text: str, *, key: str | None = None) -> "AsyncJob":
        """Answer or correct an agent whose job has ended. The new job goes on in its session."""
        return cast(AsyncJob, await self._run(self._plain.reply, text, key=key))

    why = _awaited(Job.why)
    logs = _awaited(Job.logs)
    diff = _awaited(Job.diff)
    keep = _awaited(Job.keep)
    drop = _awaited(Job.drop)
    cancel = _awaited(Job.cancel)
    retry = _awaited(Job.retry)
    resolve = _awaited(Job.resolve)
    correct = _awaited(Job.correct)
    edit = _awaited(Job.edit)


@dataclass(frozen=True, repr=False)
class AsyncBatch(_Mirror):
    """A handle on a batch. Await its methods, and go through `results` with `async for`."""

    _plain: Batch
    _threads: ThreadPoolExecutor = field(compare=False)

    def __repr__(self) -> str:
        return f"Async{self._plain!r}"

    @property
    def name(self) -> str:
        return self._plain.name

    async def wait(self, timeout: float | None = None) -> BatchStatus:
        """Until every job has ended, in whatever state. Raises TimeoutError."""
        watch = BatchWait(self._plain._batches, self.name, timeout)
        while not (status := await self._run(watch.look)).has_ended:
            await asyncio.sleep(watch.pause_s())
        return cast(BatchStatus, status)

    async def results(self) -> AsyncIterator[dict[str, Any]]:
        """Its rows in input order, each with its state, result, error and cost."""
        rows = await self._run(self._plain.results)
        while some := await self._run(list, islice(rows, _ROWS_AT_ONCE)):
            for row in some:
                yield row

    status = _awaited(Batch.status)
    set_budget = _awaited(Batch.set_budget)
    delete = _awaited(Batch.delete)


class AsyncClient(_Mirror):
    """`Client` for an event loop, which it never blocks. It belongs to no one loop."""

    def __init__(self, redis_url: str | None = None) -> None:
        self._plain: Client = Client(redis_url)
        self._threads = ThreadPoolExecutor(_THREADS, "lowtide-client")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @overload
    async def submit(
        self,
        target: str | Callable[..., Then | Awaitable[Then]],
        text: str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> AsyncJob[Any]: ...
    @overload
    async def submit(
        self,
        target: Callable[..., Awaitable[T]],
        text: str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> AsyncJob[T]: ...
    @overload
    async def submit(
        self,
        target: Callable[..., T],
        text: str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> AsyncJob[T]: ...
    async def submit(
        self,
        target: Target,
        text: str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Store a job. If the task is canceled meanwhile, the job may be stored all the same."""
        return await self._run(
            self._plain.submit, target, text, args=args, kwargs=kwargs, **options
        )

    @overload
    async def job(self, job_id: str, *, of: None = None) -> AsyncJob[Any]: ...
    @overload
    async def job(self, job_id: str, *, of: Callable[..., Awaitable[T]]) -> AsyncJob[T]: ...
    @overload
    async def job(self, job_id: str, *, of: Callable[..., T]) -> AsyncJob[T]: ...
    async def job(self, job_id: str, *, of: Callable[..., Any] | None = None) -> Any:
        return await self._run(self._plain.job, job_id, of=of)

    async def as_completed(
        self, jobs: Iterable[AsyncJob[T]], timeout: float | None = None
    ) -> AsyncIterator[AsyncJob[T]]:
        """Each job once it has ended, in whatever state. `timeout` is for all of them."""
        loop, patience_s = asyncio.get_running_loop(), check_timeout(timeout)
        give_up_at = None if patience_s is None else loop.time() + patience_s
        ended: asyncio.Queue[End] = asyncio.Queue()
        left: dict[End, AsyncJob[T]] = {}

        def hear(end: End) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.put_nowait, end)

        try:
            for job in dict.fromkeys(jobs):
                left[end := job._plain._jobs.waits.watch(job.id)] = job
                end.add_done_callback(hear)
            while left:
                try:
                    async with asyncio.timeout_at(give_up_at):
                        end = await ended.get()
                except TimeoutError:
                    break
                end.result()
                yield left.pop(end)
        finally:
            for end in left:
                end.cancel()
        if left:
            by_id = {job.id: job for job in left.values()}
            for job_id in await self._run(self._plain._jobs.ended_among, list(by_id)):
                yield by_id.pop(job_id)
            if by_id:
                raise TimeoutError(describe_unended(len(by_id), timeout))

    async def batch(self, name: str) -> AsyncBatch:
        """By its name, or by the id that is its jobs' `batch`."""
        return cast(AsyncBatch, await self._run(self._plain.batch, name))

    close = _awaited(Client.close)
    submit_many = _giving_jobs(Client.submit_many)
    jobs = _giving_a_page(Client.jobs)
    cancel = _awaited(Client.cancel)
    delete = _awaited(Client.delete)
    retry = _awaited(Client.retry)
    resolve = _awaited(Client.resolve)
    edit = _awaited(Client.edit)
    keep = _awaited(Client.keep)
    permit = _unawaited(Client.permit)
    status = _awaited(Client.status)
    spend = _awaited(Client.spend)
    pause = _awaited(Client.pause)
    resume = _awaited(Client.resume)
    set_tenant = _awaited(Client.set_tenant)
    tenant = _awaited(Client.tenant)
    tenants = _awaited(Client.tenants)
    remove_tenant = _awaited(Client.remove_tenant)
    create_token = _awaited(Client.create_token)
    tokens = _awaited(Client.tokens)
    revoke_token = _awaited(Client.revoke_token)
