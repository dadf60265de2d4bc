"""Schedules, as `status` and `plan` show them."""

from collections.abc import Iterable
from datetime import datetime

from lowtide.cli.output import Cell, when
from lowtide.dispatcher.schedules.state import Schedule


def schedule_table(
    schedules: Iterable[Schedule], now: datetime
) -> tuple[list[str], list[list[Cell]]]:
    return ["SCHEDULE", "CRON", "NEXT"], [
        [(schedule.name, "bold"), f"{schedule.cron} ({schedule.timezone})", _next(schedule, now)]
        for schedule in schedules
    ]


def _next(schedule: Schedule, now: datetime) -> Cell:
    troubles = [schedule.problem] if schedule.problem else []
    if schedule.has_failed:
        troubles.append(f"its latest job, {schedule.last_job}, ended as {schedule.last_state}")
    words = "; ".join([when(schedule.next_at, now) or "never", *troubles])
    return words, "yellow" if troubles else ""
