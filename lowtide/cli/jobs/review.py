"""`lowtide diff`, `keep` and `drop`"""

import sys
from typing import Annotated

import typer

from lowtide.cli.context import AsJson, JobId, open_service
from lowtide.cli.output import harmless, print_json, say
from lowtide.service.views import plain

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def diff(
    job_id: JobId,
    stat: Annotated[bool, typer.Option("--stat", help="Only a line for each file.")] = False,
) -> None:
    """Show what a job changed in its repository."""
    patch = open_service().review.diff(job_id, stat=stat)
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(patch)
        return
    # A carriage return would let one line of the change hide another.
    text = patch.decode(errors="replace").replace("\r\n", "\n").replace("\r", "^M")
    for line in harmless(text).removesuffix("\n").split("\n"):
        typer.secho(line, fg=_COLOURS.get(line[:1]), bold=line.startswith("diff "))


def keep(job_id: JobId, as_json: AsJson = False) -> None:
    """Merge a job's branch into its base, or change nothing and say why."""
    kept = open_service().review.keep(job_id)
    if as_json:
        print_json(plain(kept))
    elif kept.review == "dropped":
        say(f"Job {kept.id} changed nothing, so its branch is dropped.")
    else:
        say(f"Kept job {kept.id} on {kept.base}: {kept.diffstat or 'it had nothing new'}.")


def drop(
    job_id: JobId,
    force: Annotated[
        bool, typer.Option("--force", help="Even if its worktree cannot be reached from here.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Discard a job's branch and worktree."""
    dropped = open_service().review.drop(job_id, force=force)
    if as_json:
        print_json(plain(dropped))
        return
    say(f"Dropped job {dropped.id}{dropped.diffstat and f': {dropped.diffstat}'}.")
    if dropped.commit and dropped.diffstat:
        say(f"For some days, `git branch NAME {dropped.commit[:12]}` brings it back.")
