"""`lowtide reply`"""

from typing import Annotated

import typer

from lowtide.cli.context import AsJson, JobId, open_service
from lowtide.cli.jobs.text_argument import text_of
from lowtide.cli.jobs.waiting import follow


def reply(
    job_id: JobId,
    text: Annotated[str, typer.Argument(help="Your answer or correction; - is stdin.")],
    key: Annotated[
        str | None, typer.Option(help="Sending the same key again adds nothing.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and print the result.")] = False,
    as_json: AsJson = False,
) -> None:
    """Go on in an ended agent job's session and workspace, as a new job."""
    service = open_service()
    job = service.jobs.reply(job_id, text_of(text), key=key)
    follow(service, job, wait=wait, as_json=as_json)
