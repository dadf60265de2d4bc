"""What a running dispatcher does when its settings file changes.

An edit may be half done, so it counts only once `lowtide apply` has been run on it. Until then a
source that it touches is not read, since its tasks may be written for the new settings.
"""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from lowtide.base.errors import LowtideError, UsageError
from lowtide.dispatcher.settings import DispatcherSettings, SourceSettings
from lowtide.host.settings import HostSettings, Settings, load_settings
from lowtide.store import Store, keys

_WATCH_EVERY_S = 1.0
_TAKEN_UP = ("sources", "schedules")

logger = logging.getLogger(__name__)


def mark_applied(store: Store, path: Path) -> bool:
    """Tell the dispatchers that run on this very text. False if they were told before."""
    version = _version(path)
    with store.errors():
        return bool(store.redis.set(keys.APPLIED_FILE, version, get=True) != version)


class Edits:
    def __init__(self, store: Store, path: Path, settings: Settings) -> None:
        self._store, self._path, self._first = store, path, settings
        self._read: tuple[bytes, Settings | UsageError] = (_version(path), settings)
        self._in_use = self._announced = self._read[0]

    def check_source(self, name: str, in_use: SourceSettings) -> None:
        """Raises unless the file still says the same of this source."""
        _, written = self._current()
        if isinstance(written, UsageError):
            raise UsageError(f"not read until the settings are mended: {written}")
        if written.dispatcher.sources.get(name) != in_use:
            raise UsageError(
                f"its settings in {self._path.name} have changed. "
                "It is not read until `lowtide apply`."
            )

    def step(self, take_up: Callable[[Settings], None]) -> float:
        version, written = self._current()
        if version == self._in_use or isinstance(written, UsageError):
            return _WATCH_EVERY_S
        with self._store.errors():
            is_applied = self._store.redis.get(keys.APPLIED_FILE) == version
        if is_applied:
            take_up(written)
            self._in_use = version
            logger.info("Took up the sources and schedules of %s.", self._path.name)
            if stale := _needing_restart(self._first, written):
                logger.warning("The changes to %s take a restart.", ", ".join(stale))
        elif version != self._announced:
            logger.info("%s changed. `lowtide apply` puts that into effect.", self._path.name)
        self._announced = version
        return _WATCH_EVERY_S

    def _current(self) -> tuple[bytes, Settings | UsageError]:
        read = self._read  # Several threads ask, and each must get a pair that belongs together.
        if (version := _version(self._path)) != read[0]:
            try:
                read = (version, load_settings(self._path))
            except LowtideError as error:
                read = (version, UsageError(str(error)))
            self._read = read
        return read


def _version(path: Path) -> bytes:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest().encode()
    except OSError:
        return b""  # Loading it will name the cause.


def _needing_restart(old: Settings, new: Settings) -> list[str]:
    # `apply` publishes the tokens.
    new = new.model_copy(update={"web": new.web.model_copy(update={"tokens": old.web.tokens})})
    return [
        name
        for names, before, after in [
            (HostSettings.model_fields, old, new),
            (DispatcherSettings.model_fields, old.dispatcher, new.dispatcher),
        ]
        for name in names
        if name not in _TAKEN_UP and getattr(before, name) != getattr(after, name)
    ]
