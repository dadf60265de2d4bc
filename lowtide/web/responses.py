"""JSON replies, and errors as replies."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.jobs.query.batches import NoSuchBatch
from lowtide.jobs.query.records import NoSuchJob
from lowtide.service.caller import Forbidden
from lowtide.service.tenants import NoSuchTenant
from lowtide.service.views import plain
from lowtide.store.failures import ScriptError
from lowtide.web.rendering import render

UNAVAILABLE = "The job store is unavailable. Try again later."  # all that a tenant is told

_STATUS_OF = {
    UsageError: 400,
    Forbidden: 403,
    NoSuchJob: 404,
    NoSuchBatch: 404,
    NoSuchTenant: 404,
    RedisUnavailable: 503,
    ScriptError: 500,
}
_CONFLICT = 409  # the request is sound, but the job's or the backlog's state refuses it


def json_reply(value: Any, status: int = 200) -> Response:
    # As ASCII, since a job's text may hold what UTF-8 cannot.
    return Response(json.dumps(value, default=plain), status, media_type="application/json")


def error_reply(message: str, status: int) -> Response:
    return json_reply({"error": message}, status)


def answer_error(request: Request, error: Exception) -> Response:
    is_page = getattr(request.state, "is_page", False)
    if isinstance(error, RequestValidationError):
        error = UsageError(_explain(error.errors()[0]))
    if isinstance(error, HTTPException):
        if is_page:
            return render("problem.html", error.status_code, problem=f"{error.detail}.")
        reply = error_reply(f"{error.detail}.", error.status_code)
        reply.headers.update(error.headers or {})
        return reply
    assert isinstance(error, LowtideError)
    status = next((code for kind, code in _STATUS_OF.items() if isinstance(error, kind)), _CONFLICT)
    if is_page:
        page = "sign-in.html" if isinstance(error, Forbidden) else "problem.html"
        return render(page, status, problem=str(error))
    caller = getattr(request.state, "caller", None)
    if isinstance(error, RedisUnavailable | ScriptError) and not (caller and caller.is_operator):
        return error_reply(UNAVAILABLE, 503)
    return error_reply(str(error), status)


def _explain(problem: dict[str, Any]) -> str:
    if problem["type"] == "json_invalid":
        return f"The body is not JSON: {problem['ctx']['error']} at character {problem['loc'][1]}."
    cause = problem["msg"].removeprefix("Value error, ").replace("unknown setting", "No field")
    cause += "" if cause.endswith((".", "?")) else "."
    if field := problem["loc"][1:2]:
        return f"{field[0]}: {cause}"
    return cause if problem["type"] == "value_error" else "The body must be a JSON object."
