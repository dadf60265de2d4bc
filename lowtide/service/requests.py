"""From what a door was given to the request for a job."""

from collections.abc import Mapping
from typing import Any

from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.names import column_name
from lowtide.jobs.in_job.naming import path_of
from lowtide.jobs.in_job.typed import handler_of, signature_if_typed
from lowtide.jobs.model.request import OPTIONS, JobRequest

_KEYWORDS = {*OPTIONS, "target", "text", "args", "kwargs", "row"}


def make_request(given: Mapping[str, Any]) -> JobRequest:
    """From a JobRequest's arguments, where `text` may stand for the only one of `args`."""
    given = {name: value for name, value in given.items() if value is not None}
    if "text" in given:
        if not isinstance(given["text"], str) or given.get("args"):
            raise UsageError("Give a job one text, or else its arguments as `args`.")
        given["args"] = [given.pop("text")]
    if (row := given.get("row")) is not None:
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise UsageError('A row is a dict of its columns, like {"customer": 17}.')
        given |= {"row": dict(row), "offered": {column_name(k): v for k, v in row.items()}}
    return JobRequest(**given)


def request_from_python(given: dict[str, Any]) -> JobRequest:
    """From the arguments of `submit`, whose target may be a function, and a typed one."""
    for name in given.keys() - _KEYWORDS:
        raise UsageError(f"There is no option {name!r}. {did_you_mean(str(name), _KEYWORDS)}")
    if callable(target := given.get("target")):
        given["target"] = handler_of(target) or path_of(target)
    signature, request = signature_if_typed(target), make_request(given)
    if signature:
        request.args, request.kwargs = signature.dump_arguments(request.args, request.kwargs)
    return request
