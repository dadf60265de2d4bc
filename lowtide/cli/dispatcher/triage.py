"""`lowtide triage`: tune the router's filter, and look after its verdicts."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lowtide.base.errors import UsageError, missing_extra
from lowtide.base.text import count_of, counted
from lowtide.cli.context import AsJson, connect
from lowtide.cli.dispatcher import verdicts
from lowtide.cli.output import complain, print_json, render, say, table
from lowtide.dispatcher.router.triage import llm
from lowtide.dispatcher.router.triage.evaluation import Evaluation, Figures
from lowtide.dispatcher.router.triage.model import FILE_NAME
from lowtide.dispatcher.router.triage.score import Score
from lowtide.dispatcher.router.triage.settings import ScorerName
from lowtide.dispatcher.router.triage.trial import Trial
from lowtide.files.labels import read_labelled
from lowtide.host.settings import Settings, load_settings
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import present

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
    try:
        from lowtide.dispatcher.router.triage import training
    except ImportError:
        raise missing_extra("Training", "triage") from None
    model, figures = training.train(examples)
    model.save(path := settings.home / FILE_NAME)
    if as_json:
        print_json({"model": str(path), "messages": len(examples), **asdict(figures)})
    else:
        say(f"Trained on {count_of(len(examples), 'message')}, and saved {path}.")
        say(f"Cross-validated at threshold {figures.threshold:g}: {_in_words(figures)}.")
    given = settings.dispatcher.triage
    if given.scorer not in (None, "model"):
        complain(f'It is not used while [triage] says scorer = "{given.scorer}".')
    elif given.threshold is not None:
        complain(f"[triage] says threshold = {given.threshold:g}. Check that it suits this model.")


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
    if settings.dispatcher.triage.scorer == "llm" and not scorer:
        raise UsageError(
            f"That pays for up to {count_of(len(examples), 'LLM call')}. If so, add --scorer llm."
        )
    trial = _trial(settings, [example.text for example in examples], scorer, threshold)
    evaluation = Evaluation(examples, trial.scores)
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
    trial = _trial(load_settings(), [text], scorer, threshold)
    (found,) = trial.outcomes
    if isinstance(found, str):
        verdict, score, reasons, headline = "dropped", None, [found], "dropped at level one"
    else:
        verdict = "accepted" if found.value >= trial.threshold else "rejected"
        score, reasons = found.value, found.evidence or ["no sign for or against"]
        headline = f"{verdict} by the {trial.scorer}: {score:g}, threshold {trial.threshold:g}"
    if as_json:
        used = {"scorer": trial.scorer, "threshold": trial.threshold}
        print_json({"verdict": verdict, "score": score, "reasons": reasons, **used})
    else:
        say("\n  ".join([headline, *reasons]))


triage.command("list")(verdicts.list_)
triage.command()(verdicts.overrule)
triage.command()(verdicts.export)


def _in_words(figures: Figures) -> str:
    return f"precision {figures.precision:.3f}, recall {figures.recall:.3f}, F1 {figures.f1:.3f}"


def _trial(
    settings: Settings, texts: Sequence[str], scorer: ScorerName | None, threshold: float | None
) -> Trial:
    changes = present({"scorer": scorer, "threshold": threshold})
    chosen = settings.dispatcher.triage.model_copy(update=changes)
    return Trial(texts, chosen, settings.home, lambda kept: _ask_llm(settings, kept))


def _ask_llm(settings: Settings, texts: Sequence[str]) -> list[Score]:
    if not (asked := settings.dispatcher.triage.llm):
        raise UsageError("The LLM scorer needs a [triage.llm] with a `handler`.")
    if not texts:
        return []
    with closing(connect(settings)) as store:
        jobs = Enqueuer(store, settings.policy).enqueue(llm.questions(store, asked, texts))
        complain(
            f"Waiting for {count_of(len(jobs), 'scoring job')}; see `lowtide why {jobs[0].id}`."
        )
        return [llm.await_answer(store, job.id) for job in jobs]
