"""What a batch knows a row without a key by, so that a file can be added to it again."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lowtide.base.names import column_name
from lowtide.base.text import digest
from lowtide.jobs.model import payload
from lowtide.jobs.query.records import Lane


class Likenesses:
    """Rows are alike if they have the same cells and ask for the same work. Those of one input
    are numbered, since a file may hold a row twice on purpose.
    """

    def __init__(self) -> None:
        self._seen = Counter[int]()  # Numbers take less memory than a million texts.

    def next(self, fields: Mapping[str, Any], lane: str, data: bytes, row: str) -> str:
        """From the job as it is stored: its record's fields, lane and payload, and its row."""
        call, own = payload.decode(data), json.loads(row or "{}")
        cells = {column_name(name): cell for name, cell in own.items() if cell not in (None, "")}
        alike = digest(
            fields.get("lt_pool") or fields.get("lt_handler") or call.function,
            [call.args, call.kwargs, sorted(cells.items())],
            [Lane.parse(lane).tenant, fields.get("lt_repo")],
        )
        self._seen[number := int(alike, 16)] += 1
        return f"{alike}.{self._seen[number]}"
