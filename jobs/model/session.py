"""What it takes to go on where an agent left off."""

import json
import os
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self


@dataclass(frozen=True, slots=True)
class Totals:
    """What a session has used from its very start, which is how agents count after resuming."""

    tokens: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by model, or ""
    cost: float | None = 0  # by the agent's own account; None if it was stopped before it gave one


@dataclass(frozen=True, slots=True)
class Session:
    """A job's record keeps it as JSON, so its fields are a stored format."""

    agent: str
    id: str  # the agent's own
    workspace: str
    scratch: str  # where an agent with no folder of its own keeps the session
    totals: Totals = Totals()
    has_files: bool = True  # An empty workspace is removed, and made again to go on.
    host: str = ""
    handler: str = ""  # that it ran under, which its job may since have left
    stopped_in: str = ""  # the job whose prompt it had taken up, if it was stopped before the end
    times_terminated: int = 0  # in that job, by a signal that was not lowtide's

    @classmethod
    def parse(cls, stored: str) -> Self:
        """Raises ValueError if it is damaged."""
        try:
            fields = json.loads(stored)
            return cls(**fields | {"totals": Totals(**fields["totals"])})
        except (TypeError, KeyError) as error:
            raise ValueError("its session is damaged") from error

    def as_fields(self) -> dict[str, str]:
        """In the form that lua/lib/running/sessions.lua takes."""
        return {"json": json.dumps(asdict(self), separators=(",", ":")), "host": self.host}


def name_host(home: Path) -> str:
    """The name of the place where sessions are kept.

    It stays with the folder, since a laptop's or a container's own name comes and goes.
    """
    path, draft = home / "host", home / f".host-{secrets.token_hex(4)}"
    with suppress(OSError):
        if not path.exists():
            home.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_text(f"{socket.gethostname()}-{secrets.token_hex(2)}")
            try:
                os.link(draft, path)  # Of workers that start together, one wins.
            finally:
                draft.unlink()
    with suppress(OSError):
        return "-".join(path.read_text(errors="replace").split())
    return socket.gethostname()
