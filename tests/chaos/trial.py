"""One trial: a fleet under load, a storm, a calm in which all must end, and the findings."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from lowtide.dispatcher.health import read_health
from lowtide.jobs.model.request import JobRequest
from lowtide.store import keys
from tests.chaos.batches import batch_figures, check_batches, check_indexes
from tests.chaos.books import Books
from tests.chaos.branches import branch_figures, check_branches
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import Judge, Violation
from tests.chaos.leftovers import ask_doctor, leftovers
from tests.chaos.limits import check_limits, limit_figures
from tests.chaos.network import Network
from tests.chaos.processes import Stuck, kill_descendants, wait_for
from tests.chaos.provider import ItemisingProvider
from tests.chaos.relatives import cancel_the_hopeless, check_relatives, relative_figures
from tests.chaos.schedule import Occurrences
from tests.chaos.servers import Alone, UnderSentinel
from tests.chaos.sessions import check_sessions, session_figures
from tests.chaos.storm import Storm
from tests.chaos.workload import Producer, mixed_job

_WARM_UP_S = 3  # so that the first fault finds jobs running
UNENDED = [f"lowtide:jobs:{state}" for state in ("waiting", "running", "tracking")]


@dataclass
class Findings:
    figures: dict[str, object] = field(default_factory=dict)
    violations: list[Violation] = field(default_factory=list)

    def count(self, happened: Counter[str], expected: Collection[str]) -> None:
        """A trial shows nothing about what never happened in it, so that fails it."""
        counts = {what: happened[what] for what in (*expected, *happened)}
        self.figures["happened"] = counts
        self.violations += (Violation("never happened", it) for it in expected if not counts[it])


def run_trial(
    network: Network,
    folder: Path,
    seed: int,
    rounds: Callable[[Storm, History], None],
    *,
    redis: type[Alone | UnderSentinel] = Alone,
    jobs_per_s: float,
    make_job: Callable[[Random, str], JobRequest] = mixed_job,
    start: Callable[[Fleet, History], None] = lambda fleet, _: fleet.start(),
) -> Findings:
    history, findings = History(), Findings()
    with running_fleet(network, folder, redis, lambda fleet: start(fleet, history)) as fleet:
        history.scheduled[0] = time.time()
        storm = Storm(fleet, history, Random(f"faults {seed}"))
        producer = Producer(fleet, history, Random(f"jobs {seed}"), make_job)
        try:
            with beside(history.watch_for_stalls):
                with beside(lambda stop: producer.run(jobs_per_s, stop)), fleet.with_guest():
                    time.sleep(_WARM_UP_S)
                    rounds(storm, history)
                storm.lift_pauses()
                is_idle = producer.person.look_in
                wait_for(lambda: is_idle() and _is_calm(fleet, history), "every job to end")
                history.scheduled[1] = time.time()
                fleet.stop(fleet.dispatchers)
                wait_for(lambda: not fleet.store.redis.exists(*UNENDED), "the schedule's last job")
                wait_for_a_sweep(fleet)
        except Stuck as error:
            findings.violations.append(Violation("stuck", str(error)))
        finally:
            history.scheduled[1] = min(history.scheduled[1], time.time())
            (folder / "faults.log").write_text("".join(f"{s}\n" for s in history.strikes))
        fleet.stop(fleet.members)
        judge = Judge(fleet, history)
        books = Books(fleet, history, judge.cases)
        occurrences = Occurrences(fleet, history, judge.cases)
        findings.violations += [
            *judge.violations(),
            *check_limits(fleet, history, judge.cases),
            *check_relatives(judge, history),
            *occurrences.violations(),
            *books.violations(),
            *check_batches(fleet, history, judge),
            *check_sessions(history, judge.cases),
            *check_indexes(fleet, history),
            *leftovers(fleet, history),
            *ask_doctor(fleet, history),
            *check_branches(fleet, history, judge.cases),
        ]
        if fleet.store.redis.exists(keys.SETBACK):
            findings.violations.append(Violation("false setback", "no fault here loses data"))
        kinds = Counter(strike.kind for strike in history.strikes)
        findings.figures = {"faults": kinds.total(), "kinds": dict(kinds), **judge.figures()}
        findings.figures |= limit_figures(judge.cases) | relative_figures(judge.cases)
        findings.figures |= batch_figures(history, judge.cases) | session_figures(judge.cases)
        findings.figures |= branch_figures(judge.cases)
        findings.figures |= occurrences.figures() | books.figures()
    return findings


@contextmanager
def running_fleet(
    network: Network,
    folder: Path,
    redis: type[Alone | UnderSentinel],
    start: Callable[[Fleet], None] = Fleet.start,
) -> Iterator[Fleet]:
    fleet = None
    try:
        with ItemisingProvider(network.hub.address, folder) as provider:
            start(fleet := Fleet(network, folder, redis(network, folder), provider))
            yield fleet
    finally:
        kill_descendants()
        if fleet:
            fleet.save_logs()
            fleet.store.close()


@contextmanager
def beside(work: Callable[[threading.Event], None]) -> Iterator[None]:
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work, stop)
        try:
            yield
        finally:
            stop.set()
        future.result()


def wait_for_a_sweep(fleet: Fleet) -> None:
    """The fleet clears away its notes on a provider only in the sweep after its last job."""
    before = fleet.store.redis.hget(keys.SWEEP, "tended_ms")
    wait_for(lambda: fleet.store.redis.hget(keys.SWEEP, "tended_ms") != before, "one more sweep")


def _is_calm(fleet: Fleet, history: History) -> bool:
    """Every to-do has had its job, every job has ended, and every receipt is delivered."""
    health = read_health(fleet.store)
    (todo,) = (source for source in health.sources if source.name == "todo")
    last_written = max((o.sent_at for o in history.orders.values() if not o.id), default=0)
    cancel_the_hopeless(fleet, history)
    return (
        bool(todo.last_success and todo.last_success.timestamp() > last_written + 2)
        and todo.counts.keys() <= {"closed", "failed", "unknown"}
        and not health.undelivered
        and not fleet.store.redis.exists(*UNENDED, keys.CALL_LEASES)
        # A worker that was killed under a damaged policy is remembered for the default lease.
        and fleet.store.redis.hlen("lowtide:workers") == len(fleet.workers)
    )
