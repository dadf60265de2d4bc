"""The fleets that this user has started with `lowtide up`, so that other folders can find them."""

import json
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lowtide.base.text import digest
from lowtide.host.private_socket import PrivateSocket

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KnownFleet:
    settings: Path
    home: Path

    @property
    def is_running(self) -> bool:
        return PrivateSocket(self.home).is_listening()

    @property
    def option(self) -> str:
        return f"--config {shlex.quote(str(self.settings))}"


def remember(fleet: KnownFleet) -> None:
    entry = _folder() / f"{digest(str(fleet.settings))}.json"
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.write_text(json.dumps({"settings": str(fleet.settings), "home": str(fleet.home)}))
    except OSError as error:
        logger.warning("Other folders will not find this fleet: %s: %s.", entry, error.strerror)


def known_fleets() -> list[KnownFleet]:
    """Those whose settings and data are still there."""
    return sorted(_read_entries(), key=lambda fleet: fleet.settings)


def own_fleet(folder: Path) -> KnownFleet | None:
    """The nearest above `folder`, else the only one that runs, else the only one. Never a guess."""
    known = known_fleets()
    for parent in [folder.resolve(), *folder.resolve().parents]:
        if above := [fleet for fleet in known if fleet.settings.parent.resolve() == parent]:
            known = above
            break
    candidates = [fleet for fleet in known if fleet.is_running] or known
    return candidates[0] if len(candidates) == 1 else None


def how_to_reach(settings: Path | None) -> str:
    """The advice for someone who found no server with these settings, or without any."""
    if settings and settings != Path.cwd() / "lowtide.toml":
        return f"run `lowtide up --config {shlex.quote(str(settings))}`, or set LOWTIDE_REDIS_URL."
    if settings or not (known := known_fleets()):
        return "run `lowtide up`, or set LOWTIDE_REDIS_URL."
    return "name one of your fleets, with its option or with LOWTIDE_CONFIG." + "".join(
        f"\n  {fleet.option}{' (running)' * fleet.is_running}" for fleet in known
    )


def _read_entries() -> Iterator[KnownFleet]:
    for entry in _folder().glob("*.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(entry.read_bytes())
            fleet = KnownFleet(Path(stored["settings"]), Path(stored["home"]))
            if fleet.settings.is_file() and fleet.home.is_dir():
                yield fleet


def _folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "lowtide", "fleets")
