"""Runs a job that is one model call. It runs no code of the user's, so it needs no process."""

import json
import re
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from lowtide.base.text import one_line
from lowtide.jobs.meter.proxy.request import chat_limit_field
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.secrets import NO_SECRETS
from lowtide.jobs.policy.handlers import LlmHandler
from lowtide.jobs.process.launch import describe_timeout, not_started, text_as_result
from lowtide.jobs.process.output import EXCERPT_BYTES
from lowtide.jobs.running.job import Execution
from lowtide.jobs.running.reports import Reports

_FENCED = re.compile(r"\s*```(?:json)?\s*(.*?)```\s*", re.DOTALL)
_WHOLE = ("stop", "end_turn", "stop_sequence", None)


def run_llm(handler: LlmHandler, execution: Execution) -> Outcome:
    bill = execution.bill
    if not (bill and bill.addresses):
        return not_started(f"provider {execution.provider} has no `api` to call")
    match execution.args, execution.kwargs:
        case [str(prompt)], extra if prompt.strip() and extra.keys() <= {"system"}:
            system = [handler.system, str(extra.get("system", ""))]
        case _:
            return not_started("a model needs one text as its prompt, and no other arguments")
    if schema := handler.answer_schema:
        # Providers differ in what they enforce, so it is said in words too, and checked here.
        system.append(f"Answer with JSON alone, by this JSON schema: {json.dumps(schema)}")
    sdk, url = next(iter(bill.addresses.items()))
    path, body = _request(handler, sdk, "\n\n".join(filter(None, system)), prompt)
    try:
        outcome = _judge(handler, execution, *_post(url + path, bill.token, body, execution))
    except TimeoutError:
        outcome = Outcome("failed", error=describe_timeout(execution))
    except (OSError, HTTPException) as error:
        is_canceled = execution.cancellation.requested
        outcome = Outcome(
            "canceled" if is_canceled else "failed", error=f"the call broke off: {error}"
        )
    return Reports(execution, NO_SECRETS).apply_to(outcome)


def _request(handler: LlmHandler, sdk: str, system: str, prompt: str) -> tuple[str, dict[str, Any]]:
    turns = [{"role": "user", "content": prompt}]
    body: dict[str, Any] = {"model": handler.model, "messages": turns}
    if sdk == "anthropic":
        body |= {"max_tokens": handler.max_tokens} | ({"system": system} if system else {})
        return "/v1/messages", body | handler.parameters
    if system:
        turns.insert(0, {"role": "system", "content": system})
    body[field := chat_limit_field(handler.model)] = handler.max_tokens
    if (schema := handler.answer_schema) and schema.get("type") == "object":
        # Of the providers that speak this format, only OpenAI's own models surely take a schema.
        by_schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        is_openai = field == "max_completion_tokens"
        body["response_format"] = by_schema if is_openai else {"type": "json_object"}
    return "/chat/completions", body | handler.parameters


def _post(url: str, token: str, body: dict[str, Any], execution: Execution) -> tuple[int, bytes]:
    address = urlsplit(url)
    headers = {"x-api-key": token, "content-type": "application/json"}
    headers |= {"anthropic-version": "2023-06-01"} if url.endswith("/messages") else {}
    with closing(HTTPConnection(address.netloc, timeout=execution.timeout_s)) as connection:
        connection.connect()
        line = connection.sock

        def hang_up() -> None:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        with execution.cancellation.calling(hang_up):
            data = json.dumps(body, ensure_ascii=False).encode(errors="replace")
            connection.request("POST", address.path, data, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()


def _judge(handler: LlmHandler, execution: Execution, status: int, data: bytes) -> Outcome:
    said = data.decode(errors="replace")
    try:
        reply = json.loads(said)
        if status != 200:
            return Outcome("failed", error=f"HTTP {status}: {reply['error']['message']}")
        text, reason = _read_answer(reply)
    except (ValueError, LookupError, TypeError, AttributeError):
        return Outcome("failed", error=f"HTTP {status}, and no answer: {one_line(said)}")

    def failed(error: str) -> Outcome:
        execution.log.write(text.encode(errors="replace"))  # It is paid for, so it is kept.
        return Outcome("failed", output=text[:EXCERPT_BYTES], error=error)

    if reason in ("length", "max_tokens"):
        return failed(f"the answer was cut at {handler.max_tokens:,} tokens; raise `max_tokens`")
    if reason not in _WHOLE or not text.strip():
        return failed(f"the model gave no whole answer (it ended with {reason!r:.40})")
    if not handler.answer_schema:
        encoded = text.encode(errors="replace")
        return Outcome("succeeded", text_as_result(encoded, len(encoded)), text[:EXCERPT_BYTES])
    try:
        value = json.loads(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
        result = (
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode(errors="replace").decode()
        )
    except (ValueError, RecursionError) as error:
        return failed(f"the answer is not JSON: {error}")
    if misfit := _misfit(handler.answer_schema, value):
        return failed(f"the answer does not fit the schema: {misfit}")
    return Outcome("succeeded", result, result[:EXCERPT_BYTES])


def _read_answer(reply: dict[str, Any]) -> tuple[str, str | None]:
    if "choices" not in reply:
        texts = (block["text"] for block in reply["content"] if block["type"] == "text")
        return "".join(texts), reply["stop_reason"]
    choice = reply["choices"][0]
    if refusal := choice["message"].get("refusal"):
        return str(refusal), "refusal"
    return str(choice["message"]["content"] or ""), choice.get("finish_reason")


def _misfit(schema: dict[str, Any], value: Any) -> str | None:
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # With a registry of its own, it fetches no `$ref` from the network.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        error = exceptions.best_match(validator.iter_errors(value))
    except Unresolvable as unresolvable:
        return f"the schema refers to {unresolvable.ref}, which is not in it"
    return error and f"{error.json_path}: {error.message}"
