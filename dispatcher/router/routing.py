"""The job for an accepted message."""

from collections.abc import Sequence
from typing import Any

from lowtide.base.loose_json import value_as_text
from lowtide.dispatcher.router.message import JOB_PREFIX, Message
from lowtide.dispatcher.router.settings import BaseChannel, Route
from lowtide.dispatcher.router.triage.phrases import PhraseList, fold, tokens_of
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.records import JobRecord

Turn = tuple[Message, JobRecord | None, Any]  # with its job and result, while those are kept

_LONGEST_EARLIER_TEXT = 8000


def job_for(message: Message, channel: BaseChannel, earlier: Sequence[Turn]) -> JobRequest:
    """Its id and key follow from the message's id, so asking twice makes one job."""
    route = next((route for route in channel.routes if _matches(route, message, channel)), Route())
    parts = [message.text, message.link, message.context, *_history(earlier)]
    return JobRequest(
        id=JOB_PREFIX + message.id,
        key=f"message:{message.id}",
        target=route.handler or channel.handler,
        tenant=route.tenant or channel.tenant,
        priority=channel.priority if route.priority is None else route.priority,
        args=["\n\n".join(filter(None, parts))],
        title=message.text.strip().partition("\n")[0],
        # The router holds follow-ups back itself. This covers `lowtide retry` of an earlier job.
        serial=f"thread:{message.channel}:{message.thread}",
        origin={
            "channel": message.channel,
            "message": message.id,
            "is_public": message.is_public,
            "reply_to": message.reply_to,
        },
    )


def _matches(route: Route, message: Message, channel: BaseChannel) -> bool:
    is_allowed = channel.is_among(message.sender, channel.senders)
    # A stranger's words must not choose the handler, the tenant or the priority.
    tokens = tokens_of(fold(message.text)) if is_allowed else []
    return (
        (not route.senders or channel.is_among(message.sender, route.senders))
        and (not route.places or channel.is_among(message.place, route.places))
        and (not route.words or any(PhraseList(route.words).find(tokens)))
        and route.addressed in (None, message.is_addressed and is_allowed)
    )


def _history(earlier: Sequence[Turn]) -> list[str]:
    parts = ["--- Earlier in this thread, oldest first ---"] if earlier else []
    for message, job, result in earlier:
        parts.append(f"Message:\n{shortened(message.text)}")
        if job and job.receipt:
            said = [job.receipt.error, result_text(result) or job.receipt.summary]
            parts.append("\n".join([f"Result ({job.state}):", *map(shortened, filter(None, said))]))
        else:
            parts.append("Its result is no longer kept.")
    return parts


def result_text(result: Any) -> str:
    return "" if result is None else value_as_text(result).strip()


def shortened(text: str, length: int = _LONGEST_EARLIER_TEXT) -> str:
    return text if len(text) <= length else f"{text[:length]}…"
