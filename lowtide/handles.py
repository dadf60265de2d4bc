"""What a Python program holds of a job or a batch."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from lowtide.admission.reasons import Reason
from lowtide.jobs.control.control import Edit, Seen
from lowtide.jobs.in_job.typed import signature_if_typed
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.query.batches import BatchStatus
from lowtide.jobs.query.history import HistoryEntry
from lowtide.service import Service
from lowtide.service.batches import Batches
from lowtide.service.jobs import Jobs

if TYPE_CHECKING:
    import typing_extensions

    from lowtide.service.review import Reviewed

    # A bare `Job` means Job[Any]. Python itself has such defaults from 3.13 on.
    Result = typing_extensions.TypeVar("Result", covariant=True, default=Any)
else:
    Result = TypeVar("Result", covariant=True)

Target = str | Callable[..., Any]


@dataclass(frozen=True)
class Job(Generic[Result]):
    """A handle on a job. Each property asks Redis afresh."""

    id: str
    _service: Service = field(repr=False, compare=False)
    duplicate: bool = field(default=False, compare=False)  # its key was known already
    _target: Target | None = field(default=None, repr=False, compare=False)

    @property
    def _jobs(self) -> Jobs:
        return self._service.jobs

    @property
    def state(self) -> str:
        return self._jobs.read(self.id).state

    @property
    def receipt(self) -> Receipt | None:
        return self._jobs.read(self.id).receipt

    @property
    def key(self) -> str | None:
        return self._jobs.read(self.id).key

    @property
    def batch(self) -> str | None:
        """Its name or id, for `Client.batch` and the selectors."""
        return self._jobs.read(self.id).batch

    @property
    def version(self) -> str:
        """Changes whenever it is launched, ends or is acted on. For `if_version`."""
        return self._jobs.read(self.id).version

    @property
    def history(self) -> list[HistoryEntry]:
        """Its executions, and people's decisions about it, oldest first."""
        return list(self._jobs.read(self.id).history)

    def wait(self, timeout: float | None = None) -> Result:
        """The return value. Raises JobFailed, or TimeoutError, which leaves the job as it is."""
        return self._load(self._jobs.wait(self.id, timeout))

    def _load(self, result: Any) -> Result:
        signature = signature_if_typed(self._target)
        return cast(Result, signature.load_result(result) if signature else result)

    def why(self) -> list[Reason]:
        """What keeps it waiting."""
        return self._jobs.why(self.id).reasons

    def logs(self) -> str:
        return self._jobs.log(self.id)[0].decode(errors="replace")

    def diff(self, *, stat: bool = False) -> str:
        """What it changed in its repository, as a patch."""
        return self._service.review.diff(self.id, stat=stat).decode(errors="replace")

    def keep(self) -> "Reviewed":
        """Merge its branch into its base, or change nothing and raise an error that says why."""
        return self._service.review.keep(self.id)

    def drop(self, *, force: bool = False) -> "Reviewed":
        """Discard its branch and worktree."""
        return self._service.review.drop(self.id, force=force)

    def cancel(self, *, if_state: str | None = None, if_version: str | None = None) -> None:
        self._jobs.cancel(self.id, Seen(if_state, if_version))

    def retry(
        self, *, fresh: bool = False, if_state: str | None = None, if_version: str | None = None
    ) -> None:
        """Run it again. If `fresh`, it forgets the answers that it has paid for."""
        self._jobs.retry(self.id, Seen(if_state, if_version), fresh=fresh)

    def edit(
        self,
        *,
        priority: int | None = None,
        to: str | None = None,
        max_cost: str | float | Decimal | None = None,
        allow_peak: bool | None = None,
        if_version: str | None = None,
    ) -> None:
        """Change it while it waits. `to` is the handler to give it to."""
        self._jobs.edit(
            self.id, Edit(priority, to, max_cost, allow_peak), Seen(if_version=if_version)
        )

    def reply(self, text: str, *, key: str | None = None) -> "Job":
        """Answer or correct an agent whose job has ended. The new job goes on in its session."""
        job = self._jobs.reply(self.id, text, key=key)
        return Job(job.id, self._service, job.duplicate)

    def resolve(
        self,
        state: Literal["succeeded", "failed"] | None = None,
        *,
        remote_id: Any = None,
        if_state: str | None = None,
        if_version: str | None = None,
    ) -> None:
        """Say how a job ended that needs a person, or go on polling it under its provider's id."""
        self._jobs.resolve(self.id, state, remote_id, Seen(if_state, if_version))

    def correct(
        self,
        *,
        cost: str | float | Decimal | None = None,
        tokens: int | None = None,
        reason: str = "",
        if_version: str | None = None,
    ) -> None:
        """Say what it really used, in the place of what it was charged."""
        self._jobs.correct(self.id, cost, tokens, reason, Seen(if_version=if_version))


@dataclass(frozen=True)
class Batch:
    """A handle on a batch. Each call asks Redis afresh."""

    name: str
    _batches: Batches = field(repr=False, compare=False)

    def status(self) -> BatchStatus:
        """Its counts, its cost and the time left."""
        return self._batches.read(self.name)

    def wait(self, timeout: float | None = None) -> BatchStatus:
        """Until every job has ended, in whatever state. Raises TimeoutError."""
        return deque(self._batches.watch(self.name, timeout), maxlen=1)[0]

    def results(self) -> Iterator[dict[str, Any]]:
        """Its rows in input order, each with its state, result, error and cost."""
        return map(dict, self._batches.results(self.name).rows)

    def set_budget(self, budget: str | float | Decimal) -> None:
        self._batches.set_budget(self.name, budget)

    def delete(self) -> None:
        """With its jobs and their results."""
        self._batches.delete(self.name)
