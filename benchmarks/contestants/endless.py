from typing import Any

from lowtide.remote import Pending, Remote


class Endless(Remote[str]):
    """A provider that never finishes a job."""

    def submit(self, key: str, /, *args: Any, **kwargs: Any) -> Pending[str]:
        return Pending(key)

    def query(self, handle: str, /) -> Pending[str]:
        return Pending(handle)
