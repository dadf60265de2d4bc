"""A call's request, apart from its body. It is here so that using it loads no HTTP library."""

from collections.abc import Mapping
from typing import NamedTuple

from lowtide.jobs.meter.wire.interface import WireFormat


class Envelope(NamedTuple):
    """All of a request but its body, as its sender wrote it."""

    wire: WireFormat
    path: str
    headers: Mapping[str, str]  # with their names in lower case
    query: str = ""
    method: str = "POST"

    @property
    def own_headers(self) -> dict[str, str]:
        """Those of its format, which have a say in the answer. Others differ from try to try."""
        return {
            name: text for name, text in self.headers.items() if name.startswith(self.wire.name)
        }
