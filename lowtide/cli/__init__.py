"""The `lowtide` command."""

import atexit
import gc
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    # Nearly all that a command allocates is its libraries. Searching those for garbage, while they
    # load and again at exit, would take a fifth of its time. So the first search comes late.
    gc.set_threshold(200_000)
    gc.callbacks.append(_search_more_often)
    atexit.register(gc.freeze)
    from lowtide.cli import app

    app.main(arguments)


def _search_more_often(*_: object) -> None:
    gc.callbacks.remove(_search_more_often)
    gc.set_threshold(20_000)
