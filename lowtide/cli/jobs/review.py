"""`lowtide diff`, `keep` and `drop`"""

import sys
from typing import Annotated

import typer

from lowtide.cli.context import AsJson, JobId, open_service
from lowtide.cli.output import harmless, print_json, say
from lowtide.service.review import NotKept, Refused, Reviewed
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


def keep(
    job_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="The jobs, in order.")],
    as_json: AsJson = False,
) -> None:
    """Merge each job's branch into its base, or change nothing and say why."""
    review = open_service().review
    if as_json and job_ids[1:]:
        print_json(plain(answers := review.keep_all(job_ids)))
        raise typer.Exit(1 if answers.refused else 0)
    if as_json:
        print_json(plain(review.keep(job_ids[0])))
        return
    refused = []
    for answer in review.keep_each(job_ids) if job_ids[1:] else [review.keep(job_ids[0])]:
        if isinstance(answer, Refused):
            say(answer.error)
            refused.append(answer.id)
        else:
            _tell_kept(answer)
    if refused:
        raise NotKept(f"Not kept: {', '.join(refused)}.")


def _tell_kept(kept: Reviewed) -> None:
    if kept.review == "dropped":
        say(f"Job {kept.id} changed nothing, so its branch is dropped.")
        return
    checked = " The check passed on the merged result." * kept.is_checked
    say(f"Kept job {kept.id} on {kept.base}: {kept.diffstat or 'it had nothing new'}.{checked}")
    for job_id in kept.took_along:
        say(f"It takes along job {job_id}, which it rests on.")
    for job_id in kept.took_part_of:
        say(f"It takes along a part of job {job_id}. The rest of that waits for your review.")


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
    for job_id in dropped.carried_by:
        say(f"Job {job_id} rests on it, and still has that work. Drop it too, or read its diff.")
