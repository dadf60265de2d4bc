"""Schedules, as `status` and `plan` show them."""

from collections.abc import Iterable
from datetime import datetime

from lowtide.cli.output import Cell, when
from lowtide.dispatcher.schedules.state import Schedule


def schedule_table(
    schedules: Iterable[Schedule], now: datetime
) -> tuple[list[str], list[list[Cell]]]:
    return ["SCHEDULE", "CRON", "NEXT"], [
        [
            (schedule.name, "bold"),
            f"{schedule.cron} ({schedule.timezone})",
            (
                "; ".join(filter(None, [when(schedule.next_at, now) or "never", schedule.problem])),
                "yellow" if schedule.problem else "",
            ),
        ]
        for schedule in schedules
    ]
