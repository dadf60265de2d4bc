"""What a job reported while it ran, added up."""

import threading
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from lowtide.admission.usage import Usage
from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.text import one_line
from lowtide.jobs.in_job.reporting import TURNED_AWAY, parse_follow_ups, parse_wait
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.reported import USAGE_FIELDS, Reported
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.query.log import Log

MOST_FOLLOW_UPS = 5
_FOLLOW_UP_LENGTH = 300
_MOST_COMPLAINTS = 20
_FIELDS = (*USAGE_FIELDS, "follow_ups", "hold", "retry_after")
_NOTHING = Reported()  # only ever copied


class Reports:
    hold: Hold | None = None
    worked = False  # set where a job is known to have done something, at whatever cost
    follow_ups: Sequence[str] = ()
    _used = _earlier_turns = _NOTHING
    _complaints: frozenset[str] = frozenset()

    def __init__(self, log: Log, secrets: Secrets, meter: JobMeter | None = None) -> None:
        self._log, self._secrets, self._meter = log, secrets, meter
        self._lock = threading.Lock()  # a job's own threads may report at once

    @property
    def spent(self) -> bool:
        return self.worked or bool(self._used) or bool(self._meter and self._meter.bill.paid.calls)

    @property
    def is_empty(self) -> bool:
        return self._used is _NOTHING and not (self.worked or self.hold)

    @property
    def usage(self) -> Usage:
        return self._used.usage()

    def add(self, *entries: dict[str, Any], afresh: bool = False) -> None:
        """Take every field that makes sense, and say in the log why another does not.

        With `afresh`, the entries are totals, which replace all the use that was reported before.
        """
        with self._lock:
            if afresh:
                self._used = deepcopy(self._earlier_turns)
            elif self._used is _NOTHING:
                self._used = Reported()
            for entry in entries:
                for name, value in entry.items():
                    try:
                        if value is not None:
                            self._add_field(name, value, entry)
                    except UsageError as error:
                        self.complain(f"{name!r:.40}: {error}")
            if self._meter and any(entry.keys() & USAGE_FIELDS for entry in entries):
                self._meter.report(self.usage)

    def start_turn(self) -> None:
        """What was reported so far stands, whatever totals come next."""
        self._earlier_turns, self.hold = deepcopy(self._used), None

    def _add_field(self, name: str, value: Any, entry: dict[str, Any]) -> None:
        if name in USAGE_FIELDS:
            self._used.add(name, entry)
        elif name == "problems" and isinstance(value, list):  # as `report` found them
            for problem in value:
                self.complain(str(problem))
        elif name == "follow_ups":
            masked = map(self._secrets.mask, parse_follow_ups(value))
            texts = (one_line(text, _FOLLOW_UP_LENGTH) for text in masked)
            distinct = dict.fromkeys([*self.follow_ups, *filter(None, texts)])
            self.follow_ups = list(distinct)[:MOST_FOLLOW_UPS]
        elif name == "retry_after":
            self.hold = replace(self.hold or Hold("rate_limited"), seconds=parse_wait(value))
        elif name == "hold":
            if value not in list(TURNED_AWAY):
                hint = did_you_mean(str(value), TURNED_AWAY)
                raise UsageError(f"unknown hold {value!r:.40}. {hint}")
            self.hold = replace(self.hold, kind=value) if self.hold else Hold(value)
        else:
            raise UsageError(f"unknown field. {did_you_mean(name, _FIELDS)}")

    def complain(self, problem: str) -> None:
        if problem in self._complaints or len(self._complaints) >= _MOST_COMPLAINTS:
            return
        self._complaints |= {problem}
        self._log.note(self._secrets.mask(f"ignored in the job's report: {problem}"))
