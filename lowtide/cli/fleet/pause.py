"""`lowtide pause`, `resume` and `audit`"""

from typing import Annotated

import typer

from lowtide.admission.scope import Scope
from lowtide.base.text import count_of, first_few
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.output import complain, print_json, render, say, table, when
from lowtide.service.views import plain

Provider = Annotated[str | None, typer.Argument(help="A provider; by default, everything.")]
Account = Annotated[str | None, typer.Option(help="Only this account of the provider.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant, across providers.")]

_LIFTED = {
    "debt": "forgave its debt of tokens",
    "pause": "lifted the pause",
    "hold": "lifted the hold",
    "breaker": "closed the breaker",
}


def pause(
    provider: Provider = None,
    account: Account = None,
    tenant: Tenant = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="End by itself after this.")
    ] = None,
    reason: Annotated[str, typer.Option(help="What `why` and `status` will say.")] = "",
    as_json: AsJson = False,
) -> None:
    """Start nothing more. Running jobs finish, and new ones are still accepted."""
    scope, service = Scope.of(provider, account, tenant), open_service()
    paused = service.fleet.pause(scope, reason, duration)
    if as_json:
        print_json(plain(paused))
    elif paused.until:
        say(f"Paused {scope.label} until {when(paused.until, service.store.now())}.")
    else:
        say(f"Paused {scope.label} until `{scope.resume_command}`.")


def resume(
    provider: Provider = None,
    account: Account = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Lift a pause, a provider's hold or debt of tokens, or an open breaker."""
    scope, service = Scope.of(provider, account, tenant), open_service()
    resumed = service.fleet.resume(scope)
    if as_json:
        print_json(plain(resumed))
    elif resumed.lifted:
        released = count_of(sum(resumed.released.values()), "waiting job")
        done = " and ".join(_LIFTED[what] for what in resumed.lifted)
        say(f"Resumed {scope.label}: {done}, which releases {released}.")
    else:
        say(f"Nothing to resume: there is no pause on {scope.label} as such.")
    if resumed.still_held:
        held = count_of(resumed.still_held, "job")
        complain(f"Something else still holds {held}. See `lowtide status`.")
    for name in resumed.unlimited:
        complain(
            f"Warning: provider {name} has no QPS limit, so nothing paces its "
            f"{count_of(resumed.released[name], 'job')}."
        )
    for other in resumed.still_paused:
        complain(f"Still paused: {other.label}. Lift that with `{other.resume_command}`.")
    pauses = service.fleet.status()[0].pauses
    others = [p.scope.label for p in pauses if p.scope not in resumed.still_paused]
    if others:
        complain(f"Paused apart from this: {first_few(others, 1)}. See `lowtide status`.")


def audit(
    limit: Annotated[int, typer.Option(min=1, help="How many of the latest entries.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List pauses, resumes, holds, breaker moves, decisions about jobs and policy changes."""
    entries = open_service().fleet.audit(limit)
    if as_json:
        print_json(plain(entries))
    elif entries:
        rows = [
            [f"{e.at.astimezone():%Y-%m-%d %H:%M:%S}", e.action, e.scope, e.by, e.reason]
            for e in entries
        ]
        render(table(["WHEN", "WHAT", "SCOPE", "WHO", "WHY"], rows))
    else:
        say("Nothing has been recorded.")
