import pytest

from lowtide.base.errors import LowtideError
from lowtide.dispatcher.lookout import Lookout
from lowtide.dispatcher.receipts.delivery import Delivery
from lowtide.jobs.query.events import Ended


class Ear:
    is_ready, is_deaf = True, False

    def __init__(self, name):
        self.name, self.heard = name, []

    def ready(self):
        return self.is_ready

    def compose(self, event):
        return {"job": event.receipt.job_id} if isinstance(event, Ended) else None

    def send(self, message):
        if self.is_deaf:
            raise LowtideError("deaf")
        self.heard.append(message["job"])


@pytest.fixture
def ears():
    return [Ear(f"notify:{n}") for n in range(20)]


@pytest.fixture
def tick(fleet, store, clock, ears):
    """Lets a second pass, and gives each destination a step."""
    fleet.apply()
    lookout = Lookout(store, lambda: clock.now.timestamp())
    steps = [lookout.minding(Delivery(store, ear)) for ear in ears]

    def tick():
        clock.advance(seconds=1)
        for step in steps:
            step()

    tick()
    return tick


def end_a_job(fleet):
    job_id = fleet.add()
    fleet.drain()
    return job_id


def test_idle_destinations_share_two_requests_and_miss_no_event(fleet, tick, ears, round_trips):
    assert round_trips(tick) == 2
    job_id = end_a_job(fleet)
    tick()
    assert [ear.heard for ear in ears] == [[job_id]] * 20
    tick()
    assert round_trips(tick) == 2


@pytest.mark.parametrize(("trouble", "value"), [("is_ready", False), ("is_deaf", True)])
def test_one_that_could_not_be_served_needs_no_further_event(fleet, tick, ears, trouble, value):
    setattr(ears[0], trouble, value)
    job_id = end_a_job(fleet)
    tick(), tick()
    setattr(ears[0], trouble, not value)
    tick()
    assert ears[0].heard == [job_id]
