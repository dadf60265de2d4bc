"""The variables that `lowtide up` needs, kept for when no shell is there to export them."""

import os
import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from lowtide.base.errors import UsageError
from lowtide.host.secret_names import named_in, secret_names
from lowtide.host.settings import Settings
from lowtide.jobs.kinds.agent.turns import AGENTS
from lowtide.jobs.policy.handlers import agents_among
from lowtide.jobs.process.patterns import is_pattern, matching

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_USUAL = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "XDG_STATE_HOME", "RQ_KEY_PREFIX"),
    *("TZ", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
)


def gather_variables(
    settings: Settings, also: Sequence[str], kept: Mapping[str, str]
) -> dict[str, str]:
    """From this process, or else as they were `kept`. Raises if one that is named has no value."""
    if not all(map(_NAME.fullmatch, also)):
        # Not echoed: what stands here by mistake is often the key itself.
        raise UsageError("--env takes a variable's name alone. Export its value first.")
    listed = [name for handler in settings.policy.handlers.values() for name in handler.variables]
    named = {*also, *own_variables(settings), *(name for name in listed if not is_pattern(name))}
    wanted = {*named, *kept, *_USUAL, *matching([*listed, "LOWTIDE_*"], os.environ)}
    for handler in agents_among(settings.policy.handlers).values():
        wanted.update(AGENTS[handler.agent].variables)
    available = {**kept, **os.environ}
    if missing := sorted(named - available.keys()):
        raise UsageError(
            f"The service would lack {', '.join(missing)}. Export that and try again; "
            "an empty value will do for one that this host does not need."
        )
    found = {name: available[name] for name in wanted & available.keys() if _NAME.fullmatch(name)}
    found.pop("LOWTIDE_CONFIG", None)
    if "LOWTIDE_HOME" in found:  # It may be relative to this shell's folder.
        found["LOWTIDE_HOME"] = str(settings.home)
    return dict(sorted(found.items()))


def own_variables(settings: Settings) -> set[str]:
    """Those that the settings name for lowtide's own use, and not for jobs."""
    return {*named_in(settings.policy), *secret_names(settings.dispatcher, settings.web)}


def write_variables(file: Path, variables: Mapping[str, str]) -> None:
    """For a shell to read. At no moment can another user open the file."""
    lines = "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items())
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as fresh:
        fresh.write(os.fsencode(lines))
    os.replace(fresh.name, file)


def read_variables(file: Path) -> dict[str, str]:
    if not file.exists():
        return {}
    try:
        words = shlex.split(os.fsdecode(file.read_bytes()), comments=True)
        return dict(word.split("=", 1) for word in words)
    except ValueError:
        raise UsageError(f"{file} has a line that is not NAME='value'. Mend it.") from None
