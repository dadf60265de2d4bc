"""What a producer gets back for a job."""

from dataclasses import dataclass


@dataclass(slots=True)
class Enqueued:
    id: str
    state: str
    duplicate: bool
    batch: str | None = None
