"""What a producer asks for: a job before it is checked and stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class JobRequest:
    """One of `target` and `argv` says what runs. The rest are the options of `lowtide add`."""

    target: str | None = None  # a handler's name or a function's dotted path
    argv: Sequence[str] | None = None
    args: Sequence[Any] = ()  # a job made from text has that text as its only argument
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    title: str | None = None
    key: str | None = None
    provider: str | None = None
    account: str | None = None
    tenant: str | None = None
    priority: int = 0
    delay: str | float | timedelta | None = None
    at: str | datetime | None = None
    deadline: str | float | timedelta | datetime | None = None
    by: str | datetime | None = None
    timeout: str | float | timedelta | None = None
    cost: str | float | Decimal | None = None
    tokens: int | None = None
    allow_peak: bool = False
    retries: int | None = None
    backoff: str | float | timedelta | None = None
    idempotent: bool | None = None

    # For the dispatcher.
    id: str | None = None  # chosen by the caller; a job that already has it is left as it is
    serial: str | None = None  # jobs that share this name run one at a time, oldest first
    origin: Mapping[str, Any] | None = None  # where the job came from; comes back in its receipt
