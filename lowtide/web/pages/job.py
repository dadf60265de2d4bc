"""One job: what it was given, what it did, and what that cost."""

import json
import shlex
from typing import Any

from fastapi import APIRouter, Response

from lowtide.base.text import one_line
from lowtide.jobs.model import payload
from lowtide.web.pages.visit import MOST_SHOWN, Visiting

router = APIRouter()


@router.get("/jobs/{job_id}")
def job_page(visit: Visiting, job_id: str, whole: bool = False) -> Response:
    jobs = visit.service.jobs
    answer = jobs.why(job_id)
    job = answer.job
    returned = jobs.read_with_result(job_id)[1] if job.state == "succeeded" else None
    result = "" if returned is None else _as_text(returned)
    summary = job.receipt.summary if job.receipt else ""
    log, _ = jobs.log(job_id, 0 if whole else -MOST_SHOWN - 1)
    is_log_cut = not whole and len(log) > MOST_SHOWN
    if is_log_cut:  # It would begin within a line, a character or a colour's code.
        log = log.partition(b"\n")[2] or log
    family = jobs.family(job_id) if job.parent or job.children else None
    handler = visit.policy.handlers.get(job.handler or "") if visit.policy else None
    return visit.show(
        "job.html",
        now=answer.now,
        job=job,
        why=answer,
        awaited=jobs.read_many(answer.awaited),
        given=_describe(jobs.call(job_id)),
        takes_reply=handler and handler.is_agent and job.receipt and not job.reply,
        family=family,
        board=_as_text(family.board) if family and family.board else None,
        result=result,
        summary="" if summary == one_line(result) else summary,
        log=log.decode(errors="replace"),
        is_log_cut=is_log_cut,
        most_shown=None if whole else MOST_SHOWN,
    )


def _describe(call: payload.Call | None) -> str | None:
    if call is None:
        return None
    if call.function == payload.COMMAND:
        return shlex.join(map(str, call.args))
    if call.function == payload.HANDLER and len(call.args) == 1 and not call.kwargs:
        return _as_text(call.args[0])
    function = None if call.function == payload.HANDLER else call.function
    parts = {"function": function, "args": call.args, "kwargs": call.kwargs}
    given = {name: part for name, part in parts.items() if part}
    return _as_text(given) if given else ""


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
