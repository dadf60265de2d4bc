"""Tells whether a job has left work running, which would count as the next job's."""

import sys
import threading
import time
from collections.abc import Set

_PATIENCE_S = 0.05
_LOOK_EVERY_S = 0.001


def leaves_a_thread(of_imports: Set[threading.Thread]) -> bool:
    """A thread that has just handed over its result needs a moment to end or to fall idle."""
    give_up_at = time.monotonic() + _PATIENCE_S
    while threading.active_count() > 1 and _any_at_work(of_imports):
        if time.monotonic() > give_up_at:
            return True
        time.sleep(_LOOK_EVERY_S)
    return False


def _any_at_work(of_imports: Set[threading.Thread]) -> bool:
    """An idle thread of a `ThreadPoolExecutor` does no harm. Of others, nobody can tell."""
    pool_loop = getattr(sys.modules.get("concurrent.futures.thread"), "_worker", None)
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread is threading.current_thread() or not (frame := frames.get(thread.ident or 0)):
            continue
        if pool_loop and getattr(thread, "_target", None) is pool_loop:
            waits = frame.f_code.co_name == "_worker" and frame.f_locals["work_queue"].empty()
            if not waits:
                return True
        elif thread not in of_imports:
            return True
    return False
