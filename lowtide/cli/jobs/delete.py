"""`lowtide delete`"""

from typing import Unpack

from lowtide.base.errors import LowtideError
from lowtide.base.text import count_of
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.jobs.control import DryRun, OneId, Yes, change_many
from lowtide.cli.jobs.options import with_selectors
from lowtide.cli.output import say
from lowtide.host.settings import load_settings
from lowtide.jobs.worker.eraser import erase_deleted
from lowtide.service.selectors import Selectors


@with_selectors
def delete(
    job_id: OneId = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
    **selectors: Unpack[Selectors],
) -> None:
    """Remove ended jobs, and every copy of their text. What they cost stays on the books."""
    service = open_service(settings := load_settings())
    deletion = service.changes.delete(selectors, job_id)
    change_many(deletion, "delete", "Deleted", dry_run, yes, as_json)
    if deletion.unended and not as_json:
        say(f"Left {count_of(deletion.unended, 'job')} not yet ended. Cancel first, or wait.")
    if deletion.needed and not as_json:
        say(
            f"Left {count_of(deletion.needed, 'job')} still needed: for a decision or a review, by "
            "a job that waits, or by a parent, child or reply that stays."
        )
    # No worker may be running here to do it.
    if not dry_run and (problems := erase_deleted(service.store, settings.home)):
        raise LowtideError("\n".join(problems))
