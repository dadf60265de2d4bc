"""The job that a row asks for: its text, its options, and the columns that are its own data."""

import re
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from typing import Any

from lowtide.base.errors import UsageError, did_you_mean, quoted
from lowtide.base.names import column_name
from lowtide.files.cells import READER_OF
from lowtide.files.rows import Row
from lowtide.files.template import Template
from lowtide.jobs.model.request import OPTIONS, JobRequest

_TEXT = "text"
_READERS = {name: READER_OF[it.kind] for name, it in OPTIONS.items() if it.kind in READER_OF}
_OPTION_COLUMNS = [name for name, option in OPTIONS.items() if option.is_column]
_SAME_AS = {"at": "delay", "delay": "at"}
_SUBTOTAL = re.compile(r"(?i)(?:sub-?totals?|小计)[:：]?")
_TOTAL = re.compile(r"(?i)(?:(?:grand )?totals?|summe|合计|总计)[:：]?")


class JobMaker:
    """With a `template`, every column is data. Without one, the columns that are named after
    options set them. Either way, an option in `defaults` may be a template of its own.

    `known` are the names of the columns, as `Template` takes them.
    """

    def __init__(
        self, defaults: JobRequest, template: str | None, known: Collection[str] = ()
    ) -> None:
        self._defaults = defaults
        # Keys that are passed over would have their rows paid for again.
        self._refuses_keys = template is not None and "key" not in defaults.options
        self._template = None if template is None else Template(template, known)
        self._texts = self._template.columns if self._template else [_TEXT]
        if self._template and not (self._texts if known else self._template.candidates):
            raise UsageError('The template names no column. Write it like "Classify: {review}".')
        given = {
            name: Template(text, known)
            for name, text in defaults.options.items()
            if name in _READERS and isinstance(text, str)
        }
        templates = [*filter(None, [self._template]), *given.values()]
        self._made = {name: template for name, template in given.items() if template.has_braces}
        self._named = [name for template in templates for name in template.columns]
        self._options = set() if self._template else {*_OPTION_COLUMNS} - {*self._named}
        self._not_offered = self._options if self._template else {_TEXT, *self._options}
        self._spelt_right = {_TEXT, *OPTIONS, *self._named}
        # What the header may be known by, and whether `known` could change what is filled in.
        self.sought = [*self._texts, *(it for each in templates for it in each.candidates)]
        self.needs_known = any(it.candidates != it.columns for it in templates)

    def request(self, row: Row, *, is_last: bool = False) -> JobRequest:
        columns = self._columns(row)
        filled = [text for name in self._texts if (text := str(row.cells.get(name, "")).strip())]
        _refuse_totals(filled if len(filled) == 1 else (), _TOTAL, "reword it")
        _refuse_totals(row.cells.values(), _SUBTOTAL, "reword it")
        _refuse_totals(row.cells.values() if is_last else (), _TOTAL, "move it up if it is one")
        if not filled:
            raise UsageError(f"`{self._texts[0]}` is empty. Fill it in, or delete the row.")
        if self._refuses_keys and "key" in row.cells:
            raise UsageError(
                'with a template, `key` is no key until you say so. Give --key "{key}" to run each '
                'key once, or --key "" if the column is only data.'
            )
        text = self._template.fill(row.cells) if self._template else row.cells[_TEXT]
        options: dict[str, Any] = dict(self._defaults.options)
        options |= {name: self._made_option(name, row) for name in self._made}
        if self._template and options.get("key") == "":
            del options["key"]
        for name in filter(self._options.__contains__, row.cells):
            options[name] = self._option_in(name, row.cells[name], options)
        return JobRequest(
            target=self._defaults.target,
            args=[_read(_TEXT, str, text)],
            row=row.own,
            offered={n: cell for n, cell in columns.items() if n not in self._not_offered},
            **options,
        )

    def unused_options(self, headings: Iterable[str]) -> list[str]:
        """The headings that would set an option if there were no template. `key` is refused."""
        unused = {*_OPTION_COLUMNS} - {"key", *self._options, *self._named, *self._defaults.options}
        return [heading for heading in headings if column_name(heading) in unused]

    def _columns(self, row: Row) -> dict[str, Any]:
        """All its cells by their columns' names, once those are checked."""
        columns: dict[str, Any] = {}
        for heading, cell in row.own.items():
            name = column_name(heading)
            if name in columns and (name in self._named or name in self._not_offered):
                raise UsageError(f"two columns are `{name}`. Rename one.")
            if name not in columns or name == heading:  # JSON may have both `id` and `_id`.
                columns[name] = cell
        for name in self._named:
            if name not in columns:
                raise UsageError(
                    f"the template names `{name}`, which is no column. "
                    f"{did_you_mean(name, columns)} If it is meant as text, double its braces."
                )
        for name in () if self._template else sorted(row.cells.keys() - self._spelt_right):
            _refuse_misspelt(name)
            self._spelt_right.add(name)
        return columns

    def _made_option(self, name: str, row: Row) -> Any:
        template = self._made[name]
        if not (empty := [column for column in template.columns if column not in row.cells]):
            return _read(name, _READERS[name], template.fill(row.cells))
        # Such rows would share a key and be taken for one another, or be billed to someone else.
        if name == "key" or OPTIONS[name].kind == "name":
            raise UsageError(f"`{empty[0]}` is empty, and the {name} is made of it. Fill it in.")
        is_unset = empty == template.columns
        return None if is_unset else _read(name, _READERS[name], template.fill(row.cells))

    def _option_in(self, name: str, cell: Any, given: dict[str, Any]) -> Any:
        value = _read(name, _READERS[name], cell)
        rival = next(
            (it for it in (name, _SAME_AS.get(name)) if it in self._defaults.options), None
        )
        if rival and (rival != name or not _agree(name, value, given[name])):
            flag = f"--{rival.replace('_', '-')}"
            raise UsageError(
                f"`{name}` is {quoted(cell)}, which contradicts {flag}. Leave that "
                "option out and fill in the column, or rename the column if it is your own data."
            )
        return value


def _read(name: str, reader: Callable[[str], Any], cell: Any) -> Any:
    try:
        if isinstance(cell, list | dict):
            raise UsageError("must be a single value.")
        return reader(str(cell))
    except UsageError as error:
        raise UsageError(f"`{name}`: {error}") from None


def _agree(name: str, value: Any, given: Any) -> bool:
    return bool(value == given or (isinstance(given, str) and value == _READERS[name](given)))


def _refuse_totals(cells: Iterable[Any], word: re.Pattern[str], remedy: str) -> None:
    for cell in cells:
        if isinstance(cell, str) and word.fullmatch(cell):
            raise UsageError(
                f"{cell!r} looks like a row of totals, not a job. Delete the row, or {remedy}."
            )


def _refuse_misspelt(name: str) -> None:
    # Many ordinary words are a letter away from `at` and `by`, or end as an option does.
    alike = [it for it in (_TEXT, *_OPTION_COLUMNS) if len(it) > 2 and it[0] == name[:1]]
    if nearest := get_close_matches(name, alike, n=1, cutoff=0.8):
        raise UsageError(
            f"unknown column {name!r}. Did you mean {nearest[0]!r}? If it is your own, rename it, "
            'or give --template "{text}".'
        )
