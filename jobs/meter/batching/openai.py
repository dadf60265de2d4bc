"""OpenAI's Batch API, which Azure, Groq and Alibaba speak too: a file in, and two files out."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import aiohttp

from lowtide.base.text import one_line
from lowtide.jobs.meter.batching.protocol import Intent, Protocol, Result, Search, Status, id_in
from lowtide.jobs.meter.wire.reply import Reply, count_at, object_at, objects_in

_ENDED = ("completed", "failed", "expired", "cancelled")
_QUOTA = re.compile(r"Limit: (\d[\d,]*)")


class OpenAIBatches(Protocol):
    @property
    def _endpoint(self) -> str:
        return f"/v1{self._connection.envelope.path}"

    def write(self, calls: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
        form = b'{"custom_id":"%s","method":"POST","url":"%s","body":%s}\n'
        endpoint = self._endpoint.encode()
        return (form % (custom_id.encode(), endpoint, body) for custom_id, body in calls)

    def upload(self, name: str, file: IO[bytes]) -> str:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", file, filename=_file_name(name), content_type="application/jsonl")
        return id_in(self._connection.ask("POST", "/files", form))

    def uploads(self, name: str) -> list[str]:
        files = self._list("/files", "after", purpose="batch")
        return [f"/files/{id_in(it)}" for it in files if it.get("filename") == _file_name(name)]

    def create(self, file: IO[bytes], file_id: str | None, timeout_s: float) -> str:
        asked = {"input_file_id": file_id, "endpoint": self._endpoint, "completion_window": "24h"}
        body = json.dumps(asked).encode()
        return id_in(self._connection.ask("POST", "/batches", body, timeout_s=timeout_s))

    def search(self, intent: Intent, known: set[str]) -> Search:
        for batch in self._list("/batches", "after"):
            if batch.get("input_file_id") == intent.file_id:
                return Search(id_in(batch))
            if 0 < count_at(batch, "created_at") < intent.from_s:
                break
        return Search()

    def check(self, remote_id: str) -> Status:
        batch = self._connection.ask("GET", f"/batches/{remote_id}")
        state, counts = batch.get("status"), object_at(batch, "request_counts")
        inputs, *outputs = (
            [f"/files/{id_in(batch, field)}"] if batch.get(field) else []
            for field in ("input_file_id", "output_file_id", "error_file_id")
        )
        results = [path for paths in outputs for path in paths]
        answered, total = count_at(counts, "completed"), count_at(counts, "total")
        # It may call itself completed before its counts and its files say so.
        is_early = state == "completed" and not 0 < total <= answered + count_at(counts, "failed")
        is_told = state == "failed" or ("completed" in counts and not is_early)
        errors = objects_in(object_at(batch, "errors").get("data"))[:3] if state == "failed" else []
        failure = "; ".join(f"{error.get('code')}: {error.get('message')}" for error in errors)
        quota = _QUOTA.search(failure)
        return Status(
            has_ended=state in _ENDED,
            is_canceling=state in ("cancelling", "finalizing"),
            answered=answered if is_told else None,
            downloads=[f"{path}/content" for path in results],
            leftovers=inputs + results,
            failure=one_line(failure or "it has failed", 300) if state == "failed" else "",
            is_over_quota="token_limit_exceeded" in failure,
            quota=int(quota[1].replace(",", "")) if quota else None,
        )

    def cancel(self, remote_id: str) -> None:
        self._connection.ask("POST", f"/batches/{remote_id}/cancel")

    def read_result(self, line: dict[str, Any]) -> Result:
        custom_id, response = str(line.get("custom_id")), object_at(line, "response")
        if status := count_at(response, "status_code"):
            return Result(custom_id, Reply(status, json.dumps(response.get("body")).encode()))
        error = object_at(line, "error")
        if error.get("code") in ("batch_expired", "batch_cancelled"):
            return Result(custom_id, None)
        return Result(custom_id, Reply(400, json.dumps({"error": error}).encode()))


def _file_name(name: str) -> str:
    return f"lowtide-{name}.jsonl"
