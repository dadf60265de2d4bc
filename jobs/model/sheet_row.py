"""A row from a workbook, which remembers what some of its texts were there."""

import json
from collections.abc import Mapping
from typing import Any

# A number or a truth value, with its format. A date is a number, as it is in a workbook.
SheetCell = tuple[float, str]

_SEPARATOR = "\n"  # Compact JSON has none.


class SheetRow(dict[str, Any]):
    """Jobs see a date as text. `originals` has such cells by heading, for a workbook of results."""

    def __init__(self, cells: Mapping[str, Any], originals: Mapping[str, SheetCell]) -> None:
        super().__init__(cells)
        self.originals = originals

    def stored(self, encoded_cells: str) -> str:
        return encoded_cells + _SEPARATOR + json.dumps(self.originals, separators=(",", ":"))


def load_row(stored: str) -> dict[str, Any]:
    encoded_cells, _, originals = stored.partition(_SEPARATOR)
    # JSON has no NaN, so that is read as text.
    cells: dict[str, Any] = json.loads(encoded_cells or "{}", parse_constant=str)
    return SheetRow(cells, json.loads(originals)) if originals else cells
