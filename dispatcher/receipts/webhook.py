"""Outcomes as signed JSON, for programs. It follows the Standard Webhooks specification."""

import base64
import hmac
import json
import logging
import os
import secrets
import time
from datetime import UTC, datetime
from typing import Any

from lowtide.base.errors import UsageError
from lowtide.base.text import digest
from lowtide.dispatcher.receipts import wording
from lowtide.dispatcher.receipts.delivery import TIMEOUT_S, DeliveryError, Message
from lowtide.dispatcher.receipts.settings import VARIABLE, WebhookSettings, fill_in
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.query.events import Ended, Event
from lowtide.jobs.query.records import NoSuchJob, fetch_with_result
from lowtide.store import Store

# A message keeps its job (jobs/records/keeping), but RQ's own settings end a stock job's record. So
# it has a copy of its result, unless a receiver that is down could so double what Redis holds.
LONGEST_COPIED_RESULT = 16 * 1024
_FEWEST_KEY_BYTES = 16
_ADVICE = {
    3: "Redirects are not followed, so give the final URL.",
    4: "Check the URL, and that it has the same secret.",
    5: "See its own log.",
}


class Endpoint:
    """Signs and posts. Raises UsageError if it cannot work. No message quotes its URL or secret."""

    def __init__(self, settings: WebhookSettings) -> None:
        import httpx

        logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs each URL.
        # Named after what the settings say, so that mending a variable keeps what is undelivered.
        variable = VARIABLE.fullmatch(settings.url)
        self.name = f"webhook:{variable[1] if variable else digest(settings.url)[:6]}"
        try:
            self._url = httpx.URL(fill_in(settings.url, "webhook"))
        except httpx.InvalidURL:
            self._url = httpx.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise UsageError(
                f"receipts.webhook: the URL of {self.name} is not valid. "
                "Write it like https://HOST/PATH."
            )
        self._keys = _read_keys(settings.secret_env)
        self._tls = httpx.create_ssl_context()  # Making one takes longer than a request.

    def post(self, message_id: str, payload: dict[str, Any], headers: dict[str, str]) -> None:
        import httpx

        body = json.dumps(payload, separators=(",", ":")).encode()
        # Each try is signed anew, since a receiver refuses an old timestamp as a replay.
        timestamp = str(int(time.time()))
        signed = f"{message_id}.{timestamp}.".encode() + body
        signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self._keys)
        headers = headers | {
            "content-type": "application/json",
            "user-agent": "lowtide",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{signature.decode()}" for signature in signatures),
        }
        try:
            # As a stream, so that the answer's body is never read, however long it is.
            with httpx.stream(
                "POST",
                self._url,
                content=body,
                headers=headers,
                verify=self._tls,
                timeout=TIMEOUT_S,
            ) as answer:
                status = answer.status_code
        except httpx.HTTPError as error:
            raise DeliveryError(f"The webhook was not reached ({type(error).__name__}).") from None
        if status // 100 != 2:
            advice = _ADVICE.get(status // 100, _ADVICE[5])
            raise DeliveryError(f"The webhook answered HTTP {status}. {advice}")

    def send_test(self) -> None:
        self.post(f"msg_{secrets.token_hex(8)}", _payload("test", datetime.now(UTC), {}), {})


class WebhookDestination:
    def __init__(self, settings: WebhookSettings, store: Store) -> None:
        self._settings, self._store = settings, store
        self._endpoint = Endpoint(settings)
        self.name = self._endpoint.name

    def ready(self) -> bool:
        return True

    def compose(self, event: Event) -> Message | None:
        if not isinstance(event, Ended) or wording.is_quiet(event) or not self._is_wanted(event):
            return None
        receipt = event.receipt
        data = _describe(receipt)
        if receipt.state == "succeeded":
            found = self._read_result(receipt.job_id)
            if len(json.dumps(found)) <= LONGEST_COPIED_RESULT:
                data |= found
        else:
            data |= {"result": None, "has_result": False}
        return {
            # The id may hold no dot, since dots separate the parts of what is signed.
            "id": f"msg_{receipt.job_id}_{event.id}".replace(".", "_"),
            "payload": _payload(f"job.{receipt.state}", event.at, data),
            "headers": {"traceparent": receipt.traceparent} if receipt.traceparent else {},
        }

    def send(self, message: Message) -> None:
        if "result" not in (data := message["payload"]["data"]):
            data |= self._read_result(data["id"])
        self._endpoint.post(message["id"], message["payload"], message["headers"])

    def _is_wanted(self, event: Ended) -> bool:
        wanted, receipt = self._settings, event.receipt
        return (
            (not wanted.handlers or receipt.handler in wanted.handlers)
            and (not wanted.tenants or receipt.tenant in wanted.tenants)
            and (not wanted.states or receipt.state in wanted.states)
        )

    def _read_result(self, job_id: str) -> dict[str, Any]:
        try:
            job, result = fetch_with_result(self._store, job_id)
        except NoSuchJob:
            return {"result": None, "has_result": False}
        return {"result": result, "has_result": job.state == "succeeded" and not job.unstored}


def _describe(receipt: Receipt) -> dict[str, Any]:
    """The fields have the names and the forms that they have in the API."""
    return {
        "id": receipt.job_id,
        "key": receipt.key,
        "tenant": receipt.tenant,
        "batch": receipt.batch,
        "state": receipt.state,
        "title": receipt.title,
        "handler": receipt.handler,
        "provider": receipt.provider,
        "attempts": receipt.attempts,
        "summary": receipt.summary or receipt.error,
        "error": receipt.error or None,
        "needs_person": receipt.needs_person,
        "corrects": receipt.corrects,
        "cost": None if receipt.cost is None else float(receipt.cost),
        "cost_basis": receipt.cost_basis,
        "tokens": receipt.tokens,
        "metadata": receipt.metadata,
    }


def _payload(kind: str, at: datetime, data: dict[str, Any]) -> dict[str, Any]:
    timestamp = at.astimezone(UTC).isoformat(timespec="milliseconds")
    return {"type": kind, "timestamp": timestamp, "data": data}


def _read_keys(variable: str) -> list[bytes]:
    """The variable holds several secrets while one is being replaced."""
    written = os.environ.get(variable, "").split()
    try:
        encoded = [secret.removeprefix("whsec_").rstrip("=") for secret in written]
        keys = [base64.b64decode(text + "=" * (-len(text) % 4), validate=True) for text in encoded]
    except ValueError:
        keys = []
    if keys and all(len(key) >= _FEWEST_KEY_BYTES for key in keys):
        return keys
    problem = f"is not {_FEWEST_KEY_BYTES} or more bytes in base64" if written else "is not set"
    raise UsageError(
        f"receipts.webhook: the secret in ${variable} {problem}. "
        'Make one with: echo "whsec_$(openssl rand -base64 32)"'
    )
