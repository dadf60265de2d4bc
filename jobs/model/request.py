"""What a producer asks for: a job before it is checked and stored, and the options of a job.

An option is declared here and nowhere else. `submit`, `lowtide add`, job files and the API all
derive theirs from `Options`, and one that is `stored` reaches the worker by itself.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Annotated, Any, Literal, Protocol, TypedDict, Unpack, cast, get_type_hints

from lowtide.base.errors import UsageError, quoted
from lowtide.base.names import check_name
from lowtide.base.units import from_micros, parse_duration, parse_money, to_micros, to_ms
from lowtide.jobs.model.carried import check_header, check_object

MOST_AWAITED = 20_000

Kind = Literal[
    "text", "path", "name", "whole", "flag", "amount", "duration", "time", "duration|time", "jobs"
]
CarriedKind = Literal["object", "header"]


@dataclass(frozen=True)
class Option:
    kind: Kind | CarriedKind
    help: str
    group: str | None = None  # its heading in `lowtide add --help`
    stored: str | None = None  # the field of the job's record; a handler may have a default for it
    bounds: tuple[int, int] = (0, 10**12)  # of a whole number
    for_tenants: bool = False  # whether a tenant's token may set it
    # Whether a job file's column of this name sets it. A new option is none, since users' files
    # may have data of their own under its name.
    is_column: bool = False


Span = str | float | timedelta | None
Moment = str | datetime | None


class Options(TypedDict, total=False):
    """None stands for an option that is not given."""

    key: Annotated[
        str | None,
        Option("text", "Adding the same key again adds nothing.", for_tenants=True, is_column=True),
    ]
    title: Annotated[
        str | None, Option("text", "What the receipt calls it.", for_tenants=True, is_column=True)
    ]
    batch: Annotated[str | None, Option("name", "The batch that it joins.", "Batch")]
    provider: Annotated[
        str | None, Option("name", "The service that it draws on.", "Whose", is_column=True)
    ]
    account: Annotated[
        str | None, Option("name", "The provider's account.", "Whose", is_column=True)
    ]
    tenant: Annotated[str | None, Option("name", "Whom it is for.", "Whose", is_column=True)]
    priority: Annotated[
        int,
        Option(
            "whole",
            "Higher goes first, from -1000 to 1000.",
            "When",
            bounds=(-1000, 1000),
            is_column=True,
        ),
    ]
    delay: Annotated[
        Span, Option("duration", "Start no sooner.", "When", for_tenants=True, is_column=True)
    ]
    at: Annotated[
        Moment, Option("time", "Start no sooner.", "When", for_tenants=True, is_column=True)
    ]
    deadline: Annotated[
        Span | Moment,
        Option("duration|time", "The latest start.", "When", for_tenants=True, is_column=True),
    ]
    allow_peak: Annotated[bool, Option("flag", "Start in a peak too.", "When", is_column=True)]
    by: Annotated[
        Span | Moment,
        Option("duration|time", "Finish by this, in the cheapest way.", "When", is_column=True),
    ]
    after: Annotated[
        Sequence[Any] | None,  # of ids, or of handles that have one
        Option("jobs", "Start when this job has succeeded. Repeat it for more.", "When"),
    ]
    run_anyway: Annotated[
        bool | None,
        Option("flag", "Start even if one of those fails.", "When", "lt_run_anyway"),
    ]
    timeout: Annotated[
        Span, Option("duration", "Stop it after this.", "How", "lt_timeout", is_column=True)
    ]
    cost: Annotated[
        str | float | Decimal | None,
        Option("amount", "Its estimated cost.", "How", "lt_cost", is_column=True),
    ]
    max_cost: Annotated[
        str | float | Decimal | None,
        Option("amount", "Stop it at this cost.", "How", "lt_max_cost"),
    ]
    repo: Annotated[str | None, Option("path", "The git repository to work on.", "How", "lt_repo")]
    tokens: Annotated[
        int | None, Option("whole", "Its estimated tokens.", "How", "lt_tokens", is_column=True)
    ]
    retries: Annotated[
        int | None,
        Option(
            "whole", "Run it again if it fails.", "How", "lt_retries", (0, 1000), is_column=True
        ),
    ]
    backoff: Annotated[
        Span, Option("duration", "The first wait to retry.", "How", "lt_backoff", is_column=True)
    ]
    idempotent: Annotated[
        bool | None,
        Option(
            "flag",
            "It may run again if its worker is lost.",
            "How",
            "lt_idempotent",
            is_column=True,
        ),
    ]
    metadata: Annotated[
        Mapping[str, Any] | None,
        Option("object", "JSON of your own.", "Carried along", "lt_metadata", for_tenants=True),
    ]
    traceparent: Annotated[
        str | None,
        Option("header", "The W3C trace.", "Carried along", "lt_traceparent", for_tenants=True),
    ]
    tracestate: Annotated[
        str | None,
        Option("header", "That trace's state.", "Carried along", "lt_tracestate", for_tenants=True),
    ]


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
}
_STORED = {option.stored: name for name, option in OPTIONS.items() if option.stored}


@dataclass(init=False, slots=True)
class JobRequest:
    """One of `target` (a handler's name or a function's dotted path) and `argv` says what runs."""

    target: str | None
    argv: Sequence[str] | None
    args: Sequence[Any]  # a job made from text has that text as its only argument
    kwargs: Mapping[str, Any]
    options: Options
    id: str | None  # chosen by the dispatcher; a job that already has it is left as it is
    serial: str | None  # jobs that share this name run one at a time, oldest first
    origin: Mapping[str, Any] | None  # where the job came from; comes back in its receipt
    row: Mapping[str, Any] | None  # its own columns, which come back in its batch's results
    offered: Mapping[str, Any] | None  # the columns that its function may ask for as arguments
    replies_to: Mapping[str, str] | None  # the `job` that it follows, `by` whom, what was `said`
    builds_on: Sequence[str]  # ended jobs whose branches it starts from, as with `after`

    def __init__(
        self,
        *,
        target: str | None = None,
        argv: Sequence[str] | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        id: str | None = None,
        serial: str | None = None,
        origin: Mapping[str, Any] | None = None,
        row: Mapping[str, Any] | None = None,
        offered: Mapping[str, Any] | None = None,
        replies_to: Mapping[str, str] | None = None,
        builds_on: Sequence[str] = (),
        **options: Unpack[Options],
    ) -> None:
        self.replies_to, self.builds_on = replies_to, builds_on
        self.target, self.argv, self.args = target, argv, args
        self.kwargs = {} if kwargs is None else kwargs
        self.id, self.serial, self.origin = id, serial, origin
        self.row, self.offered = row, offered
        self.options = cast(Options, {k: v for k, v in options.items() if v is not None})


def check_whole(name: str, number: Any) -> int:
    least, most = OPTIONS[name].bounds
    if type(number) is not int or not least <= number <= most:
        raise UsageError(
            f"{name} must be a whole number from {least} to {most}, not {quoted(number)}."
        )
    return number


def check_length_ms(name: str, given: Any) -> int:
    if (length_ms := to_ms(parse_duration(given))) < 1:
        raise UsageError(f"The {name} must be longer than zero.")
    return length_ms


def ids_of(after: Any) -> list[str]:
    jobs = after if isinstance(after, list | tuple) else [after]
    if len(jobs) > MOST_AWAITED:
        raise UsageError(f"A job may wait for {MOST_AWAITED:,} others, not {len(jobs):,}.")
    return [check_name(getattr(job, "id", job), "job id") for job in jobs]


def _check_path(name: str, given: Any) -> str:
    path = str(given) if isinstance(given, PurePath) else given
    if not (isinstance(path, str) and path.isprintable() and 0 < len(path) <= 4096):
        raise UsageError(f"{name} must be a path, not {quoted(given)}.")
    return path


_TO_STORED: dict[str, Any] = {
    "path": _check_path,
    "object": check_object,
    "header": check_header,
    "whole": check_whole,
    "duration": check_length_ms,
    "amount": lambda _, amount: to_micros(parse_money(amount)),
    "flag": lambda _, is_set: "1" if is_set else "0",
}
_FROM_STORED: dict[str, Any] = {
    "path": str,
    "object": json.loads,
    "header": str,
    "whole": int,
    "duration": lambda ms: timedelta(milliseconds=int(ms)),
    "amount": lambda micros: from_micros(int(micros)),
    "flag": "1".__eq__,
}


def store_options(options: Options) -> dict[str, Any]:
    """Check the options that are stored, and return them as fields of the job's record."""
    return {
        field: _TO_STORED[OPTIONS[name].kind](name, given)
        for name, given in options.items()
        if (field := OPTIONS[name].stored)
    }


class Defaults(Protocol):
    def default_of(self, option: str) -> Any: ...


def option_in_force(name: str, fields: Mapping[str, Any], handler: Defaults | None) -> Any:
    """A stored option: the job's own value, or else that of its handler."""
    option = OPTIONS[name]
    if option.stored and option.stored in fields:
        return _FROM_STORED[option.kind](fields[option.stored])
    return handler.default_of(name) if handler else None


def only_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a job's record that `option_in_force` reads."""
    return {field: fields[field] for field in _STORED.keys() & fields.keys()}
