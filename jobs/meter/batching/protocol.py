"""What lowtide asks of a provider's Batch API, and the connection over which it asks."""

import asyncio
import io
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import IO, Any, ClassVar, NamedTuple
from urllib.parse import urlencode

import aiohttp

from lowtide.admission.policy import Api
from lowtide.base.errors import LowtideError
from lowtide.base.loose_json import parse_object
from lowtide.base.text import one_line
from lowtide.jobs.meter.upstream import NOT_SENT, Body, Route, Upstream
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.reply import Reply, objects_in

# How far a provider's clock may be from Redis's.
CLOCK_SLACK_S = 600


class Trouble(LowtideError):
    """The provider has not done what was asked, or may not have."""


class NotSent(Trouble):
    """The request never left."""


class Missing(Trouble):
    """The provider answers, but without results that it should have."""


class TurnedAway(Trouble):
    """With a status of 4xx, so it has done nothing."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        super().__init__(in_words(reply))


def in_words(refusal: Reply) -> str:
    if refusal.status == 401:  # Its body quotes part of the key, and this is stored.
        return "HTTP 401, so the key is refused"
    return f"HTTP {refusal.status} {one_line(refusal.body[:8192].decode(errors='replace'), 200)}"


class Status(NamedTuple):
    """Of a provider batch, as its provider tells it."""

    has_ended: bool
    is_canceling: bool
    answered: int | None  # the calls that are billed so far; None if it does not say
    downloads: list[str]  # the paths of its results
    leftovers: list[str]  # what to delete once those are stored
    failure: str = ""  # why it was refused as a whole
    is_over_quota: bool = False
    quota: int | None = None  # in tokens, if that failure names it


class Result(NamedTuple):
    custom_id: str
    reply: Reply | None  # None if the call was never made


class Intent(NamedTuple):
    """What a provider batch can be known by, if the reply to its create is lost."""

    name: str  # with which each of its custom ids begins
    size: int  # in calls
    file_id: str | None
    from_s: float
    until_s: float


class Search(NamedTuple):
    remote_id: str | None = None
    is_open: bool = False  # one that is still running may prove to be it


class Connection:
    """Blocks, so it serves one thread. Nothing that it returns has the provider's key in it."""

    def __init__(self, provider: str, api: Api | None, envelope: Envelope) -> None:
        self._provider, self._api, self.envelope = provider, api, envelope
        self._upstream, self._runner = Upstream(), asyncio.Runner()

    def ask(
        self, method: str, path: str, body: Body = None, *, timeout_s: float = 3600, **query: Any
    ) -> dict[str, Any]:
        """`body` is JSON in bytes or a file, or a form. Raises Trouble."""
        route, sink = self._route(method, path, body, query), io.BytesIO()
        self._runner.run(self._fetch(route, body, sink, timeout_s))
        return parse_object(route.mask(sink.getvalue())) or {}

    def download(self, path: str) -> Iterator[dict[str, Any]]:
        """Each line's object. It goes through a file, since there may be hundreds of megabytes."""
        with scratch_file() as file:
            route = self._route("GET", path, None, {})
            self._runner.run(self._fetch(route, None, file, 3600))
            file.seek(0)
            yield from filter(None, (parse_object(route.mask(line)) for line in file))

    def close(self) -> None:
        with closing(self._runner):
            self._runner.run(self._upstream.close())

    def _route(self, method: str, path: str, body: Body, query: dict[str, Any]) -> Route:
        headers = dict(self.envelope.headers)
        if body and not isinstance(body, aiohttp.FormData):
            headers["content-type"] = "application/json"
        asked = urlencode({name: value for name, value in query.items() if value is not None})
        envelope = Envelope(self.envelope.wire, path, headers, asked, method)
        try:
            return Route(envelope, self._provider, self._api, is_guest=False)
        except LowtideError as error:
            raise NotSent(str(error)) from None

    async def _fetch(self, route: Route, body: Body, sink: IO[bytes], timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s), await self._upstream.send(route, body) as reply:
                if reply.status < 300:
                    async for piece in reply.content.iter_any():
                        sink.write(piece)
                    return
                headers = route.reply_headers(reply.headers.items())
                refusal = Reply(reply.status, route.mask(await reply.read()), headers)
        except NOT_SENT as error:
            raise NotSent(route.mask_text(f"it cannot be reached: {error}")) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Trouble(f"its reply broke off: {type(error).__name__}") from None
        is_clear = 400 <= refusal.status < 500 and refusal.status not in (408, 409, 499)
        raise TurnedAway(refusal) if is_clear else Trouble(in_words(refusal))


def scratch_file() -> IO[bytes]:
    """It has no name, so not even a killed worker leaves prompts behind."""
    return tempfile.TemporaryFile()


class Protocol(ABC):
    """Each method raises Trouble. A `name` is lowtide's own for a provider batch."""

    # Whether a 429 for a create says that too much is queued.
    refuses_at_quota: ClassVar[bool] = False

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @abstractmethod
    def write(self, calls: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
        """All that is to be sent, from each call's custom id and body."""

    def upload(self, name: str, file: IO[bytes]) -> str | None:
        """Returns the file's id, where a create needs one. It costs nothing to do twice."""
        return None

    def uploads(self, name: str) -> list[str]:
        """The paths of all the files that were uploaded under this name."""
        return []

    @abstractmethod
    def create(self, file: IO[bytes], file_id: str | None, timeout_s: float) -> str:
        """Returns the provider's id for it."""

    @abstractmethod
    def search(self, intent: Intent, known: set[str]) -> Search:
        """For a create that may have arrived. `known` are the ids of our other ones."""

    @abstractmethod
    def check(self, remote_id: str) -> Status: ...

    @abstractmethod
    def cancel(self, remote_id: str) -> None: ...

    @abstractmethod
    def read_result(self, line: dict[str, Any]) -> Result: ...

    def results(self, path: str) -> Iterator[Result]:
        return map(self.read_result, self._connection.download(path))

    def delete(self, path: str) -> None:
        try:
            self._connection.ask("DELETE", path)
        except TurnedAway as refusal:
            if refusal.reply.status != 404:
                raise

    def _list(self, path: str, cursor: str, **query: Any) -> Iterator[dict[str, Any]]:
        """The newest come first."""
        last = None
        while True:
            page = self._connection.ask("GET", path, **{"limit": 100, cursor: last, **query})
            if not isinstance(page.get("data"), list):
                raise Trouble("its reply is no list")
            yield from (found := objects_in(page["data"]))
            if not (found and page.get("has_more")):
                return
            last = id_in(found[-1])


def id_in(reply: dict[str, Any], field: str = "id") -> str:
    """It goes into a path, so it must be a plain word."""
    if not (
        isinstance(found := reply.get(field), str) and re.fullmatch(r"\w[\w.:-]{0,199}", found)
    ):
        raise Trouble(f"its reply has no usable `{field}`")
    return found
