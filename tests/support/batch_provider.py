"""A provider on loopback with both Batch APIs, which keeps its own bill by its own arithmetic.

Its replies are whole enough for the real SDKs. An answer repeats its prompt, so a result that has
reached the wrong job shows.
"""

import itertools
import json
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from email import message_from_bytes
from urllib.parse import parse_qsl, urlsplit

from tests.support.loopback import DROP, LoopbackServer

KEY = "sk-the-batch-key-0123456789"
PRICE = "{ input = 3, output = 15 }"
NO_CREDIT = "Your credit balance is too low to access the API."


@dataclass
class Fate:
    """What becomes of the next batch."""

    share: float = 1  # of its calls that are answered; the others wait for a cancel
    expires: bool = False  # with that share answered
    after_s: float = 0  # before which nothing is answered
    create: str = ""  # "lost": it is made, without a reply; "dropped": neither; or a status
    cancel_polls: int = 0  # that find it still canceling
    late_polls: int = 0  # that find it ended, but without its files
    credit: int | None = None  # for so many calls


@dataclass
class Batch:
    id: str
    sdk: str
    calls: list  # of (custom id, body)
    fate: Fate
    created_at: float
    file_id: str | None = None
    state: str = "in_progress"
    failure: str = ""
    results: dict = field(default_factory=dict)  # custom id -> (status, reply)


def prompt_of(body):
    return body["messages"][-1]["content"]


def answer_to(prompt):
    return f"You said: {prompt}"


def tokens_of(prompt):
    return 10 + len(prompt) // 4, 20 + len(prompt) % 7


def standard_price(prompt):
    given, output = tokens_of(prompt)
    return Decimal(3 * given + 15 * output) / 10**6


class BatchProvider(LoopbackServer):
    def __init__(self, *, clock=time.time, host="127.0.0.1"):
        super().__init__(host)
        self.url, self.key, self.clock = f"http://{self.address}", KEY, clock
        self.script, self.usual = [], Fate()
        self.quota = None  # the calls that may be queued
        self.errors = {}  # prompt -> the (status, message) of its next tries in a batch
        self.is_down = False
        self.bill, self.paid, self.standard_calls = Decimal(0), Counter(), 0
        self.batches, self.files, self.created = {}, {}, []
        self._numbers, self._lock = itertools.count(), threading.RLock()
        self._random = random.Random(7)

    def api(self, sdk):
        return f'{{ {sdk} = "{self.url}{"/v1" * (sdk == "openai")}", key_env = "BATCH_KEY" }}'

    @property
    def kept(self):
        """Whatever still holds prompts or answers."""
        return [*self.files, *(b.id for b in self.batches.values() if b.sdk == "anthropic")]

    def read(self, raw):
        return raw

    def answer(self, method, path, headers, raw):
        given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        if given != self.key:
            return _error(401, f"Incorrect API key provided: {given}")
        if self.is_down:
            return _error(503, "Try again.")
        address = urlsplit(path)
        with self._lock:
            try:
                return self._route(method, address, headers, raw)
            except KeyError:
                return _error(404, "No such object.")

    def _route(self, method, address, headers, raw):
        query = dict(parse_qsl(address.query))
        match method, *address.path.removeprefix("/v1/").replace("messages/b", "b").split("/"):
            case ("POST", "chat", "completions") | ("POST", "messages"):
                self.standard_calls += 1
                sdk = "openai" if "chat" in address.path else "anthropic"
                return 200, self._serve(sdk, json.loads(raw), Decimal(1))
            case "POST", "files":
                return 200, self._upload(headers["content-type"], raw)
            case "GET", "files":
                return _page(list(map(self._show_file, self.files)), query)
            case "GET", "files", name, "content":
                return 200, self.files[name][1]
            case "DELETE", "files", name:
                del self.files[name]
                return 200, {"id": name, "object": "file", "deleted": True}
            case "POST", "batches":
                return self._create(json.loads(raw))
            case "GET", "batches":
                sdk = "anthropic" if "messages" in address.path else "openai"
                return _page([self._show(b) for b in self.batches.values() if b.sdk == sdk], query)
            case "GET", "batches", name:
                return 200, self._show(self.batches[name])
            case "POST", "batches", name, "cancel":
                if (batch := self.batches[name]).state == "in_progress":
                    batch.state = "cancelling"
                return 200, self._describe(batch)
            case "GET", "batches", name, "results":
                return 200, self._lines(self.batches[name], lambda status: True)
            case "DELETE", "batches", name:
                if self.batches[name].state in ("in_progress", "cancelling"):
                    return _error(400, "It has not ended.")
                del self.batches[name]
                return 200, {"id": name, "type": "message_batch_deleted"}
        return _error(404, "No such route.")

    def _serve(self, sdk, body, share):
        prompt = prompt_of(body)
        self.bill += standard_price(prompt) * share
        self.paid[prompt] += 1
        (given, output), text = tokens_of(prompt), answer_to(prompt)
        reply = {"id": f"reply-{next(self._numbers)}", "model": body["model"]}
        if sdk == "anthropic":
            usage = {"input_tokens": given, "output_tokens": output}
            usage["service_tier"] = "standard" if share == 1 else "batch"
            reply |= {"type": "message", "role": "assistant", "stop_reason": "end_turn"}
            return reply | {"content": [{"type": "text", "text": text}], "usage": usage}
        message = {"role": "assistant", "content": text}
        reply["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
        usage = {
            "prompt_tokens": given,
            "completion_tokens": output,
            "total_tokens": given + output,
        }
        return reply | {"object": "chat.completion", "service_tier": "default", "usage": usage}

    def _upload(self, content_type, raw):
        form = message_from_bytes(f"content-type: {content_type}\n\n".encode() + raw)
        part = next(part for part in form.get_payload() if part.get_filename())
        return self._show_file(self._keep(part.get_filename(), part.get_payload(decode=True)))

    def _keep(self, filename, content):
        self.files[name := f"file-{next(self._numbers)}"] = (filename, content)
        return name

    def _show_file(self, name):
        filename, content = self.files[name]
        shown = {"id": name, "object": "file", "filename": filename, "bytes": len(content)}
        return shown | {"purpose": "batch", "status": "processed", "created_at": int(self.clock())}

    def _create(self, asked):
        fate = self.script.pop(0) if self.script else self.usual
        if fate.create not in ("", "lost"):
            return DROP if fate.create == "dropped" else _error(int(fate.create), "No batch.")
        if file_id := asked.get("input_file_id"):
            lines = map(json.loads, self.files[file_id][1].splitlines())
            sdk, calls = "openai", [(line["custom_id"], line["body"]) for line in lines]
        else:
            sdk, calls = "anthropic", [(it["custom_id"], it["params"]) for it in asked["requests"]]
        batch = Batch(f"batch_{next(self._numbers)}", sdk, calls, fate, self.clock(), file_id)
        queued = sum(len(b.calls) for b in self.batches.values() if b.state == "in_progress")
        if self.quota is not None and queued + len(calls) > self.quota:
            if sdk == "anthropic":
                return _error(429, "Too many requests are queued.")
            batch.state, batch.failure = "failed", "token_limit_exceeded"
        self.batches[batch.id] = batch
        self.created.append(batch)
        self._work(batch, may_end=False)
        return DROP if fate.create == "lost" else (200, self._describe(batch))

    def _work(self, batch, *, may_end=True):
        fate = batch.fate
        if batch.state == "cancelling":
            batch.fate = Fate(**vars(fate) | {"cancel_polls": fate.cancel_polls - 1})
            batch.state = "cancelling" if fate.cancel_polls > 0 else "cancelled"
        if batch.state != "in_progress" or self.clock() < batch.created_at + fate.after_s:
            return
        done = len(batch.results)
        for place in range(done, int(len(batch.calls) * fate.share)):
            custom_id, body = batch.calls[place]
            if fate.credit is not None and place >= fate.credit:
                batch.results[custom_id] = _error(400, NO_CREDIT)
            elif errors := self.errors.get(str(prompt_of(body))):
                batch.results[custom_id] = _error(*errors.pop(0))
            else:
                batch.results[custom_id] = 200, self._serve(batch.sdk, body, Decimal("0.5"))
        if may_end and (fate.share == 1 or fate.expires):
            batch.state = "expired" if fate.expires else "completed"

    def _lines(self, batch, is_wanted):
        lines = []
        for custom_id, _ in batch.calls:
            status, reply = batch.results.get(custom_id, (None, None))
            if batch.sdk == "anthropic":
                kinds = {200: "succeeded", None: "expired" if batch.fate.expires else "canceled"}
                result = {"type": kinds.get(status, "errored")}
                result |= {"message" if status == 200 else "error": reply} if status else {}
                line = {"result": result}
            elif status:
                line = {"response": {"status_code": status, "body": reply}, "error": None}
            elif batch.state == "expired":
                line = {"response": None, "error": {"code": "batch_expired", "message": "Late."}}
            else:
                continue
            if is_wanted(status):
                lines.append(json.dumps(line | {"custom_id": custom_id}).encode() + b"\n")
        self._random.shuffle(lines)
        return b"".join(lines)

    def _show(self, batch):
        self._work(batch)
        return self._describe(batch)

    def _describe(self, batch):
        has_ended = batch.state not in ("in_progress", "cancelling")
        has_files = has_ended and batch.fate.late_polls <= 0
        if has_ended and not has_files:
            batch.fate = Fate(**vars(batch.fate) | {"late_polls": batch.fate.late_polls - 1})
        answered = sum(status == 200 for status, _ in batch.results.values())
        failed, total = len(batch.results) - answered, len(batch.calls)
        if batch.sdk == "anthropic":
            counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
            rest = {"expired" if batch.fate.expires else "canceled": total - answered - failed}
            counts |= rest | {"succeeded": answered, "errored": failed} if has_ended else {}
            counts["processing"] = 0 if has_ended else total
            states = {"in_progress": "in_progress", "cancelling": "canceling"}
            results_url = f"{self.url}/v1/messages/batches/{batch.id}/results"
            return {
                "id": batch.id,
                "type": "message_batch",
                "processing_status": states.get(batch.state, "ended"),
                "request_counts": counts,
                "created_at": datetime.fromtimestamp(batch.created_at, UTC).isoformat(),
                "results_url": results_url if has_files else None,
            }
        if has_files and not hasattr(batch, "outputs"):
            both = (
                self._lines(batch, lambda it: it == 200),
                self._lines(batch, lambda it: it != 200),
            )
            batch.outputs = [self._keep("results.jsonl", it) if it else None for it in both]
        output, errors = getattr(batch, "outputs", [None, None])
        failure = {"data": [{"code": batch.failure, "message": "Enqueued token limit reached."}]}
        return {
            "id": batch.id,
            "object": "batch",
            "status": batch.state,
            "input_file_id": batch.file_id,
            "output_file_id": output,
            "error_file_id": errors,
            "errors": failure if batch.failure else None,
            "request_counts": {"total": total, "completed": answered, "failed": failed},
            "created_at": int(batch.created_at),
        }


def _error(status, message):
    kind = {500: "api_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def _page(oldest_first, query):
    """Its pages are short, so that a client must follow them."""
    items, after = oldest_first[::-1], query.get("after") or query.get("after_id")
    start = [item["id"] for item in items].index(after) + 1 if after else 0
    page = items[start : start + 3]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
    return 200, {"object": "list", "data": page, "has_more": start + 3 < len(items)} | ends
