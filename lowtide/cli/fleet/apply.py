"""`lowtide apply`"""

from typing import Annotated

import typer

from lowtide.base.errors import UsageError
from lowtide.base.text import count_of
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.output import complain, print_json, say
from lowtide.dispatcher.schedules.state import remove_other_schedules
from lowtide.host.edits import mark_applied
from lowtide.host.given import FILE_NAME
from lowtide.host.settings import load_settings
from lowtide.service.applying import apply_policy


def apply(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the changes.")] = False,
    as_json: AsJson = False,
) -> None:
    """Publish the limits and handlers to every worker, showing what changes."""
    settings = load_settings()
    service = open_service(settings)
    if settings.would_erase(service.fleet.policy()):
        raise UsageError(
            f"There is no {FILE_NAME} here, and applying nothing would lift every limit. "
            "Run this beside the file, or name it with --config."
        )

    changes, warnings = apply_policy(
        service, settings.web if settings.path else None, dry_run=dry_run
    )
    if settings.path and not dry_run:
        remove_other_schedules(service.store, settings.dispatcher.schedules)
    is_new_text = settings.path and not dry_run and mark_applied(service.store, settings.path)
    for warning in warnings:
        complain(f"Warning: {warning}")
    if as_json:
        print_json({"changes": changes, "applied": not dry_run, "warnings": warnings})
    elif changes:
        say("\n".join(changes))
        say(f"{'Would apply' if dry_run else 'Applied'} {count_of(len(changes), 'change')}.")
    else:
        say("No changes.")
    if is_new_text and (settings.dispatcher.sources or settings.dispatcher.schedules):
        complain(
            "A dispatcher that runs on this file takes up its sources and schedules now. "
            "Changes to [receipts], [router], [triage] and `listen` take a restart."
        )
