"""How many calls one script takes, since Redis serves nobody else meanwhile."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

from lowtide.jobs.meter.call import CallEnd, PaidCall

MOST_CALLS = 16  # to admit or to charge
MOST_READ = 64
MOST_BYTES = 256 * 1024

T = TypeVar("T")


def first_load(items: Iterable[T], size_of: Callable[[T], int]) -> list[T]:
    """The first few. One that is too large by itself goes alone."""
    load: list[T] = []
    size = 0
    for item in islice(items, MOST_CALLS):
        if (size := size + size_of(item)) > MOST_BYTES and load:
            break
        load.append(item)
    return load


def size_of_call(call: PaidCall) -> int:
    return len(call.joins["body"]) if call.joins else 0


def size_of_end(ended: CallEnd) -> int:
    return len(ended["kept"][1]) if "kept" in ended else 0
