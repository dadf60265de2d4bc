"""Arguments and results that follow a function's annotations."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from lowtide import JobFailed, Then, UsageError, report, typed
from tests.support import ROOT

NOON = datetime(2027, 1, 4, 12, tzinfo=UTC)


class Order(BaseModel):
    model_config = ConfigDict(strict=True)
    id: UUID = Field(alias="orderId")
    at: datetime
    total: Decimal


ORDER = Order(orderId=UUID(int=7), at=NOON, total=Decimal("0.10"))


@typed
async def add(order: Order, *more: Decimal, note="", **times: datetime) -> tuple[Order, int]:
    assert all(isinstance(time, datetime) for time in times.values())
    return order.model_copy(update={"total": order.total + sum(more)}), len(times)


@typed(handler="pay")
def pay(total: Decimal) -> Order:
    report(cost=1)
    return {"paid for": str(total)}


@typed
def first(order: Order) -> Then:
    return Then(add, args=[order, Decimal(1)])


@typed
def log_in(password: SecretStr) -> None: ...


@typed
def unresolved(order: "Absent") -> None: ...  # noqa: F821


class Page(BaseModel):
    size: int = Field(10, serialization_alias="pageSize")


class Unreadable(BaseModel):
    size: int = Field(10, validation_alias="pageSize")


@typed
def turn(page: Page) -> Page:
    return page


@typed
def lose(page: Unreadable) -> None: ...


class Plain:
    def __init__(self):
        self.text = "a poem"


def give(kind):
    kinds = {"model": ORDER, "object": Plain(), "keys": {(1,): "a poem"}, "nan": float("nan")}
    return ["sk-0123456789", "é" * 600_000 if kind == "huge" else kinds[kind]]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_values_follow_the_annotations_and_are_stored_as_json(start, isolation, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    fleet = start()
    fleet.isolation = isolation
    job = fleet.client.submit(add, args=[ORDER, Decimal("0.2"), "0.3"], kwargs={"due": NOON})
    fleet.run()
    expected = (ORDER.model_copy(update={"total": Decimal("0.60")}), 1)
    assert job.wait(0) == fleet.client.job(job.id, of=add).wait(0) == expected
    stored = {"orderId": str(ORDER.id), "at": "2027-01-04T12:00:00Z", "total": "0.10"}
    assert fleet.submitted[0].args == [stored, "0.2", "0.3"]
    assert fleet.client.job(job.id).wait(0) == [stored | {"total": "0.60"}, 1]


def test_a_model_arrives_whole_under_any_alias_and_as_text(start):
    fleet = start()
    jobs = [fleet.client.submit(turn, args=[Page(size=50)])]
    jobs.append(fleet.client.submit(f"{__name__}.turn", '{"size": 50}'))
    fleet.run()
    assert [fleet.client.job(job.id, of=turn).wait(0) for job in jobs] == [Page(size=50)] * 2


class Steps:
    @classmethod
    def last(cls):
        return cls.__name__


class LaterSteps(Steps):
    def bound(self): ...


def go_on(is_bound):
    return Then(LaterSteps().bound if is_bound else LaterSteps.last)


def test_a_next_step_is_named_as_a_submitted_function_is(start):
    fleet = start()
    inherited, bound = (fleet.client.submit(go_on, args=[it]) for it in (False, True))
    fleet.run()
    assert inherited.wait(0) == "LaterSteps"
    assert "Pass a plain function" in bound.receipt.error


def test_a_batch_and_a_next_step_follow_them_too(start):
    fleet = start()
    one, two = fleet.client.submit_many([{"target": first}, {}], target=add, args=[ORDER])
    fleet.run()
    assert (one.wait(0)[0]["total"], two.wait(0)) == ("1.10", (ORDER, 0))


@pytest.mark.parametrize(
    ("function", "args", "words"),
    [
        (add, [{"orderId": 1}], "argument order of add does not fit its annotation: orderId"),
        (add, [ORDER, "much"], "argument more of add .* valid decimal"),
        (add, [], "missing a required argument: 'order'"),
        (add, "text", "args must be a list"),
        (log_in, ["hunter2"], "a secret is not stored"),
        (lose, [Unreadable(pageSize=50)], "reads back from JSON as another value"),
        (unresolved, [1], "'Absent' is not defined"),
    ],
)
def test_a_misfit_is_refused_before_anything_is_stored(start, function, args, words):
    fleet = start()
    with pytest.raises(UsageError, match=words):
        fleet.client.submit(function, args=args)
    assert fleet.submitted == []


def test_a_misfit_by_name_costs_nothing_and_a_misfit_result_is_kept(start):
    fleet = start(f'[handlers.pay]\nkind = "function"\nfunction = "{__name__}.pay"\ncost = 5')
    bad = fleet.client.submit("pay", "much", retries=3)
    paid = fleet.client.submit(pay, args=[Decimal("1.5")], retries=3)
    ends = [(r.handler, r.state, r.cost, r.needs_person) for r in fleet.run()]
    assert ends == [("pay", "failed", 0, True), ("pay", "failed", 1, True)]
    assert "argument total of pay does not fit" in bad.receipt.error
    with pytest.raises(JobFailed, match="result of pay does not fit"):
        paid.wait(0)
    assert json.loads(paid.logs().splitlines()[-1]) == {"paid for": "1.5"}


@pytest.mark.parametrize(
    ("kind", "trace"),
    [
        ("model", '"total": "0.10"'),
        ("object", '{"text": "a poem"}'),
        ("keys", "{(1,): 'a poem'}"),
        ("nan", "NaN"),
        ("huge", "é" * 1000),
    ],
    ids=lambda value: value[:6],
)
def test_a_result_that_cannot_be_stored_is_in_the_log(start, monkeypatch, kind, trace):
    monkeypatch.setenv("API_KEY", "sk-0123456789")
    handler = f'kind = "function"\nfunction = "{__name__}.give"\nenv = ["API_KEY"]'
    fleet = start(f"[handlers.give]\n{handler}")
    job = fleet.client.submit("give", kind)
    fleet.run()
    assert trace in job.logs() and "sk-0123456789" not in job.logs()
    assert ("the start of" in job.logs()) == (kind == "huge")


def test_a_child_process_loads_pydantic_only_for_a_typed_function():
    code = "import sys, lowtide.jobs.in_job.child; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
