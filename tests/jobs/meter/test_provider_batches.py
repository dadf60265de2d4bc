"""Jobs of the kind "llm" through both Batch APIs, on a worker's own parts and the test's clock."""

import json
from contextlib import closing
from decimal import Decimal

import pytest

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.jobs.control.control import cancel
from lowtide.jobs.control.resume import resume
from lowtide.jobs.meter.batching import joining
from lowtide.jobs.meter.batching.courier import Courier
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import fetch_with_result
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.jobs.worker.settlement import settle_call
from lowtide.service import Service
from lowtide.store import keys
from tests.jobs.meter.conftest import held, spent
from tests.support.batch_provider import KEY, PRICE, BatchProvider, Fate, answer_to, standard_price
from tests.support.dump import keys_with
from tests.support.executions import Bench

both = pytest.mark.parametrize("sdk", ["openai", "anthropic"])


class Night:
    """One worker, whose every step the test takes."""

    def __init__(self, fleet, bench, provider, sdk):
        self.fleet, self.store, self.clock = fleet, fleet.store, fleet.clock
        self.bench, self.provider, self.sdk = bench, provider, sdk
        self.courier, self.prompts = Courier(self.store, "worker"), {}
        self.apply()

    def apply(self, more="", handler="", tiers="{ batch = 0.5 }"):
        self.fleet.apply(
            f"[providers.p]\napi = {self.provider.api(self.sdk)}\nprice = {PRICE}\n"
            f"tiers = {tiers}\n{more}\n"
            f'[handlers.h]\nkind = "llm"\nprovider = "p"\nmodel = "m"\nby = "3h"\n{handler}'
        )

    def add(self, count=4, **options):
        prompts = [f"row {len(self.prompts) + n} " + "é" * n for n in range(count)]
        ids = [self.fleet.add(target="h", args=[prompt], **options) for prompt in prompts]
        self.prompts |= zip(ids, prompts, strict=True)
        return ids

    def work(self):
        while claims := self.fleet.claim(1):
            self.store.run(*settle_call([self.bench.perform(claims[0])]))

    def carry(self):
        self.courier.read(self.store.run(*self.courier.call()))
        self.courier.wait()

    def run(self, *steps_s):
        for seconds in steps_s:
            self.work()
            self.clock.advance(seconds=seconds)
            self.carry()
        self.work()

    def states(self):
        return [self.fleet.job(job_id).state for job_id in self.prompts]

    def check_books(self):
        assert check_books(self.store) == Checked([], [], [])

    def check_done(self, standard=0):
        """Each row has its own answer, paid for once, and nothing is left here or there."""
        for job_id, prompt in self.prompts.items():
            job, result = fetch_with_result(self.store, job_id)
            assert (job.state, result) == ("succeeded", answer_to(prompt))
        assert self.provider.paid == dict.fromkeys(self.prompts.values(), 1)
        assert self.provider.standard_calls == standard
        self.check_clean()

    def check_clean(self):
        assert abs(spent(self.store) - self.provider.bill) <= Decimal("0.000001")
        assert (self.provider.kept, held(self.store), self.fleet.leaks()) == ([], [], [])


@pytest.fixture
def sdk():
    return "openai"


@pytest.fixture
def provider(clock, monkeypatch):
    monkeypatch.setenv("BATCH_KEY", KEY)
    with BatchProvider(clock=lambda: clock.us / 1e6) as provider:
        yield provider


@pytest.fixture
def night(fleet, store, tmp_path, provider, sdk):
    with closing(Bench(store, tmp_path)) as bench:
        yield Night(fleet, bench, provider, sdk)


@both
def test_rows_cost_half_and_take_no_slot_and_no_rate(night, provider):
    night.apply("concurrency = 2\nqps = 1\nrequests_per_minute = 1")
    night.add(12)
    night.run(2)
    assert (set(night.states()), len(provider.created)) == ({"tracking"}, 1)
    night.check_books()
    night.run(1)
    night.check_done()
    assert provider.bill == sum(map(standard_price, night.prompts.values())) / 2
    rows = night.store.redis.hkeys(keys.CHARGES + "2027-01-04")
    assert {row.split()[-2] for row in rows} == {b"batch"}


def test_a_near_deadline_takes_the_standard_way(night):
    night.add(1, by="59m")
    night.work()
    night.check_done(standard=1)


def test_calls_are_split_by_their_number_and_their_deadlines(night, provider, monkeypatch):
    monkeypatch.setattr(joining, "MOST_CALLS", 3)
    night.add(4), night.add(2, by="20h")
    night.run(2, 1)
    assert sorted(len(batch.calls) for batch in provider.created) == [1, 2, 3]
    night.check_done()


@both
def test_what_a_stalled_batch_leaves_is_done_in_the_margin(night, provider, clock):
    provider.usual, began = Fate(share=0.5, cancel_polls=1), clock.now
    [first, *_] = night.add()
    night.run(2, 1)
    reason = night.fleet.why(first)["provider_batch"]
    assert provider.created[0].id in reason.detail
    assert round((reason.until - began).total_seconds() / 60) == 150
    night.run(149 * 60)
    assert provider.created[0].state == "in_progress"
    night.run(60, 2, 2)
    night.check_done(standard=2)


def test_slow_rates_end_the_wait_sooner(night, provider, clock):
    night.apply("qps = 0.001\nburst = 4")
    provider.usual, began = Fate(share=0), clock.now
    [first, *_] = night.add()
    night.run(2)
    waited = night.fleet.why(first)["provider_batch"].until - began
    assert round(waited.total_seconds()) == 3 * 3600 - 4000 - 15 * 60


@both
def test_an_expired_batch_is_not_bought_again(night, provider):
    provider.script = [Fate(share=0.5, expires=True)]
    night.add()
    night.run(2, 1, 1, 2, 1)
    night.check_done()


@both
def test_a_batch_that_someone_cancels_is_made_up_for(night, provider):
    provider.script = [Fate(share=0.5)]
    night.add()
    night.run(2)
    provider.created[0].state = "cancelled"
    night.run(1, 1, 2, 1)
    night.check_done()


@both
@pytest.mark.parametrize("create", ["lost", "dropped", "500"])
def test_a_create_in_doubt_is_looked_up(night, provider, create):
    provider.script = [Fate(create=create)]
    night.add()
    night.run(2, 2, 300)
    assert len(provider.created) == (create == "lost")
    night.run(301, 1, 2, 1)
    night.check_done()


@pytest.mark.parametrize("sdk", ["anthropic"])
def test_another_programs_batch_is_neither_taken_nor_canceled(night, provider):
    provider.script = [Fate(share=0), Fate(create="dropped")]
    provider._create({"requests": [{"custom_id": "theirs", "params": {}}]})
    [job] = night.add(1)
    night.run(2, 2, 3 * 3600)
    assert "may be it" in night.fleet.why(job)["provider_batch"].detail
    assert provider.created[0].state == "in_progress"
    provider.created[0].state = "expired"
    night.run(60, 60)
    assert provider.batches.pop(provider.created[0].id)
    night.check_done(standard=1)


@both
def test_a_quota_splits_the_batch(night, provider):
    provider.quota = 2
    night.add(4)
    night.run(*[5] * 16)
    night.check_done()


@both
def test_late_files_are_waited_for(night, provider):
    provider.usual = Fate(late_polls=2)
    night.add()
    night.run(2, 1, 2, 3)
    night.check_done()


@both
@pytest.mark.parametrize("trouble", ["files", "key"])
def test_what_cannot_be_learnt_is_unknown_and_not_bought_again(night, provider, trouble):
    provider.usual = Fate(late_polls=99 * (trouble == "files"))
    [first, *_] = night.add(idempotent=True, retries=3)
    night.run(2)
    provider.key = "another" if trouble == "key" else KEY
    night.run(1, 3600)
    assert "trouble" in night.fleet.why(first)["provider_batch"].detail
    night.run(2 * 3600, 60)
    assert (set(night.states()), set(provider.paid.values())) == ({"unknown"}, {1})
    error = night.fleet.job(first).receipt.error
    assert provider.created[0].id in error and KEY not in error
    assert spent(night.store) > provider.bill
    assert (held(night.store), night.fleet.leaks()) == ([], [])


def test_a_key_that_is_put_right_loses_nothing(night, provider):
    night.add()
    night.run(2)
    provider.key = "another"
    night.run(1, 3600)
    provider.key = KEY
    night.apply(tiers="{ flex = 0.9 }")  # Nor does a change of the settings.
    night.run(60)
    night.check_done()


@both
def test_errors_on_single_lines(night, provider):
    too_long, *_ = night.add()
    errors = [(400, "The prompt is too long."), (500, "Oops."), (400, "Not in a batch.")]
    provider.errors = {p: [it] for p, it in zip(night.prompts.values(), errors, strict=False)}
    night.run(2, 1, 1, 2, 1)
    assert night.fleet.job(too_long).receipt.error == "HTTP 400: The prompt is too long."
    del night.prompts[too_long]
    night.check_done(standard=1)


@both
def test_credit_that_runs_out_halfway_holds_the_provider(night, provider):
    provider.script = [Fate(credit=2)]
    *_, last = night.add()
    night.run(2, 1)
    assert night.states() == ["succeeded"] * 2 + ["waiting"] * 2
    assert "out of credit" in night.fleet.why(last)["hold"].detail
    resume(night.store, Scope.parse("provider:p"))
    night.run(2, 1)
    night.check_done()


@both
def test_a_provider_without_a_batch_api_gets_standard_calls(night, provider):
    provider.usual = Fate(create="403")
    night.add(2)
    night.run(2)
    night.check_done(standard=2)


@pytest.mark.parametrize("scope", ["global", "tenant:default"])
def test_a_pause_sends_nothing_new_and_still_collects(night, provider, scope):
    night.add(2)
    night.run(2)
    night.add(2)
    night.work()
    pause(night.store, Scope.parse(scope))
    night.run(2, 60)
    assert (night.states(), len(provider.created)) == (["succeeded"] * 2 + ["waiting"] * 2, 1)
    resume(night.store, Scope.parse(scope))
    night.run(2, 1)
    night.check_done()


def test_a_canceled_job_leaves_the_others_alone_and_is_charged_if_it_is_billed(night, provider):
    night.apply("budget.daily = 1\ndefault_cost = 0.001")
    unsent, sent, *_ = night.add()
    night.work()
    cancel(night.store, unsent)
    night.run(2)
    cancel(night.store, sent)
    night.work()
    assert night.states() == ["canceled"] * 2 + ["tracking"] * 2
    night.check_books()
    night.run(1)
    assert night.states()[2:] == ["succeeded"] * 2
    assert list(provider.paid) == list(night.prompts.values())[1:]
    assert night.fleet.job(sent).receipt.cost > 0
    night.check_clean()


@pytest.mark.parametrize("sdk", ["openai"])
def test_a_deleted_jobs_line_is_erased_before_it_is_sent(night, provider):
    deleted, _ = night.add(2)
    night.work()
    cancel(night.store, deleted)
    night.work()
    assert any(key.startswith(keys.UNSENT_CALLS) for key in keys_with(night.store, "row 0"))
    Service(night.store, FleetPolicy()).changes.delete({}, deleted).make()
    assert not keys_with(night.store, "row 0")
    night.run(2, 1, 2)
    assert list(provider.paid) == list(night.prompts.values())[1:]
    night.check_clean()


@both
def test_a_batch_that_no_job_waits_for_is_canceled(night, provider):
    provider.usual = Fate(share=0.5)
    jobs = night.add()
    night.run(2)
    for job in jobs:
        cancel(night.store, job)
    night.run(0, 2)
    assert (provider.created[0].state, len(provider.paid)) == ("cancelled", 2)
    night.check_clean()


def test_a_budget_reserves_each_line_and_the_rest_wait_whole(night, provider):
    night.apply(
        "budget.daily = 0.07"
    )  # A line may cost 0.031. The price gives its job an estimate.
    *_, last = night.add()
    night.run(2)
    assert night.states() == ["tracking"] * 2 + ["waiting"] * 2
    assert "budget" in night.fleet.why(last)
    night.run(1, 2, 1)
    assert {body["max_tokens"] for b in provider.created for _, body in b.calls} == {4096}
    night.check_done()


def test_a_batch_whose_budget_is_only_reserved_needs_nobody(night):
    rows = [night.fleet.request(target="h", args=["Hi"], batch="b")] * 2
    night.fleet.enqueuer.enqueue(rows, batch=NewBatch(Decimal("0.04")))
    night.run(2)
    assert night.fleet.provider().backlog == {"budget": 1}
    assert list(Service(night.store, None).batches.out_of_budget()) == []


def test_a_reply_that_a_cap_has_cut_says_so(night, provider):
    [job] = night.add(1, max_cost="0.01")
    night.run(2)
    [(_, reply)] = provider.created[0].results.values()
    reply["choices"][0]["finish_reason"] = "length"
    night.run(1)
    receipt = night.fleet.job(job).receipt
    assert (receipt.state, receipt.needs_person) == ("failed", True)
    assert "at a cap" in receipt.error


def test_max_cost_lowers_a_lines_limit(night, provider):
    night.add(1, max_cost="0.01")
    night.run(2, 1)
    assert 1000 < provider.created[0].calls[0][1]["max_tokens"] < 0.01 / 7.5e-6
    night.check_done()


def test_a_worker_that_dies_before_or_after_a_call_is_admitted_loses_nothing(night):
    night.add(2)
    night.bench.perform(night.fleet.claim()[0])
    night.run(2, 1)
    night.fleet.pass_time(17)
    night.run(2, 1)
    night.check_done()


def test_a_model_without_a_price_costs_its_estimate(night, provider):
    night.fleet.apply(
        f"[providers.p]\napi = {provider.api('openai')}\ntiers.batch = 0.5\ndefault_cost = 0.02\n"
        '[handlers.h]\nkind = "llm"\nprovider = "p"\nmodel = "m"\nby = "3h"'
    )
    provider.script = [Fate(share=0, expires=True)]
    night.add(1)
    night.run(2, 1, 1, 2, 1)
    assert (night.states(), spent(night.store)) == (["succeeded"], Decimal("0.02"))


def test_one_that_redis_may_have_forgotten_sending_is_not_sent(night, provider):
    night.add(1)
    night.work()
    night.store.redis.hset(keys.SETBACK, "at_us", night.clock.us + 1)
    night.run(2)
    assert (night.states(), provider.created) == (["unknown"], [])


@pytest.mark.parametrize(
    ("key", "fault", "state"),
    [
        (keys.PROVIDER_BATCHES, "unscheduled_batch", "succeeded"),
        (keys.PROVIDER_BATCH + "*", "call_without_batch", "unknown"),
        (keys.BATCHED_CALLS + "*", "call_without_batch", "unknown"),
        (keys.CALLS, "missing_call", "unknown"),
    ],
)
def test_the_doctor_mends_lost_records(night, key, fault, state):
    night.add(1)
    night.run(2)
    night.store.redis.delete(*night.store.redis.keys(key))
    assert check_books(night.store, repair=True).strays[0].fault == fault
    night.run(1)
    night.check_books()
    assert (night.states(), held(night.store), night.fleet.leaks()) == ([state], [], [])


def test_the_real_sdks_can_talk_to_the_mock(provider):
    import anthropic
    import openai

    body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    with openai.OpenAI(base_url=f"{provider.url}/v1", api_key=KEY) as client:
        route = "/v1/chat/completions"
        line = json.dumps({"custom_id": "a", "method": "POST", "url": route, "body": body})
        file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
        client.batches.create(input_file_id=file.id, endpoint=route, completion_window="24h")
        [batch] = client.batches.list()
        result = client.files.content(client.batches.retrieve(batch.id).output_file_id).json()
        assert result["response"]["body"]["choices"][0]["message"]["content"] == answer_to("Hi")
    with anthropic.Anthropic(base_url=provider.url, api_key=KEY) as client:
        client.messages.batches.create(requests=[{"custom_id": "a", "params": body}])
        [batch] = client.messages.batches.list()
        [result] = client.messages.batches.results(batch.id)
        assert result.result.message.content[0].text == answer_to("Hi")
        assert client.messages.batches.delete(batch.id).id == batch.id
    assert provider.bill == standard_price("Hi")
