"""The line of a failed command's output that tells a person why."""

import re

from lowtide.base.text import one_line

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# What a runner of commands adds, which only says that another command has failed.
_RETELLING = re.compile(r"g?make(\[\d+\])?: (\*\*\* \[|Leaving|Entering)|npm \S+ A complete log|> ")
# The most telling first.
_SIGNS = (
    re.compile(r"^(FAILED|ERROR) \S+ - "),  # pytest's summary
    re.compile(r"^(E\s+)?[\w.]*(Error|Exception)( \[\w+\])?:|^not ok \d|^--- FAIL|panicked at"),
    re.compile(
        r"not found|No such file|Permission denied|\berror( TS\d+|\[\w+\])?:", re.IGNORECASE
    ),
    re.compile(r"(?<!\b0 )(?<![\w=-])(fail(ed|ing|ures?)?|errors?)\b(?!:? 0\b)", re.IGNORECASE),
)


def cause_in(output: str) -> str:
    """The last line is seldom it: that may be a count, or a command that was echoed late."""
    lines = [line.strip() for line in _COLOUR.sub("", output).splitlines() if line.strip()]
    lines = [line for line in lines if not _RETELLING.match(line)] or lines
    telling = (line for sign in _SIGNS for line in lines if sign.search(line))
    return one_line(next(telling, lines[-1] if lines else ""))
