"""The functions that the tests run as jobs."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time

from lowtide import Then
from lowtide.jobs.in_job import reporting


def add(a, b=0):
    return a + b


async def add_later(a, b):
    import asyncio

    await asyncio.sleep(0)
    reporting.report(tokens=3)
    return a + b


async def wait_for_ever():
    import asyncio

    print("waiting")
    await asyncio.sleep(600)


def chatter(text):
    print(text)
    print("on stderr", file=sys.stderr)
    return "the value"


def whereabouts():
    return {"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ)}


def fail(text):
    raise ValueError(text)


def unserializable(kind):
    return {"set": {1}, "nan": float("nan"), "huge": "x" * 2**20}[kind]


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def spend():
    reporting.report(cost=0.1, input_tokens=10)
    thread = threading.Thread(target=lambda: reporting.report(cost="0.2", follow_ups=["Call Ann"]))
    thread.start()
    thread.join()


def spend_and_hang():
    reporting.report(cost=2)
    print("so far so good")
    while True:
        try:  # noqa: SIM105
            time.sleep(600)
        except Exception:
            pass


def exit_politely():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print("ready")
    time.sleep(600)


def refuse(name, cost=None, **options):
    reporting.report(cost=cost)
    raise getattr(reporting, name)("said the provider", **options)


def leave_a_daemon(pid_file):
    script = f"sleep 600 & echo $! > {pid_file}"
    subprocess.run(["sh", "-c", script], start_new_session=sys.platform == "linux", check=True)


def leak(name):
    print(os.environ[name])
    return {"key": [os.environ[name]]}


def leak_by_failing(name):
    raise RuntimeError(f"401 for {os.environ[name]}")


def write_in_two_steps(name):
    with open(name, "w"):
        return Then(write_in_two_steps, args=["second"]) if name == "first" else None


@functools.wraps(add)
def add_decorated(*args, **kwargs):
    return add(*args, **kwargs)


def call_itself_wrongly(a):
    return call_itself_wrongly(a, a)
