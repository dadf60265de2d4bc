"""`lowtide triage`: tune the router's filter, and look after its verdicts."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lowtide.base.text import count_of, counted
from lowtide.cli.context import AsJson
from lowtide.cli.dispatcher import verdicts
from lowtide.cli.output import complain, print_json, render, say, table
from lowtide.dispatcher.router.triage.evaluation import Figures
from lowtide.dispatcher.router.triage.settings import ScorerName
from lowtide.files.labels import read_labelled
from lowtide.host.settings import load_settings
from lowtide.service import triage as operations

triage = typer.Typer(no_args_is_help=True, help="Tune the router's filter, and see its verdicts.")


LabelledFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="CSV or JSON Lines, with `text` and `label`.")
]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Instead of a guess.")]
WhichScorer = Annotated[ScorerName | None, typer.Option(help="Instead of the one in force.")]
Threshold = Annotated[float | None, typer.Option(min=0, max=1, help="Instead of the one in force.")]


@triage.command()
def train(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Rows with `text` and `label`.")
    ],
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Train the model on labelled messages. From then on, it gives the scores."""
    settings = load_settings()
    examples = [example for file in files for example in read_labelled(file, encoding=encoding)]
    path, figures, warning = operations.train(settings, examples)
    if as_json:
        print_json({"model": str(path), "messages": len(examples), **asdict(figures)})
    else:
        say(f"Trained on {count_of(len(examples), 'message')}, and saved {path}.")
        say(f"Cross-validated at threshold {figures.threshold:g}: {_in_words(figures)}.")
    if warning:
        complain(warning)


@triage.command("eval")
def evaluate(
    file: LabelledFile,
    recall: Annotated[
        float, typer.Option(min=0, max=1, help="Find the threshold for this recall.")
    ] = 0.9,
    threshold: Threshold = None,
    scorer: WhichScorer = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Measure the filter on labelled messages, at each threshold."""
    settings, examples = load_settings(), read_labelled(file, encoding=encoding)
    trial, evaluation = operations.Filter(settings, scorer, threshold, _announce).evaluate(examples)
    figures, for_recall = evaluation.at(trial.threshold), evaluation.for_recall(recall)
    steps = evaluation.at_each_tenth_and(trial.threshold)
    missed = evaluation.missed_phrases(trial.threshold)
    if trial.trained_on:
        seen = f"{trial.trained_on:,} of these messages"
        complain(f"The model was trained on {seen}, so the figures flatter it.")
    if as_json:
        print_json(
            {
                **asdict(figures),
                "scorer": trial.scorer,
                "messages": len(examples),
                "dropped": trial.dropped,
                "thresholds": list(map(asdict, steps)),
                "threshold_for_recall": for_recall and for_recall.threshold,
                "missed_phrases": dict(missed),
            }
        )
        return

    wanted, lost = evaluation.wanted, evaluation.lost
    why = counted(trial.dropped)
    funnel = [
        ("messages", len(examples), wanted, ""),
        ("past level one", len(examples) - trial.dropped.total(), wanted - lost, why),
        (f"past the {trial.scorer}", figures.accepted, round(figures.recall * wanted), ""),
    ]
    render(table(["", "all", "wanted", "dropped"], funnel))
    say()
    rows = [
        (
            f"{step.threshold:g}",
            step.accepted,
            *(f"{share:.3f}" for share in (step.precision, step.recall, step.f1)),
            "<- in force" if step == figures else "",
        )
        for step in steps
    ]
    render(table(["threshold", "accepted", "precision", "recall", "f1", ""], rows))
    say()
    if for_recall:
        advice = f"threshold = {for_recall.threshold:g} under [triage]"
        say(f"For a recall of {recall:g}, set {advice}: {_in_words(for_recall)}.")
    else:
        cause = f"level one drops {lost:,} wanted" if lost else "no message is labelled true"
        say(f"No threshold gives a recall of {recall:g}: {cause}.")
    if missed:
        say(f"Common in missed messages: {', '.join(f'{p} ({n})' for p, n in missed)}")


@triage.command("try")
def try_(
    text: Annotated[str, typer.Argument(help="The message.")],
    threshold: Threshold = None,
    scorer: WhichScorer = None,
    as_json: AsJson = False,
) -> None:
    """Explain the verdict on a message that is not addressed to the bot."""
    found = operations.Filter(load_settings(), scorer, threshold, _announce).explain(text)
    if as_json:
        print_json(found._asdict())
        return
    if found.score is None:
        headline = "dropped at level one"
    else:
        figures = f"{found.score:g}, threshold {found.threshold:g}"
        headline = f"{found.verdict} by the {found.scorer}: {figures}"
    say("\n  ".join([headline, *found.reasons]))


triage.command("list")(verdicts.list_)
triage.command()(verdicts.overrule)
triage.command()(verdicts.export)


def _in_words(figures: Figures) -> str:
    return f"precision {figures.precision:.3f}, recall {figures.recall:.3f}, F1 {figures.f1:.3f}"


def _announce(job_ids: list[str]) -> None:
    jobs = count_of(len(job_ids), "scoring job")
    complain(f"Waiting for {jobs}; see `lowtide why {job_ids[0]}`.")
