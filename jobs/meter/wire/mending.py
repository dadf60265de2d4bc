"""Sending a call in another way, after its provider has refused it unbilled."""

import re

from lowtide.admission.usage import FLEX
from lowtide.jobs.meter.wire.refusals import is_about_limit
from lowtide.jobs.meter.wire.reply import Reply
from lowtide.jobs.meter.wire.request import ModelRequest, Sending

_LOWEST_OWN_LIMIT = 4096
_ABOUT_FLEX = re.compile(rb"service.tier|flex", re.I)
_NO_SUCH_FIELD = re.compile(rb"unsupported|not supported|unrecognized|unknown|extra_forbid", re.I)


def mend(request: ModelRequest, sent: Sending, refusal: Reply) -> Sending | None:
    """None if nothing that the meter may change is the cause. No change raises the call's bound."""
    if refusal.status in (400, 422):
        if sent.is_flex and _ABOUT_FLEX.search(refusal.body):  # Only some models have it.
            return sent._replace(is_flex=False, refused=sent.refused | {FLEX})
        if named := {name for name in request.wishes(sent) if name.encode() in refusal.body}:
            return sent._replace(refused=sent.refused | named)
        if not sent.is_switched and (field := _other_limit_field(request, sent, refusal.body)):
            return sent._replace(limit_field=field, is_switched=True)
    is_own_limit = request.limit is None and (sent.limit or 0) > _LOWEST_OWN_LIMIT
    if sent.limit and is_own_limit and is_about_limit(refusal):
        return sent._replace(limit=_lower(sent.limit, sent, refusal.body), is_lowered=True)
    return None


def _other_limit_field(request: ModelRequest, sent: Sending, error: bytes) -> str | None:
    used = request.limits_sent(sent)
    if not (_NO_SUCH_FIELD.search(error) and any(name.encode() in error for name in used)):
        return None
    # The error may name both fields: the one that it refuses, and the one that it wants.
    return next((name for name in request.limit_fields if list(used) != [name]), None)


def _lower(limit: int, sent: Sending, error: bytes) -> int:
    """No API says how much a model can write, but the error often does."""
    numbers = [] if sent.is_lowered else map(int, re.findall(rb"\b\d{4,6}\b", error))
    named = [number for number in numbers if _LOWEST_OWN_LIMIT <= number < limit]
    return max(named, default=max(_LOWEST_OWN_LIMIT, limit // 2))
