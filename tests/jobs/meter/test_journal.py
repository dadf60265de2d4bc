"""A job's journal, on a worker's own parts in this process, judged by the provider's bill."""

import json
import threading
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from lowtide.admission.usage import Usage
from lowtide.dispatcher.receipts.wording import figures
from lowtide.jobs.control import control
from lowtide.jobs.kinds import llm
from lowtide.jobs.meter import bill, journal
from lowtide.jobs.model.outcome import Happened, NextStep
from lowtide.jobs.process.launch import timed_out
from lowtide.jobs.query.records import fetch
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.worker.settlement import settle_call, to_settlement
from lowtide.store import keys
from tests.jobs.meter.conftest import held, spent
from tests.support import wait_until
from tests.support.billing_provider import PRICE, BillingProvider, Reply
from tests.support.executions import Bench

ROUTES = ["openai/chat/completions", "openai/responses", "anthropic/v1/messages"]
SUCCEEDED, FAILED = Happened("succeeded"), Happened("failed", error="boom")


class Run:
    """One run of a job, whose code is the test."""

    def __init__(self, bench, claim):
        self.store, self.job = bench.shared.store, RunningJob(claim, bench.shared)
        self.job.begin(claim.policy.handlers["h"], [], {})
        self.job.allow_spending()

    def send(self, text="Hi", route=ROUTES[0], **fields):
        meter = self.job.meter
        body = {"model": "m", "max_tokens": 300, "messages": [{"content": text}]} | fields
        connection = HTTPConnection(urlsplit(meter.addresses["openai"]).netloc, timeout=30)
        connection.request("POST", f"/p/{route}", json.dumps(body), {"x-api-key": meter.token})
        return connection

    def ask(self, *args, **fields):
        with closing(self.send(*args, **fields)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.getheader("content-type"), reply.read()

    def say(self, text="Hi"):
        status, _, body = self.ask(text)
        return json.loads(body)["choices"][0]["message"]["content"] if status == 200 else status

    def end(self, happened):
        claim = self.job.claim
        self.store.run(*settle_call([to_settlement(claim, self.job.end(happened))]))
        return fetch(self.store, claim.job_id)


@pytest.fixture
def provider(provider):
    """Each answer says how many requests it has seen."""
    provider.reply_to = lambda seen: (
        BillingProvider.reply_to(provider, seen)
        if provider.script
        else Reply(text=str(len(provider.seen)), input=100)
    )
    return provider


@pytest.fixture
def apply(fleet, provider):
    def apply(limits="", settings=""):
        fleet.apply(
            f"[providers.p]\napi = {provider.api}\nprice = {PRICE}\n{limits}\n"
            f'[handlers.h]\nkind = "function"\nprovider = "p"\nfunction = "a.b"\n{settings}'
        )

    apply()
    return apply


@pytest.fixture
def run(fleet, store, apply, tmp_path):
    """Each run is on a worker of its own. It adds a job unless one waits."""
    benches = []

    def run(retried=None, **how):
        if retried:
            control.retry(store, retried.id, **how)
        if not (claims := fleet.claim()):
            fleet.add(target="h")
            claims = fleet.claim()
        benches.append(Bench(store, tmp_path))
        return Run(benches[-1], claims[0])

    yield run
    for bench in benches:
        bench.close()


def journals(store):
    return store.redis.keys(keys.JOURNAL + "*")


def test_ten_calls_and_two_failures_cost_twelve(run, provider, store):
    job, said = None, []
    for ending in (FAILED, FAILED, SUCCEEDED):
        this = run(job)
        said.append([this.say(f"step {step}") for step in range(10)])
        job = this.end(ending)
    assert [each[:9] for each in said] == [list("123456789")] * 3
    assert [each[9] for each in said] == ["10", "11", "12"]
    assert (job.calls, job.cost, job.replayed) == (12, provider.bill, 18)
    assert job.receipt.replay_saved == provider.bill / 12 * 18
    assert "18 replayed, saving 0.0324" in figures(job.receipt)
    assert journals(store) == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_after_a_timeout_every_answer_comes_back_as_it_was(run, provider, route, stream):
    first = run()
    answer = first.ask(route=route, stream=stream)
    again = run(first.end(timed_out(first.job)))
    assert (again.ask(route=route, stream=stream), len(provider.seen)) == (answer, 1)


def test_equal_prompts_get_their_own_answers_and_no_other_job_gets_them(run):
    first = run()
    assert [first.say(), first.say()] == ["1", "2"]
    job = first.end(timed_out(first.job))
    assert run().say() == "3"
    again = run(job)
    assert [again.say(), again.say(), again.say()] == ["1", "2", "4"]


def test_a_replay_passes_no_rule(run, apply):
    apply("requests_per_minute = 1")
    first = run()
    first.say()
    assert run(first.end(timed_out(first.job))).say() == "1"


def test_a_fresh_retry_pays_again(run):
    first = run()
    first.say()
    assert run(first.end(timed_out(first.job)), fresh=True).say() == "2"


@pytest.mark.parametrize("is_over", [False, True])
def test_a_client_that_gave_up_gets_the_answer_when_it_asks_again(run, provider, store, is_over):
    provider.script = [Reply(text="slow", gate=(gate := threading.Event()))]
    this = run()
    with closing(this.send()):
        wait_until(lambda: provider.seen)
    (equals,) = this.job.meter.journal._equals.values()
    wait_until(lambda: equals.open[0].is_free, "the meter to miss its client")
    if is_over:
        gate.set()
        wait_until(lambda: spent(store))
    with closing(this.send()) as again:
        gate.set()
        assert b'"slow"' in again.getresponse().read()
    assert this.say() == "2"
    assert this.end(SUCCEEDED).replayed == 1


def test_a_client_that_leaves_a_stream_which_it_has_read_gets_another(run, provider):
    provider.script = [Reply(gate=(gate := threading.Event()))]
    this = run()
    with closing(this.send(stream=True)) as connection, connection.getresponse() as reply:
        assert b"Hel" in reply.readline()
    this.ask(stream=True)
    gate.set()
    assert len(provider.seen) == 2


def test_a_refused_try_takes_no_place_among_equal_prompts(run, provider):
    provider.script = [Reply(status=400)]
    first = run()
    assert [first.say(), first.say()] == [400, "2"]
    assert run(first.end(timed_out(first.job))).say() == "2"


def test_a_stream_that_broke_off_is_not_kept(run, provider, store):
    provider.script = [Reply(drops=True)]
    first = run()
    with pytest.raises(Exception, match=r"IncompleteRead|reset|closed"):
        first.ask(stream=True)
    first.end(timed_out(first.job))
    assert journals(store) == []


def test_an_answer_that_outlasts_its_run_is_kept(run, provider, store, monkeypatch):
    monkeypatch.setattr(bill, "_LAST_CALLS_S", 0)
    provider.script = [Reply(text="late", gate=(gate := threading.Event()))]
    first = run()
    with closing(first.send()):
        wait_until(lambda: provider.seen)
    job = first.end(timed_out(first.job))
    gate.set()
    wait_until(lambda: journals(store))
    assert run(job).say() == "late"


def test_reporting_a_replayed_answer_charges_nothing(run, provider):
    first = run()
    first.say()
    again = run(first.end(timed_out(first.job)))
    again.say()
    again.job.meter.report(Usage(input_tokens=100, output_tokens=100))
    assert again.end(SUCCEEDED).cost == provider.bill


def test_past_its_limit_calls_are_not_kept_and_the_log_says_so(run, monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 500)
    first = run()
    assert [first.say("a"), first.say("b")] == ["1", "2"]
    assert b"its journal is full" in first.job.log.whole()
    again = run(first.end(timed_out(first.job)))
    assert [again.say("a"), again.say("b")] == ["1", "3"]


def test_the_next_stage_asks_anew(run, store):
    first = run()
    first.say()
    first.job.requests.next_step = NextStep('["a.b", null, [], {}]', False)
    first.end(SUCCEEDED)
    assert journals(store) == []


def test_a_journal_goes_with_a_success_even_if_the_record_was_lost(run, store):
    first = run()
    first.say()
    again = run(first.end(timed_out(first.job)))
    store.redis.delete(f"rq:job:{again.job.id}")
    assert (again.end(SUCCEEDED).state, journals(store)) == ("succeeded", [])


def test_a_journal_counts_as_memory_and_goes_with_its_job(run, fleet, store, clock):
    first = run()
    for step in range(10):
        first.say(str(step))
    job = first.end(FAILED)
    size = int(store.redis.hget(keys.JOURNAL + job.id, "bytes"))
    assert int(store.redis.hget(keys.SIZES, job.id)) > size > 1000
    clock.advance(days=8)
    fleet.pass_time(1)
    assert journals(store) == []


@pytest.mark.parametrize("refuses_schema", [False, True])
def test_an_llm_row_whose_worker_was_lost_does_not_pay_again(
    fleet, store, provider, tmp_path, monkeypatch, refuses_schema
):
    fleet.apply(
        f"[providers.p]\napi = {provider.api}\nprice = {PRICE}\n"
        '[handlers.h]\nkind = "llm"\nprovider = "p"\nmodel = "m"\nidempotent = true\n'
        'schema = { type = "number" }'
    )
    provider.script = [Reply(status=400, error={"message": "No schemas."})] * refuses_schema
    # Or else its answer would reach Redis together with its outcome.
    monkeypatch.setattr("lowtide.jobs.meter.admitter.Admitter.is_awaiting_ends", True)
    fleet.add(target="h", args=["Hi"])
    with closing(Bench(store, tmp_path)) as bench:
        bench.perform(fleet.claim()[0])
        wait_until(lambda: journals(store))
        fleet.pass_time(60)
        monkeypatch.setattr(llm, "_refused_schemas", set())  # as on another worker
        settlement = bench.perform(fleet.claim()[0])
    asked = 1 + refuses_schema
    assert (settlement["summary"], len(provider.seen)) == (str(asked), asked)


def until_refused(this, prompts):
    said = []
    for prompt in prompts:
        if not isinstance(answer := this.say(prompt), str):
            break
        said.append(answer)
    return said


BUDGET = "budget = { daily = 0.01 }\ndefault_cost = 0.001"


@pytest.mark.parametrize("ending", [FAILED, SUCCEEDED])
def test_an_idempotent_job_parks_at_a_spent_budget_and_goes_on(
    run, apply, fleet, store, provider, clock, ending
):
    apply(BUDGET, "idempotent = true")
    first = run()
    assert until_refused(first, "abcdef") == list("1234")
    job = first.end(ending)
    assert (job.state, job.is_parked, job.attempts, held(store)) == ("waiting", True, 0, [])
    assert "daily budget" in job.last_error
    assert fleet.claim() == []
    clock.advance(days=1)
    again = run()
    assert until_refused(again, "abcdef") == list("123456")
    receipt = again.end(SUCCEEDED).receipt
    assert (receipt.times_parked, receipt.attempts, receipt.cost) == (1, 1, provider.bill)


def test_any_other_job_needs_a_person_and_then_pays_only_for_the_rest(run, apply, clock):
    apply(BUDGET)
    first = run()
    until_refused(first, "abcdef")
    job = first.end(FAILED)
    assert job.needs_person
    # It may have acted on the answers that it got, so it is not started again unasked.
    again = run(job)
    assert until_refused(again, "abcdef") == list("1234")
    job = again.end(FAILED)
    assert job.needs_person
    clock.advance(days=1)
    assert until_refused(run(job), "abcdef") == list("123456")


def test_a_job_that_asks_differently_each_time_does_not_park_for_ever(run, apply, clock):
    apply(BUDGET, "idempotent = true")
    first = run()
    until_refused(first, "abcdef")
    first.end(FAILED)
    clock.advance(days=1)
    again = run()
    until_refused(again, "uvwxyz")
    assert again.end(FAILED).needs_person


def test_no_job_parks_for_its_max_cost(run, apply):
    apply("", "idempotent = true\nmax_cost = 0.01")
    first = run()
    until_refused(first, "abcdef")
    job = first.end(FAILED)
    assert job.needs_person
    assert job.cost <= Decimal("0.01")


def test_an_idempotent_job_parks_at_a_hold_and_goes_on(run, apply, fleet, provider, clock):
    apply("", "idempotent = true")
    provider.script = [Reply(text="a"), Reply(status=402)]
    first = run()
    assert until_refused(first, "ab") == ["a"]
    job = first.end(FAILED)
    assert (job.state, job.is_parked, fleet.claim()) == ("waiting", True, [])
    clock.advance(days=1)
    assert until_refused(run(), "ab") == ["a", "3"]
