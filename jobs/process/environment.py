"""What a job's process inherits from its worker: little, unless its handler lists more."""

import os
import shutil
from collections.abc import Iterable, Mapping

from lowtide.jobs.meter import real_keys
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.running.job import RunningJob

_HARMLESS = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ"),
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
)


def read_variables(names: Iterable[str]) -> dict[str, str]:
    return {name: value for name in names if (value := real_keys.read(name)) is not None}


def minimal_environment() -> dict[str, str]:
    # Unbuffered, or a Python program that is killed takes what it printed with it.
    return {"PATH": os.defpath, "PYTHONUNBUFFERED": "1", **read_variables(_HARMLESS)}


def job_variables(job: RunningJob, token: str | None = None) -> dict[str, str]:
    """A reused process has a `token` of its own, since its SDK clients outlive the job."""
    meter = job.meter
    variables = {
        "LOWTIDE_JOB_ID": job.id,
        "LOWTIDE_ATTEMPT": str(job.claim.job.attempt),
        "LOWTIDE_LINK": job.link,
    }
    for header, value in job.trace.items():
        variables[header.upper()] = value
    if meter and meter.apis:
        variables |= {FORMATS[sdk].key_variable: token or meter.token for sdk in meter.addresses}
    return variables


def through_meter(variables: Mapping[str, str], meter: JobMeter) -> dict[str, str]:
    """A handler's variables, with the meter's addresses."""
    kept = dict(variables)
    for name in ("NO_PROXY", "no_proxy"):
        kept[name] = ",".join(
            filter(None, [kept.get(name, kept.get(name.swapcase())), "127.0.0.1"])
        )
    return kept | {FORMATS[sdk].url_variable: url for sdk, url in meter.addresses.items()}


def find_program(name: str, directory: str) -> str | None:
    """A name is looked up on PATH, and a path is relative to `directory`."""
    if os.sep in name:
        name = os.path.join(directory, os.path.expanduser(name))
    found = shutil.which(name)
    return os.path.join(directory, found) if found else None


def explain_missing_program(name: str, directory: str) -> str:
    path = os.path.normpath(os.path.join(directory, os.path.expanduser(name)))
    if os.path.isfile(path) and os.sep not in name:
        return f"the program {name!r} is not on PATH; write './{name}' for the one in {directory}"
    if os.path.isfile(path):
        return f"{path} is not executable; run `chmod +x` on it"
    if " " in name and shutil.which(name.split()[0] if name.strip() else name):
        return f"there is no program {name!r:.80}; give each word by itself, or use `sh -c`"
    if os.sep in name:
        return f"the program {path} does not exist"
    return f"the program {name!r:.80} is not on the worker's PATH"
