"""Removing from a host what deleted jobs have left there.

A host asks Redis about the files that it has. So one that was down needs no word of its own.
"""

import logging
import os
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lowtide.base.errors import LowtideError
from lowtide.jobs.control.erasing import pages
from lowtide.jobs.git.worktrees import Worktrees
from lowtide.jobs.kinds.agent.transcripts import delete_from_codex, find_transcripts, noted_in
from lowtide.jobs.process.workspace import Workspaces, remove
from lowtide.jobs.query.records import fetch_many
from lowtide.jobs.worker.spool import Spool
from lowtide.store import Store, keys

logger = logging.getLogger(__name__)


class Eraser:
    """A worker's. It looks when the worker starts and after each deletion, then ever more rarely.

    A disk may refuse for a while, and a job that has lost its lease may still be writing.
    """

    def __init__(self, store: Store, home: Path) -> None:
        self._store, self._home = store, home
        self._deletions = 0
        self._beats = self._look_at = 0  # in heartbeats since the latest deletion
        self._told: list[str] = []
        self._thread: threading.Thread | None = None

    def hear(self, deletions: int) -> None:
        """Takes the count of them, which each heartbeat brings. Does not block."""
        self._beats += 1
        if self._thread and self._thread.is_alive():
            return
        if deletions != self._deletions:
            self._deletions, self._beats, self._look_at = deletions, 1, 0
        if deletions and self._beats >= self._look_at:
            thread = threading.Thread(target=self._erase, name="lowtide-eraser")
            with suppress(RuntimeError):  # The host has no room for a thread.
                thread.start()
                self._thread = thread

    def close(self) -> None:
        if self._thread:
            self._thread.join()

    def _erase(self) -> None:
        with suppress(LowtideError):  # Redis is away, so the next heartbeat has it try again.
            problems = erase_deleted(self._store, self._home)
            for problem in problems:
                if problem not in self._told:
                    logger.error("%s", problem)
            self._told, self._look_at = problems, 2 * self._beats


def erase_deleted(store: Store, home: Path) -> list[str]:
    """Returns what it could not remove, in words."""
    worktrees = Worktrees(home)
    files, trees = [*Workspaces(home, []).files(), *Spool(home).files()], worktrees.by_job()
    deleted = _deleted_among(store, {job_id for job_id, _ in [*files, *trees]})
    # A producer may have given the id to a new job since.
    deleted -= {job.id for job in fetch_many(store, list(deleted))}
    paths = [path for job_id, path in files if job_id in deleted]

    transcripts = find_transcripts()
    sessions = _deleted_among(store, transcripts) | {*filter(None, map(noted_in, paths))}
    # They go first, since only their notes lead to them.
    paths[:0] = (str(path) for session in sessions for path in transcripts.get(session, ()))

    problems = []
    for session in sessions:
        try:
            delete_from_codex(session, transcripts.get(session, ()))
        except OSError as error:
            problems.append(f"Run `codex delete {session}`, since its job was deleted: {error}")
    steps = [(remove, path) for path in paths]
    steps += [(worktrees.remove_unchanged, path) for job_id, path in trees if job_id in deleted]
    for step, path in steps:
        try:
            step(path)
        except (OSError, LowtideError) as error:
            if os.path.lexists(path):  # Otherwise Codex, or another worker, was quicker.
                problems.append(f"Cannot remove {path}, whose job was deleted: {error}")
    return problems


def _deleted_among(store: Store, ids: Collection[str]) -> set[str]:
    found = set[str]()
    with store.errors():
        for page in pages(ids):
            times = store.redis.zmscore(keys.DELETED, page)
            found.update(id_ for id_, at in zip(page, times, strict=True) if at is not None)
    return found
