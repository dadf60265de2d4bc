"""The `lowtide` command."""

import atexit
import gc
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    # Nearly all that a command allocates is its libraries. Searching those for garbage, while they
    # load and again at exit, would take a fifth of its time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    from lowtide.cli import app

    app.main(arguments)
