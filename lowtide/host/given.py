"""lowtide.toml and the LOWTIDE_* variables as they are given, before any model has checked them.

That is enough to find Redis, which is all that most commands need of the settings.
"""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from lowtide.base.errors import UsageError
from lowtide.base.textfile import MIB, read_text
from lowtide.host.private_socket import PrivateSocket
from lowtide.host.starting import await_start

FILE_NAME = "lowtide.toml"
DEFAULT_HOME = Path(".lowtide")
PREFIX = "LOWTIDE_"

_MOST_BYTES = 4 * MIB
_MOST_NESTING = 20
_MOST_DIGITS = 30
TOO_DEEP = f"is nested over {_MOST_NESTING} deep. No setting needs that."
_TOO_LONG = f"has a number of over {_MOST_DIGITS} digits. No setting needs that."
# The parser's time grows with the square of a dotted key's length.
_DEEP_KEY = re.compile(
    r"""(?m)^[ \t[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){200}"""
)
_CONFIG = "LOWTIDE_CONFIG"


def settings_path() -> Path:
    """Where the settings file is looked for."""
    return _absolute(os.environ.get(_CONFIG) or FILE_NAME)


def read_file(path: Path | None = None) -> tuple[Path, bool, dict[str, Any]]:
    """Where the file is looked for, whether it is there, and what it says."""
    file = _absolute(path) if path else settings_path()
    found = bool(path or os.environ.get(_CONFIG)) or os.path.lexists(file)
    in_file = _read_toml(file) if found else {}
    check_shape(in_file, str(file))
    return file, found, in_file


def read_variables() -> dict[str, Any]:
    """By their names in lower case, without the prefix."""
    given: dict[str, Any] = {
        name[len(PREFIX) :].lower(): value
        for name, value in os.environ.items()
        if name.upper().startswith(PREFIX) and value and name != _CONFIG
    }
    if "home" in given:  # a shell's paths are relative to its own directory, not to the file
        given["home"] = _absolute(given["home"])
    return given


def find_server() -> str | None:
    """The URL of Redis. If None, the checked settings can tell what is wrong."""
    file, _, in_file = read_file()
    given = in_file | read_variables()
    url, home = given.get("redis_url", ""), given.get("home", DEFAULT_HOME)
    if not (isinstance(url, str) and isinstance(home, str | Path)):
        return None
    return running_at(url, _absolute(file.parent / os.path.expanduser(home)))


def running_at(redis_url: str | None, home: Path) -> str | None:
    """The URL that is set, or else that of the private server, if it runs or is starting."""
    if redis_url:
        return redis_url
    await_start(home)
    private = PrivateSocket(home)
    return private.url if private.is_listening() else None


def _absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _read_toml(file: Path) -> dict[str, Any]:
    text = read_text(file, encoding="utf-8", most_bytes=_MOST_BYTES)  # as TOML is by definition
    if _DEEP_KEY.search(text):
        raise UsageError(f"{file} {TOO_DEEP}")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The line is not quoted, since it may hold a password.
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else ""
        raise UsageError(f"{file} is not valid TOML: {error}. {_toml_hint(error, line)}") from None
    except RecursionError:
        raise UsageError(f"{file} {TOO_DEEP}") from None
    except ValueError:  # Python's own limit on digits
        raise UsageError(f"{file} {_TOO_LONG}") from None


def check_shape(value: Any, origin: str, depth: int = 0) -> None:
    if depth > _MOST_NESTING:
        raise UsageError(f"{origin} {TOO_DEEP}")
    if isinstance(value, int) and abs(value) >= 10**_MOST_DIGITS:
        raise UsageError(f"{origin} {_TOO_LONG}")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_shape(item, origin, depth + 1)


def _toml_hint(error: Exception, line: str) -> str:
    if re.search("twice|overwrite", str(error)):
        return "Give each key and table once."
    if re.search("[“”‘’＝，\u00a0\u3000]", line):
        return "Replace its typographic quotes, spaces or punctuation with plain ones."
    if "\\" in line:
        return "Put text that has a backslash in 'single quotes'."
    return 'Write settings like name = "text", count = 2 or run = true.'
