"""Anthropic's Message Batches: the calls go in the create, and one stream of results comes back."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import IO, Any

from lowtide.jobs.meter.batching.protocol import (
    Intent,
    Missing,
    Protocol,
    Result,
    Search,
    Status,
    Trouble,
    id_in,
)
from lowtide.jobs.meter.wire.reply import Reply, count_at, object_at

_BATCHES = "/messages/batches"
_STATUS_OF_TYPE = {
    "billing_error": 402,
    "rate_limit_error": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}


class AnthropicBatches(Protocol):
    refuses_at_quota = True

    def write(self, calls: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
        yield b'{"requests":['
        for place, (custom_id, body) in enumerate(calls):
            yield b'%s{"custom_id":"%s","params":%s}' % (
                b"," * (place > 0),
                custom_id.encode(),
                body,
            )
        yield b"]}"

    def create(self, file: IO[bytes], file_id: str | None, timeout_s: float) -> str:
        return id_in(self._connection.ask("POST", _BATCHES, file, timeout_s=timeout_s))

    def search(self, intent: Intent, known: set[str]) -> Search:
        """Its time and size only suggest it. The proof is a custom id, which shows at its end."""
        is_open = False
        for batch in self._list(_BATCHES, "after_id"):
            if (created_s := _created_s(batch)) < intent.from_s:
                break
            counts = object_at(batch, "request_counts")
            is_alike = sum(count_at(counts, name) for name in counts) == intent.size
            if not is_alike or created_s > intent.until_s or (remote_id := id_in(batch)) in known:
                continue
            if batch.get("processing_status") != "ended":
                is_open = True
            elif not (first := next(self.results(f"{_BATCHES}/{remote_id}/results"), None)):
                raise Missing(f"the results of {remote_id} are empty")
            elif first.custom_id.startswith(intent.name):
                return Search(remote_id)
        return Search(is_open=is_open)

    def check(self, remote_id: str) -> Status:
        batch = self._connection.ask("GET", path := f"{_BATCHES}/{remote_id}")
        state, counts = batch.get("processing_status"), object_at(batch, "request_counts")
        return Status(
            has_ended=state == "ended",
            is_canceling=state == "canceling",
            answered=count_at(counts, "succeeded") if "succeeded" in counts else None,
            # The key goes only to the address in the settings, and so not to `results_url`.
            downloads=[f"{path}/results"] if batch.get("results_url") else [],
            leftovers=[path],
        )

    def cancel(self, remote_id: str) -> None:
        self._connection.ask("POST", f"{_BATCHES}/{remote_id}/cancel")

    def read_result(self, line: dict[str, Any]) -> Result:
        custom_id, result = str(line.get("custom_id")), object_at(line, "result")
        if result.get("type") == "succeeded":
            return Result(custom_id, Reply(200, json.dumps(result.get("message")).encode()))
        if result.get("type") != "errored":
            return Result(custom_id, None)
        error = object_at(result, "error")
        status = _STATUS_OF_TYPE.get(str(object_at(error, "error").get("type")), 400)
        return Result(custom_id, Reply(status, json.dumps(error).encode()))


def _created_s(batch: dict[str, Any]) -> float:
    try:
        return datetime.fromisoformat(str(batch.get("created_at"))).timestamp()
    except ValueError:
        raise Trouble("its list does not say when each was created") from None
