"""make bench, or: make bench BENCH_ARGS="threads submit --rounds 5" """

import argparse
import os
import platform
import time
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.figures import Finding, Target
from benchmarks.rig import open_rig
from benchmarks.rows.awaiting import awaiting
from benchmarks.rows.footprint import idle, memory, schedules
from benchmarks.rows.growth import accounts, conversation, ended, herd, providers, tracked
from benchmarks.rows.llm import llm
from benchmarks.rows.meter import litellm, meter
from benchmarks.rows.migration import migration
from benchmarks.rows.producers import latency, startup, submit
from benchmarks.rows.provider_batches import provider_batches
from benchmarks.rows.rate import rate
from benchmarks.rows.scale import backlog, overtaking, selectors, table
from benchmarks.rows.scripts import relatives, scripts
from benchmarks.rows.throughput import capacity, commands, processes, threads

USUAL = (
    *(threads, processes, commands, submit, rate, latency),
    *(accounts, providers, tracked, herd, ended, conversation),
    *(backlog, overtaking, scripts, relatives, capacity, awaiting),
    *(idle, schedules, memory, startup, llm, meter),
)
# Each takes minutes, so it runs only when named.
LONG = (litellm, selectors, table, migration, provider_batches)
ROWS = {row.__name__: row for row in (*USUAL, *LONG)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the first two rows in this SVG file")
    options = parser.parse_args()
    rows = options.rows or [row.__name__ for row in USUAL]
    chart = options.chart and options.chart.absolute()
    for unknown in sorted(set(rows) - ROWS.keys()):
        parser.error(f"there is no row {unknown!r}. Choose from {', '.join(ROWS)}.")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    if chart and not {"threads", "processes"} <= set(rows):
        parser.error("--chart needs the rows threads and processes.")

    findings: dict[str, list[Finding]] = {}
    with open_rig(options.rounds) as rig:
        print(
            f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python "
            f"{platform.python_version()}, Redis {rig.redis.info()['redis_version']}. Medians of "
            f"{rig.rounds} rounds with their range, or of many samples with their middle half."
        )
        for name in rows:
            print(f"\n{name}: {ROWS[name].__doc__}", flush=True)
            began, findings[name] = time.monotonic(), []
            for finding in ROWS[name](rig):
                findings[name].append(finding)
                print(finding, flush=True)
            print(f"  (took {time.monotonic() - began:.0f} s)")

    targets = [found for row in findings.values() for found in row if isinstance(found, Target)]
    print(f"\n{sum(target.is_met for target in targets)} of {len(targets)} targets are met.")
    if chart:
        panels = {"In one process": "threads", "In child processes": "processes"}
        chart.write_text(draw({title: findings[name] for title, name in panels.items()}))


if __name__ == "__main__":
    main()
