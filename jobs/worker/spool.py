"""Outcomes that Redis could not take, or that a lost worker never had, kept on disk for it."""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lowtide.jobs.process.lifeline import take_lost
from lowtide.jobs.worker.settlement import Settlement, settlement_of_lost

logger = logging.getLogger(__name__)

# An outcome whose job this Redis lacks may belong to another server that shares the folder.
_KEPT_WITHOUT_JOB_S = 30 * 86_400


class Spool:
    """A file for each outcome. Any worker may deliver any of them, since twice does no harm."""

    def __init__(self, home: Path) -> None:
        self._home, self._folder = home, home / "outcomes"
        self._on_disk: set[str] = set()

    def keep(self, settlement: Settlement) -> None:
        if settlement["execution"] in self._on_disk:
            return
        path = self._path(settlement)
        draft = path.with_suffix(".draft")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8") as file:
                json.dump(settlement, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            logger.error("The outcome of job %s is in memory only: %s", settlement["job"], error)
            with suppress(OSError):
                draft.unlink()
        else:
            self._on_disk.add(settlement["execution"])

    def forget(self, settlement: Settlement, *, job_exists: bool) -> None:
        if settlement["execution"] not in self._on_disk:
            return
        self._on_disk.remove(settlement["execution"])
        path = self._path(settlement)
        with suppress(OSError):
            if job_exists or time.time() - path.stat().st_mtime > _KEPT_WITHOUT_JOB_S:
                path.unlink()

    def left_by_others(self) -> list[Settlement]:
        found = []
        for settlement in map(settlement_of_lost, take_lost(self._home)):
            if not self._path(settlement).exists():  # A true outcome counts for more.
                self.keep(settlement)
                found.append(settlement)
        for path in self._folder.glob("*.json"):
            if path.stem in self._on_disk:
                continue
            try:
                settlement = json.loads(path.read_bytes())
                if self._path(settlement) != path or not {"job", "state"} <= settlement.keys():
                    raise ValueError("it is not an outcome")
            except FileNotFoundError:
                continue
            except (OSError, ValueError, KeyError, TypeError) as error:
                logger.error("Cannot deliver %s: %s", path, error)
                continue
            self._on_disk.add(path.stem)
            found.append(settlement)
        return found

    def files(self) -> Iterator[tuple[str, str]]:
        """The path of each, after the id of its job."""
        for path in self._folder.glob("*.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                yield json.loads(path.read_bytes())["job"], str(path)

    def _path(self, settlement: Settlement) -> Path:
        return self._folder / f"{settlement['execution']}.json"
