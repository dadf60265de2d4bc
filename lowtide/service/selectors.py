"""The selectors of `list`, and of every change of many jobs. Every door reads them here."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Annotated, TypedDict, get_type_hints

from lowtide.base.errors import UsageError, did_you_mean, quoted
from lowtide.base.names import check_name
from lowtide.base.units import parse_duration, parse_moment
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.query.records import NEEDS_PERSON, check_state
from lowtide.jobs.query.selection import Selection
from lowtide.service.caller import Caller, Forbidden
from lowtide.store import Store

_LONGEST_SEARCH = 1000


class Selectors(TypedDict, total=False):
    """A job must match all that are given. None stands for one that is not."""

    batch: Annotated[str | None, "Only the jobs of this batch."]
    provider: Annotated[str | None, "Only the jobs of this provider."]
    tenant: Annotated[str | None, "Only the jobs of this tenant."]
    handler: Annotated[str | None, "Only the jobs of this handler."]
    state: Annotated[str | None, "Only jobs in this state, or those of `needs_person`."]
    since: Annotated[
        str | datetime | timedelta | None, "Only jobs that changed state since, like 12h or 18:00."
    ]
    search: Annotated[str | None, "Only jobs with this in their id, key, title, summary or error."]


SELECTORS: dict[str, str] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Selectors, include_extras=True).items()
}


def check_selectors(store: Store, caller: Caller, given: Selectors) -> Selection:
    """A tenant selects among its own jobs."""
    for name in given.keys() - SELECTORS.keys():
        raise UsageError(f"There is no selector {name!r}. {did_you_mean(name, SELECTORS)}")
    if caller.tenant and given.get("tenant") not in (None, caller.tenant):
        raise Forbidden(f"This token sees only the jobs of tenant {caller.tenant}.")
    wanted = Selection(
        batch=_name(given.get("batch"), "batch"),
        provider=_name(given.get("provider"), "provider"),
        tenant=caller.tenant or _name(given.get("tenant"), "tenant"),
        handler=_name(given.get("handler"), "handler"),
        since=_since(store, given.get("since")),
        search=_search(given.get("search")),
    )
    check_state(state := given.get("state"), NEEDS_PERSON)
    return wanted if state is None else wanted.within(state)


def first_of_last_days(text: str, today: date) -> date | None:
    """Spending is kept by the day, so everywhere "7d" is today and the six days before it."""
    if not re.fullmatch(r"\s*[1-9][0-9]*\s*(d|days?|w|weeks?)\s*", text.lower()):
        return None
    return today - parse_duration(text) + timedelta(days=1)


def parse_since(text: str, zone: tzinfo, now: datetime) -> datetime:
    """A duration back from now, or a time. A time of day means its last occurrence."""
    if first := first_of_last_days(text, now.astimezone(zone).date()):
        return datetime.combine(first, time(), zone)
    with suppress(UsageError):
        if not re.fullmatch(r"20\d{6}", text.strip()):  # That is a day, and no count of seconds.
            return now - parse_duration(text)
    try:
        moment = parse_moment(text, zone, now)
    except UsageError:
        raise UsageError(
            f"{text!r:.80} is neither a duration nor a time. "
            'Write it like "12h", "18:00" or "2027-01-04 18:00".'
        ) from None
    if re.match(r"\s*\d\d?:", text):
        moment -= timedelta(days=1)
    if moment > now:
        raise UsageError(f"{text!r:.80} is still to come, so nothing has happened since.")
    return moment


def _name(given: str | None, what: str) -> str | None:
    return None if given is None else check_name(given, what)


def _since(store: Store, given: str | datetime | timedelta | None) -> datetime | None:
    if given is None:
        return None
    if not isinstance(given, str | datetime):
        return store.now() - parse_duration(given)
    zone = read_applied(store).policy_or_blank.zone
    return parse_since(given if isinstance(given, str) else given.isoformat(), zone, store.now())


def _search(given: str | None) -> str | None:
    # An empty one, as from a shell's unset variable, would match every job.
    if given is not None and not (isinstance(given, str) and 0 < len(given) <= _LONGEST_SEARCH):
        raise UsageError(f"Search for 1 to {_LONGEST_SEARCH} characters, not {quoted(given)}.")
    return given
