"""The peak hours that providers have published, each with its source and the day it was read."""

from dataclasses import dataclass
from datetime import date


@dataclass(frozen=True, slots=True, kw_only=True)
class Preset:
    timezone: str
    windows: tuple[str, ...]
    holidays: tuple[str, ...] = ()
    holidays_known_through: date | None = None
    price_ratio: float  # the price in a peak, as a multiple of the price outside
    source: str
    as_of: date


PRESETS = {
    "deepseek": Preset(
        timezone="Asia/Shanghai",
        # Weekends are off peak even when they are make-up working days.
        windows=("Mon-Fri 09:00-12:00", "Mon-Fri 14:00-18:00"),
        # Chinese public holidays, which the State Council announces each November. These are
        # from its notice of 2026-11-05, as recorded by github.com/NateScarlet/holiday-cn.
        holidays=(
            "2027-01-01..2027-01-03",
            "2027-02-05..2027-02-13",
            "2027-04-03..2027-04-05",
            "2027-05-01..2027-05-05",
            "2027-06-09",
            "2027-09-15",
            "2027-10-01..2027-10-07",
        ),
        holidays_known_through=date(2027, 12, 31),
        price_ratio=2,
        source="api-docs.deepseek.com/quick_start/pricing, quoted by Seramys/dsh-costacean",
        as_of=date(2026, 12, 8),
    ),
    "zai": Preset(
        timezone="Asia/Shanghai",
        windows=("Mon-Fri 14:00-18:00",),
        price_ratio=2,
        source="the GLM Coding Plan, as reported in kenz1117/dsh-ui-usage-billing#38",
        as_of=date(2026, 9, 7),
    ),
}
