"""What providers have published: addresses, some prices, and peak hours with a source and a day."""

from dataclasses import dataclass
from datetime import date
from functools import cache


@dataclass(frozen=True, slots=True, kw_only=True)
class Preset:
    timezone: str
    windows: tuple[str, ...]
    has_china_holidays_off: bool = False
    price_ratio: float  # the price in a peak, as a multiple of the price outside
    source: str
    as_of: date


PRESETS = {
    "deepseek": Preset(
        timezone="Asia/Shanghai",
        # Weekends are off peak even when they are make-up working days.
        windows=("Mon-Fri 09:00-12:00", "Mon-Fri 14:00-18:00"),
        has_china_holidays_off=True,
        price_ratio=2,
        source="DeepSeek's pricing page, as copied in the GitHub project Seramys/dsh-costacean",
        as_of=date(2026, 12, 8),
    ),
    "zai": Preset(
        timezone="Asia/Shanghai",
        windows=("Mon-Fri 14:00-18:00",),
        price_ratio=2,
        source="the GLM Coding Plan, as reported in GitHub issue kenz1117/dsh-ui-usage-billing#38",
        as_of=date(2026, 9, 7),
    ),
}

APIS = {
    "deepseek": {
        "openai": "https://api.deepseek.com",
        "anthropic": "https://api.deepseek.com/anthropic",
        "key_env": "DEEPSEEK_API_KEY",
    },
    "openai": {"openai": "https://api.openai.com/v1", "key_env": "OPENAI_API_KEY"},
    "anthropic": {"anthropic": "https://api.anthropic.com", "key_env": "ANTHROPIC_API_KEY"},
}

# Off-peak list prices of the models that cost more than their provider's usual one, by the
# beginnings of their names. These come before genai-prices, which lacks a provider's aliases.
DEARER_MODELS = {
    "deepseek": {
        # DeepSeek answers with Pro where a client asks for Opus.
        ("deepseek-v4-pro", "claude-opus"): {"input": "0.66", "cached": "0.022", "output": "1.98"},
    },
}


@cache
def china_holidays() -> frozenset[date]:
    """Those of the announced years. A wrong estimate for a later one would start jobs in a peak."""
    import holidays  # It is slow to import, and only a table of peaks needs it.

    calendar = holidays.country_holidays("CN", years=range(2020, 2100))
    # Only the State Council's notice can name a year's make-up working days.
    return frozenset(day for day in calendar if day.year <= max(calendar.weekend_workdays).year)
