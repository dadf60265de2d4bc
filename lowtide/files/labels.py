"""Files of labelled messages: a `text` and a true/false `label` in each row."""

import re
from pathlib import Path
from typing import Any

from lowtide.base.errors import UsageError
from lowtide.dispatcher.router.message import Example
from lowtide.files.rows import TRUTH, read_rows


def read_labelled(path: Path, *, encoding: str | None = None) -> list[Example]:
    examples = []
    for number, cells, _ in read_rows(path, "text", encoding=encoding):
        try:
            examples.append(Example(_text(cells.get("text", "")), _label(cells.get("label"))))
        except UsageError as error:
            raise UsageError(f"{path}, row {number}: {error}") from None
    if not any(example.text for example in examples):
        raise UsageError(f"{path} has no messages. Add rows with a `text` and a `label`.")
    return examples


def _text(cell: Any) -> str:
    """It may be empty, as that of a bare screenshot is."""
    if isinstance(cell, list | dict):
        raise UsageError("`text` is not text. Put it in double quotes.")
    return str(cell).strip()


def _label(cell: Any) -> bool:
    if cell is None:
        raise UsageError("there is no `label`. Write true if it is worth a job, else false.")
    word = re.sub(r"^([01])[.,]0+$", r"\1", str(cell).strip().casefold())
    if word not in TRUTH:
        raise UsageError(f"the label {cell!r:.40} is neither true nor false. Write one of those.")
    return TRUTH[word]
