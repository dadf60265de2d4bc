"""Tuning the router's filter, and looking after its verdicts."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lowtide.base.errors import UsageError, did_you_mean, missing_extra
from lowtide.base.text import count_of
from lowtide.dispatcher.router.inbox import VERDICTS, Entry, Inbox, State
from lowtide.dispatcher.router.message import Example
from lowtide.dispatcher.router.overrule import overrule
from lowtide.dispatcher.router.triage import llm
from lowtide.dispatcher.router.triage.evaluation import Evaluation, Figures
from lowtide.dispatcher.router.triage.model import FILE_NAME
from lowtide.dispatcher.router.triage.score import Score
from lowtide.dispatcher.router.triage.settings import ScorerName
from lowtide.dispatcher.router.triage.trial import Trial
from lowtide.host.settings import Settings
from lowtide.jobs.query.records import JobRecord, fetch_many
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.service import Service
from lowtide.store import Store, present


class Verdicts:
    """The messages that the router has seen."""

    def __init__(self, service: Service) -> None:
        service.caller.must_be_operator()
        self._store, self._caller = service.store, service.caller

    def latest(self, verdict: str | None, channel: str | None, most: int | None) -> list[Entry]:
        """The newest first."""
        if verdict and verdict not in VERDICTS:
            hint = did_you_mean(verdict, VERDICTS)
            raise UsageError(f"There is no verdict {verdict!r:.40}. {hint}")
        matching = (
            entry
            for entry in Inbox(self._store).newest_first()
            if verdict in (None, entry.state.verdict) and channel in (None, entry.message.channel)
        )
        return sorted(islice(matching, most), key=lambda entry: entry.received_at, reverse=True)

    def overrule(
        self, message_id: str, *, is_wanted: bool, run: bool = True
    ) -> tuple[State, JobRecord | None]:
        """Returns the message's new state, and its job if one is kept."""
        by = self._caller.signature
        state = overrule(self._store, message_id, is_wanted=is_wanted, by=by, run=run)
        jobs = fetch_many(self._store, [state.job_id] if state.job_id else [])
        return state, jobs[0] if jobs else None

    def training_rows(self) -> list[Example]:
        return Inbox(self._store).training_rows()


class Trained(NamedTuple):
    path: Path
    figures: Figures  # cross-validated
    warning: str | None  # of a setting that stands in the model's way


def train(settings: Settings, examples: Sequence[Example]) -> Trained:
    """Fit a model, and save it where this host's dispatcher takes it up. It needs no Redis."""
    try:
        from lowtide.dispatcher.router.triage import training
    except ImportError:
        raise missing_extra("Training", "triage") from None
    model, figures = training.train(examples)
    model.save(path := settings.home / FILE_NAME)
    given, warning = settings.dispatcher.triage, None
    if given.scorer not in (None, "model"):
        warning = f'It is not used while [triage] says scorer = "{given.scorer}".'
    elif given.threshold is not None:
        warning = f"[triage] says threshold = {given.threshold:g}. Check that it suits this model."
    return Trained(path, figures, warning)


class Explanation(NamedTuple):
    verdict: str  # "accepted", "rejected" or "dropped"
    score: float | None
    reasons: list[str]
    scorer: str
    threshold: float


@dataclass(frozen=True)
class Filter:
    """This host's filter, for texts that came through no channel. Only an LLM needs Redis.

    `scorer` and `threshold` replace those in force. `on_asked` gets the ids of the scoring jobs
    before they are awaited.
    """

    settings: Settings
    scorer: ScorerName | None
    threshold: float | None
    on_asked: Callable[[list[str]], None]

    def explain(self, text: str) -> Explanation:
        trial = self._try([text])
        (found,) = trial.outcomes
        if isinstance(found, str):
            return Explanation("dropped", None, [found], trial.scorer, trial.threshold)
        verdict = "accepted" if found.value >= trial.threshold else "rejected"
        reasons = found.evidence or ["no sign for or against"]
        return Explanation(verdict, found.value, reasons, trial.scorer, trial.threshold)

    def evaluate(self, examples: Sequence[Example]) -> tuple[Trial, Evaluation]:
        if self.settings.dispatcher.triage.scorer == "llm" and not self.scorer:
            calls = count_of(len(examples), "LLM call")
            raise UsageError(f"That pays for up to {calls}. If so, add --scorer llm.")
        trial = self._try([example.text for example in examples])
        return trial, Evaluation(examples, trial.scores)

    def _try(self, texts: Sequence[str]) -> Trial:
        changes = present({"scorer": self.scorer, "threshold": self.threshold})
        chosen = self.settings.dispatcher.triage.model_copy(update=changes)
        return Trial(texts, chosen, self.settings.home, self._ask_llm)

    def _ask_llm(self, texts: Sequence[str]) -> list[Score]:
        if not (asked := self.settings.dispatcher.triage.llm):
            raise UsageError("The LLM scorer needs a [triage.llm] with a `handler`.")
        if not texts:
            return []
        with closing(Store.connect(self.settings.server_url())) as store:
            jobs = Enqueuer(store, self.settings.policy).enqueue(llm.questions(store, asked, texts))
            self.on_asked(job_ids := [job.id for job in jobs])
            return [llm.await_answer(store, job_id) for job_id in job_ids]
