"""python -m tests.chaos [--short] [--seed N] [--faults N] [TRIAL...]"""

import argparse
import secrets
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from random import Random

from tests.chaos.batched import run_batched
from tests.chaos.controls import MUST_CATCH
from tests.chaos.deleted import run_deleted
from tests.chaos.faults import ALONE, ANYWHERE, CHANGES, UNDER_SENTINEL, UNFIT
from tests.chaos.fleet import lay_out
from tests.chaos.history import History
from tests.chaos.judge import Violation
from tests.chaos.migrated import RELEASE, has_release, run_migrated
from tests.chaos.network import Network, isolate
from tests.chaos.processes import Stuck, adopt_orphans
from tests.chaos.rewound import run_rewound
from tests.chaos.run import Run
from tests.chaos.servers import UnderSentinel
from tests.chaos.squeezed import run_squeezed
from tests.chaos.steady import run_steady
from tests.chaos.storm import Storm
from tests.chaos.thrifty.trial import thrifty
from tests.chaos.trial import Findings, run_trial
from tests.chaos.workload import billed_job, tangled_job, varied_job

_MOST_MIXED_ROUNDS = 50


def single(run: Run) -> Findings:
    """One Redis: each fault alone, then all of them mixed."""
    kinds = [*ANYWHERE, *ALONE]
    least_faults, least_jobs = (80, 0) if run.is_short else (800, 16_500)

    def rounds(storm: Storm, history: History) -> None:
        for kind in ["restart Redis long", "freeze Redis long"] if run.is_short else kinds:
            storm.alone(kind)
        for _ in range(_MOST_MIXED_ROUNDS):
            if len(history.strikes) < least_faults or len(history.orders) < least_jobs:
                storm.mixed(kinds)

    jobs_per_s = 25 if run.is_short else 55
    return run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=jobs_per_s)


def dense(run: Run) -> Findings:
    """Mixed faults up to the number of --faults, under a load so light that two trials fit."""

    def rounds(storm: Storm, history: History) -> None:
        while len(history.strikes) < run.faults:
            storm.mixed([*ANYWHERE, *ALONE])

    return run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=12)


def sentinel(run: Run) -> Findings:
    """A primary, a replica and three sentinels, failed over amid the other faults."""
    kinds = list(UNDER_SENTINEL)

    def rounds(storm: Storm, history: History) -> None:
        if run.is_short:
            failovers = [kind for kind in kinds[:4] if storm.can(kind)]
            storm.mixed(list(ANYWHERE), beside=Random(run.seed).choice(failovers))
            return
        for kind in kinds[:2]:
            storm.alone(kind)
        for kind in islice(cycle(kinds), _MOST_MIXED_ROUNDS):
            if len(history.strikes) < 200 or len(history.orders) < 3500:
                storm.mixed(list(ANYWHERE), beside=kind)

    return run_trial(run.network, run.folder, run.seed, rounds, redis=UnderSentinel, jobs_per_s=30)


def billed(run: Run) -> Findings:
    """Only jobs that make paid calls, under the faults that cut a call or delay its charge."""

    def rounds(storm: Storm, history: History) -> None:
        for kind in ["kill worker", "freeze worker long", "restart Redis"]:
            storm.alone(kind)
        for _ in range(2 if run.is_short else 8):
            storm.mixed([*ANYWHERE, *ALONE])

    return run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=10, make_job=billed_job)


def tangled(run: Run) -> Findings:
    """Changing handlers, chains and documents; first under faults that excuse no failure."""

    def rounds(storm: Storm, history: History) -> None:
        for _ in range(2 if run.is_short else 5):
            storm.mixed([*CHANGES, *UNFIT])
        for kind in ["kill dispatcher", "freeze dispatcher"]:
            storm.alone(kind)
        for _ in range(2 if run.is_short else 6):
            storm.mixed([*ANYWHERE, *ALONE])

    return run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=12, make_job=tangled_job)


def varied(run: Run) -> Findings:
    """Only batches, agents, model calls, async functions and work on a repository."""

    def rounds(storm: Storm, history: History) -> None:
        for kind in ["pause", "kill worker"]:
            storm.alone(kind)
        for _ in range(2 if run.is_short else 10):
            storm.mixed([*ANYWHERE, *ALONE])

    return run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=8, make_job=varied_job)


def squeezed(run: Run) -> Findings:
    """Families, chains, batches and a person's changes, while hardly any ended job may be kept."""
    return run_squeezed(run, 0 if run.is_short else run.faults)


def deleted(run: Run) -> Findings:
    """Beside the usual load, jobs, batches and tenants are deleted, and deletions are cut off."""
    return run_deleted(run, 0 if run.is_short else run.faults)


def rewound(run: Run) -> Findings:
    """Redis goes back to a snapshot, is emptied or is restored, and a person sees to it."""
    return run_rewound(run, 0 if run.is_short else run.faults)


def migrated(run: Run) -> Findings:
    """The last release is killed in mid-work, its migration is struck, and today's goes on."""
    if run.is_short:
        return run_migrated(run, 1, stride=25)
    return run_migrated(run, run.faults, stride=3)


def batched(run: Run) -> Findings:
    """Rows in provider batches, with every worker or Redis killed at each step of the way."""
    return run_batched(run.network, run.folder, run.seed, rounds=1 if run.is_short else 6)


def steady(run: Run) -> Findings:
    """No faults: memory must level off."""
    return run_steady(run.network, run.folder, 4000 if run.is_short else 20_000)


TRIALS: dict[str, Callable[[Run], Findings]] = {
    trial.__name__: trial
    for trial in (
        *(single, dense, sentinel, billed, tangled, varied, squeezed, batched, thrifty),
        *(deleted, rewound, migrated),
        *MUST_CATCH,
        steady,
    )
}
SHORT = ["single", "sentinel", "varied", "squeezed", "miscounted", "unfenced", "stock"]
SHORT += ["deleted", "rewound", "migrated", "thrifty"]


def report(name: str, findings: Findings) -> bool:
    for figure, value in findings.figures.items():
        if isinstance(value, dict):
            value = ", ".join(f"{count} {what}" for what, count in value.items())
        print(f"  {figure}: {value}")
    must_catch = MUST_CATCH.get(TRIALS[name], set())
    counts = Counter(violation.rule for violation in findings.violations)
    # A control that is stuck is judged in mid-run, and would seem to have lost jobs and money.
    violated = counts.keys() & {"stuck"} if must_catch else counts.keys()
    for rule, count in counts.items():
        print(f"  {'VIOLATED' if rule in violated else 'caught'}: {rule} ({count})")
        for violation in islice((v for v in findings.violations if v.rule == rule), 5):
            print(f"    {violation.detail}")
    for rule in (missed := sorted(must_catch - counts.keys())):
        print(f"  NOT CAUGHT: {rule}")
    return not (missed or violated)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument("trials", nargs="*", help=f"of {', '.join(TRIALS)}; by default, all")
    parser.add_argument("--short", action="store_true", help="some trials, and fewer rounds")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument(
        "--faults", type=int, default=200, help="for the trials that have no fixed plan"
    )
    options = parser.parse_args()
    if unknown := set(options.trials) - TRIALS.keys():
        parser.error(f"there is no trial {unknown.pop()!r}")
    if sys.platform != "linux":
        parser.error("the harness needs Linux")
    isolate()
    adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: sys.exit("Stopped."))
    network = Network()
    if not network.is_isolated:
        print("Cannot make network namespaces (they need root or user namespaces, ip and nft).")
        print("All hosts share loopback: no cuts, lost replies, split brains or full disks.")

    # In memory, since only processes are killed here, and a slow disk would pass for a fault.
    root = Path(tempfile.mkdtemp(prefix="lowtide-chaos-", dir="/dev/shm"))
    names = list(dict.fromkeys(options.trials)) or (SHORT if options.short else list(TRIALS))
    if not network.is_isolated:
        names = [name for name in names if name != "unreplicated"]
    if not has_release() and (unfit := {"migrated", "garbled"}.intersection(names)):
        print(f"This clone lacks commit {RELEASE}, so these are left out: {', '.join(unfit)}.")
        names = [name for name in names if name not in unfit]
    failed = []
    for name in names:
        print(f"{name}, seed {options.seed}. {TRIALS[name].__doc__}", flush=True)
        began = time.monotonic()
        lay_out(folder := root / name)
        try:
            findings = TRIALS[name](
                Run(network, folder, options.seed, options.short, options.faults)
            )
        except Stuck as error:
            findings = Findings(violations=[Violation("stuck", str(error))])
        if not report(name, findings):
            failed.append(name)
        print(f"  {'FAILED' if name in failed else 'ok'} in {time.monotonic() - began:.0f} s")
    if failed:
        print(f"Failed: {', '.join(failed)}. The ledgers and logs are in {root}.")
    else:
        network.remove_disks()
        shutil.rmtree(root)
    print(f"chaos: {len(names) - len(failed)} passed, {len(failed)} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
