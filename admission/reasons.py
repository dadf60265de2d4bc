"""A rule's refusal in words: what holds a job, until when, and what clears it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from lowtide.admission.scope import Scope
from lowtide.base.text import one_line
from lowtide.base.units import after_wait, format_money, from_micros

POLICY_PROBLEMS = {
    "missing": "no policy has been applied to this Redis",
    "unreadable": "the policy in Redis is damaged",
    "unknown_version": "the policy was applied by another version of lowtide",
    "table_ended": "the peak table does not cover the present",
}
APPLY = "lowtide apply"

Blocker = Mapping[str, Any]


@dataclass(frozen=True)
class Reason:
    code: str
    detail: str
    until: datetime | None = None  # None if it has no known end
    fix: str | None = None  # the command that clears it, if one does
    scope: str | None = None


def explain(blocker: Blocker, now_ms: int) -> Reason:
    scope = Scope.parse(blocker.get("scope", "job"))
    words = CODES[blocker["code"]].words
    detail, fix = words(blocker, scope) if words else ("", None)
    until = after_wait(now_ms, blocker["wait_us"]) if "wait_us" in blocker else None
    return Reason(blocker["code"], detail, until, fix, blocker.get("scope"))


def by_weight(reason: Reason) -> int:
    return WEIGHTS[reason.code]


_Words = tuple[str, str | None]


def _paused(blocker: Blocker, scope: Scope) -> _Words:
    by = "from outside" if blocker.get("by", "external") == "external" else f"by {blocker['by']}"
    reason = f": {blocker['reason']}" if blocker["reason"] else ""
    return f"{scope.label} was paused {by}{reason}", scope.resume_command


def _no_policy(blocker: Blocker, scope: Scope) -> _Words:
    if blocker["cause"] == "cannot_track":
        return f"the applied policy has no {scope.label} that can poll, so it is not polled", APPLY
    if blocker["cause"] == "damaged_tenant":
        mend = f"lowtide tenant set {scope.name}"
        return f"the limits of {scope.label} are damaged; give them again with `{mend}`", mend
    problem = POLICY_PROBLEMS.get(blocker["cause"], f"{scope.label} is not in the applied policy")
    return f"{problem}, so nothing may start; run `{APPLY}`", APPLY


def _delayed(blocker: Blocker, _: Scope) -> _Words:
    if error := blocker.get("error"):
        return f"it waits to try again: {one_line(error, 200)}", None
    causes = {
        "deferred": "it waits for the jobs that it depends on",
        "scheduled": "it is due, and waits for RQ's scheduler",
        "rate_limited": "it waits for a place under its RQ rate limit",
    }
    return causes.get(blocker.get("cause", ""), "it is not due yet"), None


def _dependency(blocker: Blocker, _: Scope) -> _Words:
    jobs, count = list(blocker["jobs"]), blocker["count"]
    named = ", ".join(f"{job['id']} ({job['state']})" for job in jobs)
    more = f" and {count - len(jobs):,} more" if count > len(jobs) else ""
    whom = "its children" if blocker["cause"] == "children" else "other jobs"
    detail = f"it waits for {whom}{named and ': '}{named}{more}"
    for job in jobs:
        if job["state"] in ("failed", "expired"):
            return (
                f"{detail}; retry those that did not succeed, resolve them as succeeded to go "
                "on without their results, or cancel this job",
                f"lowtide retry {job['id']}",
            )
        if job["state"] == "unknown":
            return detail, f"lowtide resolve {job['id']}"
        if job["state"] == "gone":
            return f"{detail}; one is no longer kept, so cancel this job", None
    return detail, None


def _host(blocker: Blocker, _: Scope) -> _Words:
    hours = blocker["hours_left"]
    detail = f"its session is on host {blocker['host']}, where no worker runs"
    return f"{detail}; it needs a person if none comes in about {hours} h", "lowtide worker"


def _hold(blocker: Blocker, scope: Scope) -> _Words:
    cause = blocker["cause"].replace("_", " ")
    if blocker["cause"] == "repeated_error":
        cause = "three jobs in a row failed alike, before any work"
    said = (blocker.get("reason") or "").removeprefix(f"{cause}: ")
    reason = f" ({said})" if said not in ("", cause) else ""
    return f"{scope.label} is on hold: {cause}{reason}", scope.resume_command


def _breaker(blocker: Blocker, scope: Scope) -> _Words:
    detail = f"the breaker of {scope.label} is open, since too many jobs failed"
    if probe := blocker.get("probe"):
        detail += f"; job {probe} is probing it"
    return detail, scope.resume_command


def _next_job(blocker: Blocker) -> str:
    return f"job {blocker['ahead']}, which goes first," if "ahead" in blocker else "the next job"


def cap_in_words(blocker: Blocker) -> str:
    scope, period = Scope.parse(blocker.get("scope", "job")), blocker.get("period")
    if scope.kind == "family":
        return f"the max_cost of job {scope.name} with its children"
    if scope.kind == "batch":
        return f"the budget of {scope.label}"
    return f"the {period} budget of {scope.label}" if period else "the job's max_cost"


def _budget(blocker: Blocker, scope: Scope) -> _Words:
    limit, spent, reserved, needed = (
        format_money(from_micros(blocker.get(name, 0)))
        for name in ("limit", "spent", "reserved", "needed")
    )
    budget = cap_in_words(blocker)
    if blocker["cause"] == "no_price":
        return f"a call that has no price cannot be kept within {budget}", APPLY
    if blocker["cause"] == "lowered":
        return f"its output was limited to {blocker['tokens']:,} tokens for {budget}, {limit}", None
    if blocker["cause"] in ("call", "in_flight"):
        waits = ", so it waits for the calls in flight" if blocker["cause"] == "in_flight" else ""
        waits += f" ({blocker['hint']})" if "hint" in blocker else ""
        taken = f"{spent} is spent" + (f" and {reserved} reserved" if blocker["reserved"] else "")
        return f"{budget} is {limit}, of which {taken}; a call may cost {needed}{waits}", None
    whose = f" of job {blocker['ahead']}, which goes first" if "ahead" in blocker else ""
    if blocker["cause"] == "no_estimate":
        return f"{budget} needs an estimate{whose}; set the provider's `default_cost`", APPLY
    if blocker["cause"] == "never_fits":
        return f"{budget} is {limit}, less than the estimate of {needed}{whose}; raise it", APPLY
    detail = (
        f"{budget} is {limit}, of which {spent} is spent and {reserved} reserved; "
        f"{_next_job(blocker)} needs {needed}"
    )
    if blocker["cause"] == "reserved":
        return f"{detail}, so it waits for those under way", None
    return detail, f"lowtide batch {scope.name} --budget AMOUNT" if scope.kind == "batch" else None


def _peak(blocker: Blocker, scope: Scope) -> _Words:
    if blocker["cause"] == "margin":
        return f"a peak of {scope.label} is about to begin", None
    return f"{scope.label} is in its peak hours", None


def _concurrency(blocker: Blocker, scope: Scope) -> _Words:
    if scope.kind != "lock":
        return f"{scope.label} is at its limit of {blocker['limit']} at once", None
    holder = f" ({blocker['holder']})" if "holder" in blocker else ""
    if scope.name.startswith("serial:"):
        return f"an earlier job from the same list or thread is running{holder}", None
    return f"another job is using its workspace{holder}", None


def _review(blocker: Blocker, scope: Scope) -> _Words:
    handler, waiting = scope.name.removeprefix("review:"), blocker["unreviewed"]
    detail = f"handler {handler} is at its max_unreviewed: {waiting} to review"
    detail += f", and {blocker['running']} being worked on" if blocker["running"] else ""
    job = blocker.get("branch", "").rpartition("/")[2]
    return detail, f"lowtide keep|drop {job}" if job else None


def _tokens(blocker: Blocker, scope: Scope) -> _Words:
    if blocker.get("cause") == "calls":
        allows = f"{scope.label} allows {blocker['limit']:,} tokens a minute"
        return f"{allows}, and a call needs about {blocker['needed']:,}", None
    allows = f"{scope.label} allows {blocker['limit'] * 60:,.0f} tokens a minute"
    if not blocker["needed"]:
        # A debt that is paid off within the minute is ordinary pacing, and needs nobody.
        fix = scope.resume_command if blocker.get("wait_us", 0) > 60_000_000 else None
        return f"{allows}, and earlier jobs have used more", fix
    return f"{allows}, and {_next_job(blocker)} needs {blocker['needed']:,}", None


def _rate(blocker: Blocker, scope: Scope) -> _Words:
    if blocker.get("cause") == "unstated":
        return (
            f"{scope.label} has yet to answer a first call, and so to state its rate limits",
            None,
        )
    if blocker.get("cause") == "stated":
        return (
            f"{scope.label} says that its limit of {blocker['limit']:,} {blocker['of']} is used up",
            None,
        )
    if blocker.get("cause") == "calls":
        return f"{scope.label} allows {blocker['limit']:,} calls a minute", None
    return f"{scope.label} allows {blocker['limit']:g} launches a second", None


def _provider_batch(blocker: Blocker, _: Scope) -> _Words:
    return blocker.get("where", "it is being gathered into a provider batch"), None


@dataclass(frozen=True)
class Code:
    words: Callable[[Blocker, Scope], _Words] | None  # None where no script gives the code
    for_tenants: str  # the full words name people, hosts, budgets and other tenants' jobs
    tone: str = ""  # its colour on the page
    is_runnable: bool = False  # the job could run if the fleet had room; others wait on purpose
    is_liftable: bool = False  # by `resume`


# Most telling first: a job is counted under the first that applies.
CODES = {
    "paused": Code(_paused, "an operator has paused its work", "warn", is_liftable=True),
    "no_policy": Code(_no_policy, "the service is not set up to run it", "bad"),
    "delayed": Code(_delayed, "it is not due yet"),
    "dependency": Code(_dependency, "it waits for other jobs"),
    "hold": Code(_hold, "its provider is turning jobs away", "warn", is_liftable=True),
    "breaker": Code(_breaker, "too many jobs of its provider have failed", "bad", is_liftable=True),
    "budget": Code(_budget, "a budget has no room for it", "warn"),
    "review": Code(_review, "earlier work waits for a review", "warn"),
    "peak": Code(_peak, "it waits for its provider's cheap hours", "calm"),
    "provider_batch": Code(_provider_batch, "it waits for its provider's answer", "calm"),
    "no_worker": Code(None, "no worker serves it at present", "bad", is_runnable=True),
    "host": Code(_host, "its workers cannot start it at present", "bad", is_runnable=True),
    "concurrency": Code(_concurrency, "as many jobs are running as may", is_runnable=True),
    "tokens": Code(_tokens, "its provider's limit on tokens is reached", is_runnable=True),
    "rate": Code(_rate, "its provider's rate limit is reached", is_runnable=True),
    "behind": Code(None, "other jobs are ahead of it", is_runnable=True),
}
WEIGHTS = {code: place for place, code in enumerate(CODES)}
RUNNABLE = frozenset(name for name, code in CODES.items() if code.is_runnable)
LIFTABLE = frozenset(name for name, code in CODES.items() if code.is_liftable)
