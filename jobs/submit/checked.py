"""Jobs that have been checked and wait to be stored. Many wait on disk, so memory stays flat."""

import pickle
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

from lowtide.base.errors import UsageError
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.model.sheet_row import SheetRow
from lowtide.jobs.submit.likeness import Likenesses
from lowtide.jobs.submit.prepare import Prepared

# Redis serves nobody else during a script, so many jobs go in pieces.
_MOST_JOBS_A_PIECE = 32
_MOST_BYTES_A_PIECE = 2 * 1024 * 1024
_MOST_BYTES_IN_MEMORY = 16 * 1024 * 1024


class CheckedJobs:
    def __init__(self, skips_known_rows: bool) -> None:
        self.count = 0
        self.has_keys = False
        self._likenesses = Likenesses() if skips_known_rows else None
        self.batch_name: str | None = None
        self.columns: dict[str, None] = {}  # of the rows, in the order in which they came
        # By key. Both are kept as numbers, which take less memory than a million texts.
        self._fingerprints: dict[int, int] = {}
        self._repeats: dict[int, int] = {}
        self._last: list[Prepared] = []
        self._last_bytes = self._spooled_pieces = 0
        self._spool: SpooledTemporaryFile[bytes] | None = None

    def add(self, request: JobRequest, job: Prepared) -> None:
        batch_name = request.options.get("batch")
        if self.count and batch_name != self.batch_name:
            raise UsageError("Jobs that are added together are one batch, so give them one name.")
        if key := job.wanted["fields"].get("lt_key"):
            self._note_key(int(key[:22], 16), request, job)
        # A row with a key goes by that, but may come to its named batch again without one.
        if self._likenesses and (batch_name or not key):
            wanted = job.wanted
            stored = wanted["fields"], wanted["lane"], job.payload, wanted.get("row", "")
            wanted["likeness"] = self._likenesses.next(*stored)
        # This comes after the likeness, so that a row in a new format is not paid for again.
        if isinstance(request.row, SheetRow):
            job.wanted["row"] = request.row.stored(job.wanted["row"])
        self.batch_name = batch_name
        if request.row:
            self.columns |= dict.fromkeys(request.row)
        if len(self._last) == _MOST_JOBS_A_PIECE or self._last_bytes >= _MOST_BYTES_A_PIECE:
            self._spool = self._spool or SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
            pickle.dump(self._last, self._spool)
            self._last, self._last_bytes = [], 0
            self._spooled_pieces += 1
        self._last.append(job)
        self._last_bytes += len(job.payload) + 2 * len(job.wanted.get("row", ""))
        self.count += 1

    def pieces(self) -> Iterator[tuple[int, list[Prepared]]]:
        """Each with the index of its first job."""
        start = 0
        if self._spool:
            self._spool.seek(0)
            for _ in range(self._spooled_pieces):
                piece = pickle.load(self._spool)
                yield start, piece
                start += len(piece)
        if self._last:
            yield start, self._last

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    def _note_key(self, key: int, request: JobRequest, job: Prepared) -> None:
        self.has_keys, fingerprint = True, int(job.wanted["fingerprint"][:15], 16)
        if key in self._fingerprints:
            job.wanted["repeats"] = self._repeats[key] = self._repeats.get(key, 0) + 1
        if self._fingerprints.setdefault(key, fingerprint) != fingerprint:
            raise UsageError(
                f"The key {request.options['key']!r:.80} is given twice, with other arguments."
            )
