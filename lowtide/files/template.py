"""A job's text, or one of its options, made from the cells of its row."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from lowtide.base.loose_json import value_as_text
from lowtide.base.names import column_name

_BRACES = re.compile(r"\{(?P<escaped>\{[^{}\n]+\})\}|\{(?P<field>\s*[^{}\s][^{}\n]*)\}")
# A prompt often shows the JSON that it asks for, but a heading may have these characters too.
_LIKE_JSON = re.compile(r"""[":]|^_?'""")


class Template:
    """`{review}` stands for that column's cell, and `{{review}}` for the text `{review}`.

    What looks like JSON stays as it is, unless it is one of `known`, the names of the file's
    columns, or a misspelling of one.
    """

    def __init__(self, text: str, known: Collection[str] = ()) -> None:
        self._text, self._known = text, known
        self.has_braces = bool(_BRACES.search(text))
        fields = (field for _, field in _BRACES.findall(text) if field)
        self.candidates = list(dict.fromkeys(map(column_name, fields)))
        self.columns = list(filter(self._is_column, self.candidates))

    def fill(self, cells: Mapping[str, Any]) -> str:
        def filled(found: re.Match[str]) -> str:
            if escaped := found["escaped"]:
                return escaped if self._is_column(column_name(escaped[1:-1])) else found[0]
            name = column_name(found["field"])
            return value_as_text(cells.get(name, "")) if name in self.columns else found[0]

        return _BRACES.sub(filled, self._text)

    def _is_column(self, name: str) -> bool:
        alike = filter(_LIKE_JSON.search, self._known)
        return not _LIKE_JSON.search(name) or bool(get_close_matches(name, alike, cutoff=0.8))
