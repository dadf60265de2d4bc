"""The base of every settings model, and the field types that they share."""

import os
import re
from collections.abc import Callable
from datetime import date, timedelta
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    ValidationInfo,
    model_validator,
)

from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.names import check_name
from lowtide.base.units import parse_duration, parse_money


def _check_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        # An abbreviation is ambiguous, and the name nearest to "CST" is that of UTC.
        places = [zone for zone in available_timezones() if "/" in zone]
        nearest = get_close_matches(name, places, n=1)
        hint = did_you_mean(name, nearest) if nearest else 'Write it like "Asia/Shanghai".'
        raise UsageError(f"{name!r} is not a time zone. {hint}") from None
    return name


def _check_positive(duration: timedelta) -> timedelta:
    if duration < timedelta(milliseconds=1):
        raise UsageError("the duration must be longer than zero.")
    return duration


def _check_size(size: int) -> int:
    if not 10**6 <= size <= 10**13:
        raise UsageError('give a size from 1 MB to 10 TB, like "500MB".')
    return size


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        # Not echoed: what stands here by mistake is often the secret itself.
        raise UsageError('give the name of a variable, like "API_KEY", and not its value.')
    return name


def _check_pattern(pattern: str) -> str:
    if not pattern.strip("*"):
        raise UsageError('a pattern needs a part of the name, like "APP_*".')
    _check_variable(pattern.replace("*", "_"))
    return pattern


def readable_by(parse: Callable[[str], object]) -> AfterValidator:
    """For a setting that is checked at once, but kept as it was written."""

    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


def kind_among(what: str, *kinds: str) -> BeforeValidator:
    """For a union of models, whose own error for a wrong `kind` would offer no help."""

    def check(given: Any) -> Any:
        if isinstance(given, dict) and "kind" not in given:
            raise UsageError(f"a {what} needs a `kind`: one of {', '.join(kinds)}.")
        if isinstance(given, dict) and (kind := given["kind"]) not in kinds:
            raise UsageError(f"{kind!r:.80} is no kind of {what}. {did_you_mean(str(kind), kinds)}")
        return given

    return BeforeValidator(check)


# For a list, where people write a single item bare.
ONE_OR_MANY = BeforeValidator(
    lambda given: [given] if isinstance(given, str | int | date) else given
)

Name = Annotated[str, AfterValidator(check_name)]
Variable = Annotated[str, AfterValidator(_check_variable)]
VariableOrPattern = Annotated[str, AfterValidator(_check_pattern)]
Url = Annotated[str, StringConstraints(pattern=r"^https?://")]
Priority = Annotated[int, Field(ge=-1000, le=1000)]
ZoneName = Annotated[str, AfterValidator(_check_zone)]
Money = Annotated[Decimal, BeforeValidator(parse_money)]
Size = Annotated[ByteSize, AfterValidator(_check_size), PlainSerializer(int)]
Duration = Annotated[
    timedelta, BeforeValidator(parse_duration), PlainSerializer(timedelta.total_seconds)
]
PositiveDuration = Annotated[Duration, AfterValidator(_check_positive)]


class Model(BaseModel):
    """Frozen settings that refuse an unknown key: a misspelt limit would be no limit."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = {field.alias or name for name, field in cls.model_fields.items()}
            for key in sorted(given.keys() - known):
                raise UsageError(f"unknown setting {key!r}. {did_you_mean(key, known)}")
        return given


def _beside_settings(path: Path, info: ValidationInfo) -> Path:
    return Path(os.path.abspath(Path((info.context or {}).get("base", ""), path.expanduser())))


FilePath = Annotated[Path, AfterValidator(_beside_settings)]
