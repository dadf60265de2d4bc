"""A message's verdict: authority, then noise, then the score."""

from dataclasses import replace
from pathlib import Path

from lowtide.base.units import to_ms
from lowtide.dispatcher.router.inbox import Inbox, State
from lowtide.dispatcher.router.message import Message
from lowtide.dispatcher.router.settings import BaseChannel, Proactive
from lowtide.dispatcher.router.triage import llm
from lowtide.dispatcher.router.triage.choice import Scorers
from lowtide.dispatcher.router.triage.noise import NoiseFilter
from lowtide.dispatcher.router.triage.phrases import fold
from lowtide.dispatcher.router.triage.score import DEFAULT_THRESHOLD, Score
from lowtide.dispatcher.router.triage.settings import TriageSettings
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import Store

_STRANGERS_DISCOUNT = 0.3


class Judge:
    def __init__(
        self, store: Store, enqueuer: Enqueuer, settings: TriageSettings, home: Path | None
    ) -> None:
        self._store = store
        self._enqueuer = enqueuer
        self._settings = settings
        self._noise = NoiseFilter(settings)
        self._scorers = Scorers(settings, home)

    def judge(
        self, message: Message, state: State, channel: BaseChannel, proactive: Proactive
    ) -> State:
        """The next state of one that is new or being scored. A LowtideError means "not yet"."""
        is_allowed = channel.is_among(message.sender, channel.senders)
        if reason := _why_no_authority(message, channel, is_allowed=is_allowed):
            return State("dropped", reason)
        if is_allowed and message.is_addressed:
            return State("accepted", "addressed to the bot by an allowed sender")
        if proactive == "off":
            return State("ignored", "not addressed to the bot by an allowed sender")
        if state.verdict == "new" and (reason := self._why_noise(message)):
            return State("dropped", reason)

        if self._settings.scorer != "llm":
            scorer = self._scorers.current()
            credibility = channel.credibility - (0 if is_allowed else _STRANGERS_DISCOUNT)
            score = scorer.score(message.text, credibility)
            return self._conclude(score, scorer.name, scorer.threshold, proactive)
        if not (job_id := state.scoring_job_id):
            assert self._settings.llm
            asked = llm.questions(self._store, self._settings.llm, [message.text], channel.tenant)
            job_id = self._enqueuer.enqueue(asked)[0].id
        elif answer := llm.read_answer(self._store, job_id):
            concluded = self._conclude(answer, "llm", DEFAULT_THRESHOLD, proactive)
            return replace(concluded, scoring_job_id=job_id)
        return State("scoring", waits_for=f"the scoring job {job_id}", scoring_job_id=job_id)

    def _why_noise(self, message: Message) -> str | None:
        if reason := self._noise.why_noise(message.text):
            return reason
        if to_ms(within := self._settings.repeats_within):
            words = " ".join(fold(message.text).split())
            if (first := Inbox(self._store).first_to_say(message, words, within)) != message.id:
                return f"a repeat of message {first}"
        return None

    def _conclude(self, score: Score, by: str, usual: float, proactive: Proactive) -> State:
        threshold = usual if self._settings.threshold is None else self._settings.threshold
        reason = "; ".join([f"{by}: {score.value:g}, threshold {threshold:g}", *score.evidence])
        if score.value < threshold:
            return State("rejected", reason, score.value)
        return State("accepted" if proactive == "auto" else "observed", reason, score.value)


def _why_no_authority(message: Message, channel: BaseChannel, *, is_allowed: bool) -> str | None:
    if message.unfit:
        return message.unfit
    if not channel.is_among(message.place, channel.places):
        return f"{message.place or 'its place'} is not among the channel's places"
    if not is_allowed and channel.strangers == "drop":
        return f"{message.sender} is not among the channel's senders"
    return None if message.text.strip() else "no text"
