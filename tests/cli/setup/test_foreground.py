"""What `lowtide up` prints, and how the command after it waits."""

import logging
from types import SimpleNamespace

from lowtide.cli import context
from lowtide.cli.setup import foreground
from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.settings import DispatcherSettings
from lowtide.host.private_socket import PrivateSocket
from lowtide.host.starting import announce_start
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.worker.messages import LogMessages


def test_a_command_waits_for_an_up_that_has_yet_to_begin_and_until_it_is_ready(
    fleet, server, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (home := tmp_path / ".lowtide").mkdir()
    locks = []

    def up_begins(_):
        locks.append(announce_start(home))
        PrivateSocket(home).socket_path.symlink_to(server.socket)
        monkeypatch.setattr("lowtide.host.starting.fcntl.flock", up_gets_ready)

    def up_gets_ready(*_):
        fleet.apply("[providers.late]")
        fleet.add(provider="late")

    monkeypatch.setattr(context, "_HEAD_START_S", 60)
    monkeypatch.setattr(context.time, "sleep", up_begins)
    assert "late" in command("status")
    locks.pop().close()


def test_of_a_batch_only_failures_and_the_end_are_printed(fleet, caplog, capsys):
    caplog.set_level(logging.INFO, "lowtide")
    logging.getLogger("lowtide.worker").addFilter(foreground._is_worth_a_line)
    printing = {"on_receipt": foreground._print_receipt, "on_tally": foreground._print_tally}
    dispatcher = Dispatcher(fleet.store, DispatcherSettings(), timezone="UTC", **printing)
    fleet.apply()
    fleet.enqueuer.enqueue([fleet.request(n, batch="b") for n in ("bad", "good")], batch=NewBatch())
    alone = fleet.add("alone")
    claims = fleet.claim()
    LogMessages(None).started([SimpleNamespace(id=it.job_id, claim=it, trace={}) for it in claims])
    for claim in claims:
        fleet.settle(claim, "failed" if claim.job.title == "bad" else "succeeded")
    dispatcher.deliver_once()

    assert caplog.messages == [f"{alone} started", "Batch b has ended: 1 succeeded, 1 failed."]
    printed = capsys.readouterr().out
    assert "failed: bad" in printed and "succeeded: alone" in printed and "good" not in printed
