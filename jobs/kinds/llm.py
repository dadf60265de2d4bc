"""Runs a job that is one model call.

It runs no code of the user's, so it needs no process, and waits on the meter's event loop.
"""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lowtide.admission.usage import NOTHING_USED
from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.text import one_line
from lowtide.jobs.kinds.batched import goes_in_batch, put_in_batch, without_reply
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.meter.batching.joining import read_answers
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.sender import Sender
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.meter.wire.interface import BuiltRequest, Question, WireFormat
from lowtide.jobs.meter.wire.reply import Reply
from lowtide.jobs.model.outcome import EXCERPT_BYTES, Happened, not_started
from lowtide.jobs.policy.handlers import LlmHandler
from lowtide.jobs.process.launch import text_as_result, timed_out
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.steps import Steps

if TYPE_CHECKING:
    from lowtide.jobs.meter.relay import Relay

_FENCED = re.compile(r"\s*```(?:json)?\s*(.*?)```\s*", re.DOTALL)
# A host of open models may leave a model's thinking at the head of its answer.
_THINKING = re.compile(r"\A\s*<(think|thinking)>.*?</\1>\s*", re.DOTALL)

# Where a schema was refused and the same question then passed without it, so later jobs ask once.
_refused_schemas: set[tuple[str, str, str]] = set()


class Verdict(NamedTuple):
    """What a reply is worth to its job: a result, or else an error."""

    text: str = ""  # the model's, to be shown
    result_json: str | None = None
    error: str = ""


def lacks(handler: LlmHandler, host: Host, is_metered: bool) -> str | None:
    """It needs only its provider's key, which the meter asks for."""
    return None


def run(handler: LlmHandler, host: Host, job: RunningJob) -> Steps[Happened]:
    if not (question := question_for(handler, job.args, job.kwargs)):
        return not_started("a model needs one text as its prompt, and no other arguments")
    if job.claim.is_poll:
        return _take_answer(question, job)
    provider, meter, proxy = job.claim.job.lane.provider, job.meter, job.shared.meter.proxy
    if not (meter and proxy and provider in meter.apis):
        return not_started(f"provider {provider} has no `api` to call")
    name, base_url = next(iter(meter.apis[provider].addresses.items()))
    asker = _Asker(question, FORMATS[name], base_url, meter, proxy.relay)
    meter.bill.ends_at_answer = True
    if goes_in_batch(job, question.model):
        built = asker.build(sends_schema=asker.sends_schema)
        if happened := put_in_batch(job, meter, asker.wire, built):
            return happened
    ended = asyncio.run_coroutine_threadsafe(_ask_in_time(asker, job), proxy.loop)
    yield ended
    return ended.result()


def question_for(
    handler: LlmHandler, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Question | None:
    """None unless the job's arguments are a prompt."""
    match args:
        case [str(prompt)] if prompt.strip() and kwargs.keys() <= {"system"}:
            told = [handler.system, str(kwargs.get("system", ""))]
        case _:
            return None
    if schema := handler.answer_schema:
        # Providers differ in what they enforce, so it is said in words too, and checked here.
        told.append(f"Answer with JSON alone, by this JSON schema: {json.dumps(schema)}")
    system = "\n\n".join(filter(None, told))
    return Question(handler.model, system, prompt, handler.max_tokens, schema, handler.parameters)


def judge(question: Question, wire: WireFormat, reply: Reply) -> Verdict:
    """Only a whole answer that fits the schema is a result."""
    said = reply.body.decode(errors="replace")
    try:
        if reply.status != 200:
            return Verdict(error=f"HTTP {reply.status}: {wire.read_error(json.loads(said))}")
        answer = wire.read_answer(json.loads(said))
        answer = answer._replace(text=_THINKING.sub("", answer.text))
    except (ValueError, LookupError, TypeError, AttributeError):
        return Verdict(error=f"HTTP {reply.status}, and no answer: {one_line(said)}")
    if answer.is_cut:
        error = f"the answer was cut at {question.limit:,} tokens; raise `max_tokens`"
        return Verdict(answer.text, error=error)
    if not answer.is_whole:
        error = f"the model gave no whole answer (it ended with {answer.ending!r:.40})"
        return Verdict(answer.text, error=error)
    if question.schema:
        return _judge_json(answer.text, question.schema)
    return Verdict(answer.text, text_as_result(answer.text))


def _tell(verdict: Verdict, job: RunningJob) -> Happened:
    excerpt = verdict.text[:EXCERPT_BYTES]
    if not verdict.error:
        return Happened("succeeded", verdict.result_json, excerpt)
    if verdict.text:  # It is paid for, so it is kept.
        job.log.write(verdict.text.encode(errors="replace"))
    return Happened("failed", output=excerpt, error=verdict.error)


def _take_answer(question: Question, job: RunningJob) -> Happened:
    """From the provider batch that its call went into. That has charged it already."""
    answer = next(iter(read_answers(job.claim.job.answers).values()), None)
    if not (answer and answer.status):
        return without_reply(job, answer)
    happened = _tell(judge(question, FORMATS[answer.wire], answer.reply), job)
    happened.entry = answer.entry
    if answer.cut_at:
        happened.error = f"a reply was cut short at a cap, which left {answer.cut_at:,} tokens"
        happened.is_at_cap = happened.needs_person = True
    if answer.status != 200:  # Otherwise a model that has no price costs the job's estimate.
        happened.usage = NOTHING_USED
    return happened


class _Asker(NamedTuple):
    question: Question
    wire: WireFormat
    base_url: str  # the provider's
    meter: JobMeter
    relay: "Relay"

    @property
    def sends_schema(self) -> bool:
        return bool(self.question.schema) and self._schema_there not in _refused_schemas

    @property
    def _schema_there(self) -> tuple[str, str, str]:
        return self.base_url, self.question.model, json.dumps(self.question.schema)

    def build(self, *, sends_schema: bool) -> BuiltRequest:
        """Both forms share a place in the journal, since another run may choose the other one."""
        whole = self.wire.build(self.question)
        if sends_schema or not self.question.schema:
            return whole
        plain = self.wire.build(self.question._replace(sends_schema=False))
        return plain._replace(known_as=whole.body)

    async def ask(self, gone: asyncio.Future[None]) -> Reply | None:
        """A provider that refuses the request has not billed it, and may take it with no schema."""
        if self.sends_schema:
            reply = await self._call(self.build(sends_schema=True), gone)
            if not reply or reply.status not in (400, 422) or self.meter.refusals.hold:
                return reply
        reply = await self._call(self.build(sends_schema=False), gone)
        if self.question.schema and reply and reply.status == 200:
            _refused_schemas.add(self._schema_there)
        return reply

    async def _call(self, built: BuiltRequest, gone: asyncio.Future[None]) -> Reply | None:
        wire, sender = self.wire, Sender(self.meter.bill.payer, self.meter)
        envelope = Envelope(wire, built.path, {**built.headers, "content-type": "application/json"})
        try:
            request = wire.read_built(built)
        except UsageError as error:
            self.meter.note_refusal(error)
            return sender.reply_for(error, wire)
        try:
            return await self.relay.call(sender, envelope, request, gone=gone)
        except LowtideError as error:
            return sender.reply_for(error, wire)


async def _ask_in_time(asker: _Asker, job: RunningJob) -> Happened:
    loop = asyncio.get_running_loop()
    gone, over = loop.create_future(), asyncio.Event()
    asking = loop.create_task(asker.ask(gone))
    asking.add_done_callback(lambda _: over.set())
    timer = loop.call_later(job.timeout_s, over.set)
    with job.cancellation.calling(lambda: loop.call_soon_threadsafe(over.set)):
        await over.wait()
    timer.cancel()
    if asking.done() and (reply := asking.result()):
        return _tell(judge(asker.question, asker.wire, reply), job)
    happened = Happened("canceled") if job.cancellation.requested else timed_out(job)
    gone.set_result(None)
    # A call that was sent is read to its end. Its bill would wait for that by blocking the loop.
    await asyncio.wait([asking], timeout=asker.meter.bill.patience_s())
    return happened


def _judge_json(text: str, schema: dict[str, Any]) -> Verdict:
    try:
        value = json.loads(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
        written = json.dumps(value, allow_nan=False, ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        return Verdict(text, error=f"the answer is not JSON: {error}")
    if misfit := _misfit(schema, value):
        return Verdict(text, error=f"the answer does not fit the schema: {misfit}")
    result_json = written.encode(errors="replace").decode()
    return Verdict(result_json, result_json)


def _misfit(schema: dict[str, Any], value: Any) -> str | None:
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # With a registry of its own, it fetches no `$ref` from the network.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        error = exceptions.best_match(validator.iter_errors(value))
    except Unresolvable as unresolvable:
        return f"the schema refers to {unresolvable.ref}, which is not in it"
    return error and f"{error.json_path}: {error.message}"
