"""Scores a message without the meter, for a handler of the kind "function"."""

import os
from typing import Any

import httpx

from lowtide.base.errors import LowtideError
from lowtide.dispatcher.router.triage.llm import INSTRUCTIONS, parse_score
from lowtide.jobs.in_job.reporting import BadCredentials, OutOfCredit, RateLimited, report

_TIMEOUT_S = 120


def llm_score(text: str, *, model: str, criteria: str) -> dict[str, Any]:
    """Ask the model at $OPENAI_BASE_URL what `text` is worth.

    The address is no argument, or whoever may add a job could have the key sent anywhere.
    """
    turns = [
        {"role": "system", "content": INSTRUCTIONS.format(criteria=criteria)},
        {"role": "user", "content": text},
    ]
    response = _post({"model": model, "messages": turns})
    _raise_if_refused(response)
    try:
        completion = response.json()
        _report_usage(completion.get("usage") or {})
        content = completion["choices"][0]["message"]["content"]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LowtideError("the answer is no chat completion. Check OPENAI_BASE_URL.") from None
    if not (score := parse_score(content)):
        raise LowtideError(f"the model answered {content!r:.100}, which is no score from 0 to 1")
    return {"score": score.value, "reason": "".join(score.evidence)}


def _post(body: dict[str, Any]) -> httpx.Response:
    if not (base_url := os.environ.get("OPENAI_BASE_URL")):
        report(cost=0)
        raise LowtideError("OPENAI_BASE_URL is not set. List it in the handler's `env`.")
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    try:
        return httpx.post(
            f"{base_url.rstrip('/')}/chat/completions",
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT_S,
        )
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        report(cost=0)
        raise LowtideError(f"the endpoint was not reached: {error}") from None


def _raise_if_refused(response: httpx.Response) -> None:
    status, said = response.status_code, f"the endpoint answered HTTP {response.status_code}"
    if status == 402 or (status == 429 and "insufficient_quota" in response.text):
        raise OutOfCredit(said)
    if status == 429:
        raise RateLimited(said, retry_after=response.headers.get("retry-after"))
    if status == 401:
        raise BadCredentials(said)
    if not response.is_success:
        if not response.is_server_error:
            report(cost=0)
        raise LowtideError(f"{said}: {response.text:.200}")


def _report_usage(usage: dict[str, Any]) -> None:
    if "prompt_tokens" in usage:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        report(
            input_tokens=max(usage["prompt_tokens"] - cached, 0),
            cached_tokens=cached,
            output_tokens=usage.get("completion_tokens"),
        )
