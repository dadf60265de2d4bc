"""A Markdown checklist on this host's disk, which a person may be editing at any moment."""

import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, tzinfo
from functools import cache
from itertools import product
from pathlib import Path

from lowtide.base.errors import UsageError
from lowtide.base.textfile import ASCII_SUPERSETS, BOM, decode
from lowtide.dispatcher.settings import FileSettings
from lowtide.dispatcher.todos.sources.checklist import Checklist, Note
from lowtide.dispatcher.todos.sources.rewriter import Rewriter, read
from lowtide.dispatcher.todos.sources.source import Listing, Proposal, SourceError, TaskOutcome
from lowtide.dispatcher.todos.task import Task, why_not_run

Edit = Callable[[Checklist], str | None]  # the new text, or None if there is nothing to change


class FileSource:
    lags = False

    def __init__(self, settings: FileSettings, zone: tzinfo) -> None:
        self.place = f"{socket.gethostname()}:{os.path.realpath(settings.path)}"
        self._settings = settings
        self._path = settings.path
        self._encoding = settings.encoding
        self._outbox = settings.outbox
        self._zone = zone
        self._rewriter = Rewriter()
        self._last_read = b"", Listing([], suspiciously_empty=True)

    def poll(self) -> Listing:
        with _explained("write", self._path):
            self._rewriter.catch_up()
        with _explained("read", self._path):
            if (content := read(self._path)) != self._last_read[0]:
                self._last_read = content, self._listing(content)
        return self._last_read[1]

    def write_back(self, report: TaskOutcome) -> bool:
        return self.write_back_all([report])[0]

    def write_back_all(self, reports: Sequence[TaskOutcome]) -> list[bool]:
        notes: dict[int, Note] = {}

        def note_all(checklist: Checklist) -> str | None:
            notes.clear()  # The edit starts over if the file was saved meanwhile.
            for index, report in _lines_for(reports, checklist.tasks, self._settings).items():
                notes[index] = Note(report.text, report.job_id, report.succeeded, report.at)
            return checklist.with_notes(notes) if notes else None

        self._edit(self._path, note_all)
        noted = {note.job_id for note in notes.values()}
        return [report.job_id in noted for report in reports]

    def propose(self, proposals: Sequence[Proposal]) -> None:
        assert self._outbox
        with _explained("create", self._outbox), suppress(FileExistsError):
            self._outbox.open("x").close()
        for proposal in proposals:
            self._edit(self._outbox, _adding(proposal))

    def close_proposal(self, mark: str) -> None:
        def tick(checklist: Checklist) -> str | None:
            found = (i for i, t in enumerate(checklist.tasks) if mark in t.body and not t.closed)
            return next(map(checklist.with_tick, found), None)

        if self._outbox and self._outbox.exists():
            self._edit(self._outbox, tick)

    @contextmanager
    def throwaway(self, title: str) -> Iterator[str]:
        line = f"{title} due:{datetime.now(self._zone):%Y-%m-%d}"
        task_id = Checklist(f"- [ ] {line}", self._zone).tasks[0].id

        def remove(checklist: Checklist) -> str | None:
            ids = [task.id for task in checklist.tasks]
            return checklist.without(ids.index(task_id)) if task_id in ids else None

        self._edit(self._path, lambda checklist: checklist.with_task(line))
        try:
            yield task_id
        finally:
            self._edit(self._path, remove)

    def is_completed(self, task_id: str) -> bool:
        return any(task.id == task_id and task.closed == "finished" for task in self.poll().tasks)

    def close(self) -> None:
        with _explained("write", self._path):
            self._rewriter.close()

    def read_text(self) -> tuple[str, str]:
        """With its encoding."""
        with _explained("read", self._path):
            return self._decode(read(self._path))

    def _decode(self, content: bytes) -> tuple[str, str]:
        text, codec = decode(content, self._path, encoding=self._encoding)
        return text.removeprefix(BOM), codec

    def _listing(self, content: bytes) -> Listing:
        def read_tasks(text: str) -> Sequence[Task]:
            return Checklist(text, self._zone).tasks

        text, codec = self._decode(content)
        tasks = read_tasks(text)
        known = cache(lambda earlier: known_as(text, codec, tasks, read_tasks, [earlier]))
        return Listing(tasks, not text.strip(), codec, known)

    def _edit(self, path: Path, edit: Edit) -> bool:
        """False if `edit` declined."""
        encoding = self._encoding if path == self._path else None

        def change(content: bytes) -> bytes | None:
            text, codec = decode(content, path, encoding=encoding)
            if text.encode(codec) != content:
                raise UsageError(
                    f"{path} cannot be written in {codec} unchanged. Save it as UTF-8."
                )
            # More accents could make the next guess take a Western file for a Chinese one.
            only_ascii = codec == "cp1252" and not encoding
            edited = edit(Checklist(text.removeprefix(BOM), self._zone, adds_only_ascii=only_ascii))
            if edited is None:
                return None
            return (BOM * text.startswith(BOM) + edited).encode(codec, errors="replace")

        with _explained("write", path):
            return self._rewriter.rewrite(path, change)


def known_as(
    text: str,
    codec: str,
    tasks: Sequence[Task],
    read_tasks: Callable[[str], Sequence[Task]],
    earlier: Iterable[str],
) -> dict[str, list[Task]]:
    """The tasks, by the ids and fingerprints that their lines had in the `earlier` encodings.

    The file may have been saved in another encoding since.
    """
    by_line = {task.where: task for task in tasks}
    saved_and_read = product({codec, *ASCII_SUPERSETS}, earlier)
    readings = [text.encode(s, "replace").decode(r, "replace") for s, r in saved_and_read]
    known: dict[str, list[Task]] = {}
    for reading in [*set(readings) - {text}, text]:  # The present reading comes last, to win.
        alike = defaultdict(list)
        for old in read_tasks(reading):
            if task := by_line.get(old.where):
                alike[old.id].append(task)
                alike[old.fingerprint].append(task)
        known |= alike
    return known


def _lines_for(
    reports: Sequence[TaskOutcome], tasks: Sequence[Task], settings: FileSettings
) -> dict[int, TaskOutcome]:
    """Of lines that read alike, each report gets the one that its job most likely came from."""
    free = defaultdict(list)
    for index, task in enumerate(tasks):
        free[task.id].append(index)
    noted = {task.noted_job for task in tasks}
    fingerprints = {task.fingerprint for task in tasks if not task.closed}
    amendments = {report.job_id: report for report in reports if report.amends}
    found = {i: amendments[t.noted_job] for i, t in enumerate(tasks) if t.noted_job in amendments}
    outcomes = (report for report in reports if not report.amends)
    # Those that are surest of their lines choose first.
    for report in sorted(
        outcomes, key=lambda r: (r.job_id not in noted, r.fingerprint not in fingerprints)
    ):
        # A ticked line with another job's note is the record of an earlier time.
        candidates = [
            (_unlikeliness(tasks[index], report, settings), index)
            for index in free[report.task_id]
            if not tasks[index].closed or tasks[index].noted_job in (None, report.job_id)
        ]
        if candidates:
            found[index := min(candidates)[1]] = report
            free[report.task_id].remove(index)
    return found


def _unlikeliness(task: Task, report: TaskOutcome, settings: FileSettings) -> tuple[bool, ...]:
    return (
        task.noted_job != report.job_id,
        task.closed is not None,
        task.fingerprint != report.fingerprint,
        task.noted_failure,
        bool(report.at and why_not_run(task, report.at, settings)),  # Its parent may hold it.
    )


def _adding(proposal: Proposal) -> Edit:
    def add(checklist: Checklist) -> str | None:
        if any(proposal.mark in task.body for task in checklist.tasks):
            return None
        return checklist.with_task(proposal.title, f"{proposal.note} {proposal.mark}")

    return add


@contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(
            f"cannot {verb} {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    except UsageError as error:
        raise SourceError(str(error)) from None
