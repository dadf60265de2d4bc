"""What the dispatcher needs from a to-do list. A source need remember nothing between calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol, runtime_checkable

from lowtide.base.errors import LowtideError
from lowtide.dispatcher.todos.task import Task


class SourceError(LowtideError):
    """The list could not be read or written. The same call may work later."""


@dataclass(frozen=True, slots=True)
class Listing:
    tasks: Sequence[Task]  # in the list's own order
    suspiciously_empty: bool = False  # as a half-saved file or a faltering service would be
    encoding: str = ""  # in which a file was read
    # Given an earlier encoding: the tasks, by each id and fingerprint that they had in it.
    known_as: Callable[[str], Mapping[str, Sequence[Task]]] = lambda encoding: {}


@dataclass(frozen=True, slots=True)
class TaskOutcome:
    """The outcome of a job, for the task that it came from."""

    task_id: str
    fingerprint: str
    occurrence: float | None
    job_id: str
    succeeded: bool
    text: str  # one line that begins with the job's state, and differs for each outcome
    at: datetime | None = None  # when it is written
    amends: bool = False  # it only corrects the job's earlier note, and completes nothing


@dataclass(frozen=True, slots=True)
class Proposal:
    """A to-do for the outbox."""

    title: str
    note: str  # one line
    mark: str  # unique; stored with the to-do, so that a second try finds the first


class Source(Protocol):
    place: str  # says to people which list this is, and differs for any other
    lags: bool  # whether a listing may still show a task as open after it was completed

    def poll(self) -> Listing:
        """Everything in the inbox. Raises rather than return a part of it."""

    def write_back(self, report: TaskOutcome) -> bool:
        """Note the outcome, and complete the task on success. Safe to repeat.

        False if the task is not there.
        """

    def propose(self, proposals: Sequence[Proposal]) -> None:
        """Add to-dos to the outbox. Safe to repeat."""

    def close_proposal(self, mark: str) -> None:
        """Complete the outbox's to-do with this mark, if it is there and open."""

    def throwaway(self, title: str) -> AbstractContextManager[str]:
        """For the self-test: the id of a new task that is due, and is deleted after the block."""

    def is_completed(self, task_id: str) -> bool:
        """For the self-test: ask the list itself."""

    def close(self) -> None: ...


@runtime_checkable
class WritesTogether(Protocol):
    """A source for which many write-backs cost no more than one."""

    def write_back_all(self, reports: Sequence[TaskOutcome]) -> list[bool]:
        """As `write_back` does for each, in one step."""
