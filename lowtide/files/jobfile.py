"""Job files for `lowtide add --from`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

from lowtide.base.errors import UsageError
from lowtide.base.names import column_name
from lowtide.base.text import count_of
from lowtide.base.textfile import Lines
from lowtide.files.job_maker import JobMaker
from lowtide.files.rows import Row, rows_of
from lowtide.jobs.model.request import JobRequest

_GIVE_TEMPLATE = 'Add a header row, or name your own column, as in --template "{review}".'
_MEND_TEMPLATE = "Check the name in the template, or add a header row."
_MOST_NAMED_ROWS = 20


class JobFile:
    """A request for each row, read anew each time."""

    def __init__(
        self,
        path: Path,
        defaults: JobRequest,
        *,
        template: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> None:
        self._path = path
        self._advice = _GIVE_TEMPLATE if template is None else _MEND_TEMPLATE
        self._maker = JobMaker(defaults, template)
        self._lines: Lines | None = None
        self._read: Callable[[Sequence[str], str], Iterator[Row]]
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            from lowtide.files.workbook import Workbook

            self._read = Workbook(path, sheet).rows
        elif sheet is not None:
            raise UsageError(f"{path} is no .xlsx workbook, so leave out --sheet.")
        else:
            self._lines = Lines(path, encoding=encoding)
            self._read = partial(rows_of, path, self._lines)
        try:
            if self._maker.needs_known:
                # In JSON Lines, any row may bring another column.
                known = {column_name(heading) for row in self._rows() for heading in row.own}
                self._maker = JobMaker(defaults, template, known)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[JobRequest]:
        return (request for _, request in self.numbered())

    def numbered(self) -> Iterator[tuple[int, JobRequest]]:
        """Each with its row's number."""
        rows = self._rows()
        for row, following in pairwise(chain(rows, [None])):
            assert row
            try:
                request = self._maker.request(row, is_last=following is None)
            except UsageError as error:
                others = self._others_with(error, chain(filter(None, [following]), rows))
                raise UsageError(f"{self._path}, row {row.number}: {error}{others}") from None
            yield row.number, request

    def unused_options(self) -> list[str]:
        """The headings in the first row that would set an option if there were no template."""
        return self._maker.unused_options(next((row.own for row in self._rows()), {}))

    def close(self) -> None:
        if self._lines:
            self._lines.close()

    def _others_with(self, error: UsageError, rows: Iterator[Row]) -> str:
        """Names the rows that have the same fault, so that one edit of the file mends them all."""
        numbers = []
        with suppress(UsageError):  # The rest of the file may be unreadable.
            for row in rows:
                try:
                    self._maker.request(row)
                except UsageError as other:
                    numbers += [row.number] * (other.args == error.args)
        if not numbers:
            return ""
        listed = ", ".join(map(str, numbers[:_MOST_NAMED_ROWS]))
        more = " and more" * (len(numbers) > _MOST_NAMED_ROWS)
        return f" The same goes for {count_of(len(numbers), 'other row')}: {listed}{more}."

    def _rows(self) -> Iterator[Row]:
        return self._read(self._maker.sought, self._advice)
