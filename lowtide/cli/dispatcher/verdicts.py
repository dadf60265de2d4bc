"""The commands of `lowtide triage` that concern the messages which the router has seen."""

import json
from dataclasses import asdict
from typing import Annotated, Any, Literal

import typer

from lowtide.base.text import one_line
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.output import complain, print_json, render, say, table
from lowtide.dispatcher.router.inbox import VERDICTS, Entry, State
from lowtide.service.triage import Verdicts

_SHOWN = 50
_STYLES = {"accepted": "green", "observed": "cyan", "scoring": "yellow", "dropped": "dim"}

Decision = Literal["accepted", "rejected"]


def list_(
    verdict: Annotated[str | None, typer.Option(help=f"One of {', '.join(VERDICTS)}.")] = None,
    channel: Annotated[str | None, typer.Option(help="Only this channel's.")] = None,
    is_all: Annotated[bool, typer.Option("--all", help=f"Not just the latest {_SHOWN}.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the latest messages, each with its verdict and the reason."""
    entries = Verdicts(open_service()).latest(verdict, channel, None if is_all else _SHOWN)
    if as_json:
        print_json(list(map(_as_json, entries)))
    elif not entries:
        say("No such message is kept." if verdict or channel else "No message has come yet.")
    else:
        rows = [
            (
                entry.message.id,
                f"{entry.received_at.astimezone():%m-%d %H:%M}",
                entry.message.channel,
                (entry.state.verdict, _STYLES.get(entry.state.verdict, "")),
                f"{one_line(entry.message.sender, 40)}: {one_line(entry.message.text, 80)}\n"
                f"({one_line(_explain(entry.state), 600)})",
            )
            for entry in entries
        ]
        render(table(["id", "received", "channel", "verdict", "message"], rows))


def overrule(
    message_id: Annotated[str, typer.Argument(metavar="ID", help="The message's id.")],
    decision: Annotated[Decision, typer.Option("--as", help="The right verdict.")],
    label_only: Annotated[
        bool, typer.Option("--label-only", help="Keep the training row, and start or stop nothing.")
    ] = False,
) -> None:
    """Run a message after all, or withdraw its job. Either way, keep it as a training row."""
    is_wanted = decision == "accepted"
    state, job = Verdicts(open_service()).overrule(
        message_id, is_wanted=is_wanted, run=not label_only
    )
    say(f"Message {message_id} is kept as a training row, labelled {json.dumps(is_wanted)}.")
    if label_only:
        return
    if state.is_open:
        say("The dispatcher will start its job.")
    if job:
        hint = ""
        if is_wanted and job.receipt and job.state != "succeeded":
            hint = f" `lowtide retry {job.id}` runs it again."
        elif not is_wanted and not job.receipt:
            hint = f" `lowtide cancel {job.id}` stops it."
        say(f"Its job {job.id}: {job.state}.{hint}")


def export() -> None:
    """Print the overruled messages as JSON Lines, for `train` and `eval`."""
    if not (rows := Verdicts(open_service()).training_rows()):
        complain("There are no training rows yet. `lowtide triage overrule` makes them.")
    for row in rows:
        print(json.dumps(asdict(row)))


def _explain(state: State) -> str:
    remarks = [
        state.overruled_by and f"overruled by {state.overruled_by}",
        state.reason,
        state.waits_for and f"waiting: {state.waits_for}",
        state.job_id and f"job {state.job_id}",
    ]
    return "; ".join(filter(None, remarks)) or "waiting for a dispatcher"


def _as_json(entry: Entry) -> dict[str, Any]:
    shown = ("id", "channel", "sender", "place", "thread", "text", "link")
    return {
        **{name: getattr(entry.message, name) for name in shown},
        "received_at": entry.received_at.isoformat(),
        **asdict(entry.state),
    }
