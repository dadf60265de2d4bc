"""A function that makes several calls in turn, and writes each run's story to the ledger."""

import json
import os
import secrets
import signal
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from mock_calls import write

import lowtide

# What the meter's refusal is about, by its words. Any other is a hold.
_CAUSES = {"provider batch": "batch", "budget": "budget", "broke off": "cut", "is over": "over"}


def converse(name: str, steps: int, mishap: str = "", mishap_at: int = 0) -> list[str]:
    """In its first attempt it may fail by itself, or die, once it has had a certain answer."""
    job, run, answers = lowtide.current_job(), secrets.token_hex(6), []
    try:
        api, path = job.api.openai, "/chat/completions"
    except lowtide.LowtideError:
        api, path = job.api.anthropic, "/v1/messages"
    address = urlsplit(api["base_url"])

    def note(event: str, detail: str = "") -> None:
        write("ledger", f"{event} {name} {job.attempt} {time.time()} {run} {detail}")

    note("start", address.path.split("/")[1])
    for step in range(steps):
        body = {"model": "m", "max_tokens": 64, "messages": [{"content": f"{name} {step}"}]}
        headers = {"x-api-key": api["api_key"], "x-run": run}
        try:
            with closing(HTTPConnection(address.netloc)) as connection:
                connection.request("POST", address.path + path, json.dumps(body), headers)
                reply = connection.getresponse()
                said = reply.read().decode()
        except (OSError, HTTPException):
            note("refused", "cut")
            raise
        if reply.status != 200:
            note("refused", next((_CAUSES[words] for words in _CAUSES if words in said), "hold"))
            raise RuntimeError(said)
        match json.loads(said):
            case {"choices": [{"message": {"content": answer}}]} | {"content": [{"text": answer}]}:
                answers.append(answer)
        note("got", answer)
        if step == mishap_at and job.attempt == 1:
            if mishap == "fails":
                note("fail", answer)
                raise ValueError(f"it cannot use {answer}.")
            if mishap == "dies" and "LOWTIDE_ATTEMPT" in os.environ:  # and so is no thread
                note("died")
                os.kill(os.getpid(), signal.SIGKILL)
    note("done")
    return answers
