"""The router's figures: python -m benchmarks.triage [FOLDER]

FOLDER holds issues_train.csv and issues_test.csv of the NLBSE'24 issue reports. Without it, only
speed is measured. docs/router.md has the method.
"""

import argparse
import csv
import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure, Finding, Target
from benchmarks.rig import BIN, Rig, open_rig, running, wait_until
from lowtide.dispatcher.router.inbox import Inbox
from lowtide.dispatcher.router.message import Message
from lowtide.dispatcher.router.triage.noise import NoiseFilter
from lowtide.dispatcher.router.triage.rules import Rules
from lowtide.dispatcher.router.triage.settings import TriageSettings
from lowtide.host.settings import load_settings
from lowtide.jobs.policy.fleet import apply
from lowtide.jobs.query.records import fetch_many

_ROUNDS = 5
_CHAT = [
    "thanks!",
    "收到，谢谢",
    "anyone up for lunch at 12? I know a new place near the station",
    "收到 500 报错，订单 {} 的支付页面打不开",
    "+1, it crashes for me too: open report {}, press export, and it keeps spinning",
    "never mind, it works now. I had an old token in my config since build {}",
    "下周的评审会改到周三下午三点，会议室 {}，请大家提前准备材料",
    "Since 2.{}.1 the import fails every time.\n1. Open a project\n2. Choose a large file\n"
    "Expected: it loads. Actual: TypeError in the log.\n```\nat parse (import.js:41)\n```",
]
_SETTINGS = """
[handlers.nap]
kind = "command"
argv = ["sleep", "0.35"]

[router.channels.chat]
kind = "webhook"
secret_env = "UNUSED"
senders = ["ada"]
handler = "nap"
"""


def filtering(name: str, texts: Sequence[str]) -> Figure:
    settings = TriageSettings()
    noise, rules = NoiseFilter(settings), Rules(settings.rules)

    def per_second() -> float:
        began = time.perf_counter()
        for text in texts:
            if not noise.why_noise(text):
                rules.score(text)
        return len(texts) / (time.perf_counter() - began)

    return Figure(f"both levels, {name}", "a second", [per_second() for _ in range(_ROUNDS)])


def six_jobs(rig: Rig) -> Figure:
    Path("lowtide.toml").write_text(_SETTINGS)
    apply(rig.store, load_settings().policy)
    with running([BIN / "lowtide", "dispatch"]), rig.workers("--slots", 3):
        spans = [_first_launch_to_last_end(rig, str(number)) for number in range(_ROUNDS)]
    return Figure("six 0.35 s jobs on three slots", "s", spans)


def _first_launch_to_last_end(rig: Rig, name: str) -> float:
    inbox, ended = Inbox(rig.store), rig.count("succeeded")
    messages = [
        Message(channel="chat", key=key, thread=key, sender="ada", text="go", is_addressed=True)
        for key in (f"{name}-{number}" for number in range(6))
    ]
    for message in messages:
        inbox.receive(message, timedelta(days=5))
    wait_until(lambda: rig.count("succeeded") == ended + 6, "the jobs", patience_s=30)
    jobs = fetch_many(rig.store, [str(inbox.get(m.id).state.job_id) for m in messages])
    first = min(job.started_at for job in jobs if job.started_at)
    return (max(job.receipt.ended_at for job in jobs if job.receipt) - first).total_seconds()


def issue_reports(folder: Path) -> Iterator[Finding | str]:
    """Bug against the rest, through the commands that a user runs."""
    csv.field_size_limit(2**31 - 1)
    texts = {}
    for split in ("train", "test"):
        with (folder / f"issues_{split}.csv").open(encoding="utf-8", newline="") as file:
            rows = [
                {"text": f"{row['title']}\n\n{row['body']}", "label": row["label"] == "bug"}
                for row in csv.DictReader(file)
            ]
        Path(f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        texts[split] = [str(row["text"]) for row in rows]
    yield filtering("issue reports", texts["train"])
    yield _scores("untrained rules, test split", _triage("eval", "test.jsonl"))
    began = time.perf_counter()
    yield _scores("model, cross-validated on the train split", _triage("train", "train.jsonl"))
    yield Figure("training", "s", [time.perf_counter() - began])
    yield _scores("model, test split", tested := _triage("eval", "test.jsonl"))
    yield Target("the model's F1", tested["f1"], "", at_least=0.8)


def _triage(*arguments: str) -> Any:
    return json.loads(subprocess.check_output([BIN / "lowtide", "triage", *arguments, "--json"]))


def _scores(name: str, found: dict[str, float]) -> str:
    shown = (f"{key} {found[key]:.3f}" for key in ("threshold", "precision", "recall", "f1"))
    return f"  {name}: {', '.join(shown)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.triage", description=__doc__)
    parser.add_argument("folder", nargs="?", type=lambda given: Path(given).absolute())
    folder = parser.parse_args().folder
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    chat = filtering("chat", [text.format(number) for number in range(1000) for text in _CHAT])
    print(chat, Target("messages", chat.median, "a second", at_least=5000), sep="\n")
    with open_rig(_ROUNDS) as rig:
        jobs = six_jobs(rig)
        print(jobs, Target("first launch to last end", jobs.median, "s", at_most=0.85), sep="\n")
        for finding in issue_reports(folder) if folder else ():
            print(finding, flush=True)


if __name__ == "__main__":
    main()
