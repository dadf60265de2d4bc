"""`lowtide job`: what a command or an agent can ask from inside its own job."""

import json
from typing import Annotated

import typer

from lowtide.base.errors import UsageError
from lowtide.cli.jobs.text_argument import text_of
from lowtide.cli.output import print_json
from lowtide.jobs.in_job.current import Then, current_job

job = typer.Typer(help="Inside a job: spawn children, read inputs, use the board, show progress.")

Text = Annotated[str | None, typer.Argument(help="Its text; - is stdin.")]


@job.command()
def spawn(
    handler: Annotated[str, typer.Argument(help="One of this job's handler's `spawns`.")],
    text: Text = None,
    title: Annotated[str | None, typer.Option(help="What the receipt calls it.")] = None,
) -> None:
    """Add a child, and print its id."""
    print(current_job().spawn(handler, text and text_of(text), title=title))


@job.command()
def then(
    text: Text = None,
    run_anyway: Annotated[bool, typer.Option("--run-anyway", help="Even if some fail.")] = False,
) -> None:
    """After this run has succeeded and its children have ended, run again with this text."""
    Then(args=[] if text is None else [text_of(text)], run_anyway=run_anyway)._tell_worker()


@job.command()
def inputs() -> None:
    """Print the results of the children, or of the jobs of --after, as a JSON array."""
    print_json(current_job().inputs)


@job.command()
def board(
    name: Annotated[str | None, typer.Argument(help="Without one, the whole board.")] = None,
    value: Annotated[str | None, typer.Argument(help="JSON to write under the name.")] = None,
) -> None:
    """Read or write the family's board."""
    shared = current_job().board
    if name is None or value is None:
        print_json(dict(shared) if name is None else shared.get(name))
        return
    try:
        parsed = json.loads(value)
    except ValueError:
        raise UsageError(f"{value!r:.60} is not JSON. Put a text in double quotes.") from None
    shared[name] = parsed


@job.command()
def progress(
    done: Annotated[float | None, typer.Argument()] = None,
    total: Annotated[float | None, typer.Argument()] = None,
    note: Annotated[str, typer.Option(help="A few words.")] = "",
) -> None:
    """Say how far the job has got."""
    current_job().progress(done, total, note)
