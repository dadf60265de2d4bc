"""Requests that arrive twice or late, and outcomes that do."""

import socket

import pytest

from lowtide.jobs.control import control
from lowtide.store import Store
from tests.support import free_port


def test_a_claim_that_arrives_after_its_resend_was_answered_takes_nothing(fleet, store):
    fleet.apply()
    fleet.claim()
    call = fleet.claimer.call(1)
    assert fleet.claimer.read(store.run(*call)).claims == []
    job = fleet.add()
    store.run(*call)  # the first copy, whose reply nobody awaits
    assert fleet.job(job).state == "waiting"


@pytest.mark.parametrize("meanwhile", ["max_backlog = 1", "max_backlog = 9"])
def test_an_enqueue_that_is_sent_again_is_neither_refused_nor_doubled(
    fleet, store, monkeypatch, meanwhile
):
    fleet.apply("max_backlog = 1\n[providers.p]")
    run = store.run

    def lose_the_first_reply(script, request=None):
        if script.name == "jobs/enqueue":
            monkeypatch.undo()
            run(script, request)
            fleet.apply(f"{meanwhile}\n[providers.p]")
        return run(script, request)

    monkeypatch.setattr(store, "run", lose_the_first_reply)
    fleet.add("once")
    assert fleet.drain() == ["once"]


@pytest.mark.parametrize(
    ("state", "extra"), [("put_back", None), ("failed", {"retry_in_ms": 0}), ("canceled", None)]
)
def test_a_cancel_outlasts_a_lost_lease(fleet, store, state, extra):
    fleet.apply()
    job = fleet.add()
    (claim,) = fleet.claim()
    control.cancel(store, job, by="ann")
    fleet.pass_time(20)
    assert (fleet.job(job).state, fleet.job(job).is_stopping) == ("unknown", False)

    assert fleet.settle(claim, state, extra=extra) == "canceled"
    assert fleet.job(job).receipt.error == "canceled by ann"


def test_a_retry_by_a_person_outranks_an_earlier_cancel(fleet, store):
    fleet.apply()
    job = fleet.add()
    fleet.claim()
    control.cancel(store, job)
    fleet.pass_time(20)
    control.retry(store, job)
    (claim,) = fleet.claim()
    assert fleet.settle(claim, "put_back") == "waiting"


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has it")
def test_the_kernel_gives_up_on_a_request_when_we_do(start_redis):
    port = free_port()
    start_redis("--port", str(port), "--bind", "127.0.0.1")
    connection = Store.connect(f"redis://127.0.0.1:{port}").redis.connection_pool.get_connection()
    patience_ms = connection._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
    assert patience_ms == connection.socket_timeout * 1000
