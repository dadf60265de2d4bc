import threading
from contextlib import closing, contextmanager
from datetime import UTC

import pytest

from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.settings import DispatcherSettings
from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.dispatcher.todos.sources import open_source
from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.policy.fleet import FleetPolicy, apply
from lowtide.jobs.query.records import fetch
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.worker.claims import Claimer
from lowtide.jobs.worker.settlement import settle_call, to_settlement
from tests.support.fake_ticktick import INBOX, OUTBOX, TOKEN, FakeTickTick

HANDLER = {"kind": "command", "argv": ["cat"], "cost": 0.25}
POLICY = {"handlers": {"agent": HANDLER, "other": HANDLER}}


class Desk:
    """One source, a fresh dispatcher for every pass, and a worker that only claims and settles.

    A job fails, is blocked or proposes a follow-up if its text says so.
    """

    def __init__(self, store, name, **settings):
        self.store, self.name = store, name
        self.settings = {"handler": "agent", "run": True, **settings}
        self.receipts = {}
        self._claimer = Claimer("test-worker")
        apply(store, FleetPolicy.model_validate(POLICY))

    def all_settings(self, **changes):
        sources = {self.name: self.settings | changes}
        return DispatcherSettings.model_validate({"sources": sources, "receipts": self.receipts})

    def source(self):
        return open_source(self.all_settings().sources[self.name], UTC, self.store)

    def dispatcher(self, on_receipt=None, **changes):
        settings = self.all_settings(**changes)
        return Dispatcher(self.store, settings, timezone="UTC", on_receipt=on_receipt)

    def dispatch(self, times=1, **changes):
        for _ in range(times):
            with closing(self.dispatcher(**changes)) as dispatcher:
                assert dispatcher.run_once() == []

    @contextmanager
    def running(self, dispatcher=None):
        stop = threading.Event()
        thread = threading.Thread(target=(dispatcher or self.dispatcher()).run, args=(stop,))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def claim(self, slots=10):
        while True:
            answer = self._claimer.read(self.store.run(*self._claimer.call(slots)))
            if answer.claims or answer.wait_s != 0:
                return answer.claims

    def settle(self, claim, state=None):
        text = payload.decode(claim.payload).args[0]
        if state:
            outcome = Outcome(state)
        elif "fail" in text or "blocked" in text:
            outcome = Outcome("failed", error="it broke", needs_person="blocked" in text)
        else:
            details = {"follow_ups": ["next #peak"]} if "propose" in text else {}
            outcome = Outcome("succeeded", output=f"did {text}", details=details)
        self.store.run(*settle_call([to_settlement(claim, outcome)]))
        return text

    def work(self, state=None):
        """Run all that waits, and return the texts."""
        return [self.settle(claim, state) for (claim,) in iter(lambda: self.claim(1), [])]

    def run_all(self, then_dispatch=True):
        self.dispatch()
        texts = self.work()
        self.dispatch(times=int(then_dispatch))
        return texts

    def drop_records(self):
        self.store.redis.delete(*self.store.redis.keys("rq:job:*"))

    def waiting(self):
        return sorted(job.title for job in list_jobs(self.store, "waiting"))

    def verdicts(self):
        return {row.title: row.verdict for row in read_snapshot(self.store, self.name)}

    def job_of(self, title):
        rows = read_snapshot(self.store, self.name)
        return fetch(self.store, next(row.job_id for row in rows if row.title == title))

    def health(self):
        return next(s for s in read_health(self.store).sources if s.name == self.name)


class FileDesk(Desk):
    def __init__(self, store, path):
        super().__init__(store, "todo", kind="file")
        self.path = path

    def all_settings(self, **changes):
        return super().all_settings(path=self.path, **changes)

    def read(self):
        return self.path.read_text(encoding="utf-8")

    def write(self, text):
        self.path.write_text(text, encoding="utf-8")

    def append(self, text):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)


@pytest.fixture
def todo(store, tmp_path):
    return FileDesk(store, tmp_path / "todo.md")


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setenv("DIDA_TOKEN", TOKEN)
    with FakeTickTick() as server:
        yield server


@pytest.fixture
def dida(store, api):
    account = {"base_url": api.url, "token_env": "DIDA_TOKEN"}
    return Desk(store, "dida", kind="ticktick", inbox=INBOX, outbox=OUTBOX, **account)
