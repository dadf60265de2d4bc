"""The JSON API. Its callers only name a configured handler, never a command or a function."""

from itertools import islice
from typing import Annotated, Any, cast, get_args, get_origin

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import PlainTextResponse

from lowtide.admission.scope import Scope
from lowtide.base.errors import UsageError, did_you_mean
from lowtide.jobs.control.control import Edit, Seen
from lowtide.jobs.model.carried import is_header
from lowtide.jobs.model.tracing import HEADERS
from lowtide.service.requests import make_request
from lowtide.service.selectors import Selectors
from lowtide.service.views import added_view, job_view, status_view, why_view
from lowtide.web import schemas
from lowtide.web.guard import Served
from lowtide.web.responses import json_reply

Limit = Annotated[int, Query(ge=1, le=1000)]


async def _refuse_unknown_query(request: Request) -> None:
    """If the query were ignored, `POST /pause?provider=x` would pause everything."""
    if request.method in ("POST", "PUT") and request.query_params:
        raise UsageError(f"A {request.method} takes its fields in a JSON body, not in the URL.")
    known = _query_types(request.scope["route"].dependant)
    for name in request.query_params:
        if name not in known:
            raise UsageError(f"There is no parameter {name!r:.80}. {did_you_mean(name, known)}")
        is_list = any(get_origin(it) is list for it in (known[name], *get_args(known[name])))
        if len(request.query_params.getlist(name)) > 1 and not is_list:
            raise UsageError(f"The parameter {name} is given twice. Give it once.")


def _query_types(dependant: Any) -> dict[str, Any]:
    types = {field.alias: field.field_info.annotation for field in dependant.query_params}
    for part in dependant.dependencies:
        types |= _query_types(part)
    return types


def new_router() -> APIRouter:
    return APIRouter(
        prefix="/api/v1",
        responses={
            "4XX": {"model": schemas.Error, "description": "Refused; nothing has changed"},
            503: {"model": schemas.Error, "description": "Redis is unavailable"},
        },
        dependencies=[Depends(_refuse_unknown_query)],
        generate_unique_id_function=lambda route: route.name,
    )


router = new_router()
_KNOWN_KEY = {"model": schemas.Submitted, "description": "The key was known; no job was added"}


@router.post(
    "/jobs", status_code=201, response_model=schemas.Submitted, responses={200: _KNOWN_KEY}
)
def submit_job(service: Served, submission: schemas.Submission, request: Request) -> Response:
    """With a `key`, sending it again makes no second job."""
    given = dict(submission)
    # A trace header that cannot be read is ignored, as W3C asks, since a proxy may have set it.
    if not given["traceparent"] and is_header("traceparent", request.headers.get("traceparent")):
        given |= {n: got for n in HEADERS if is_header(n, got := request.headers.get(n))}
    (job,) = service.jobs.submit([make_request({"target": given.pop("handler"), **given})])
    return json_reply(added_view(job), 200 if job.duplicate else 201)


@router.get("/jobs", response_model=schemas.Jobs)
def find_jobs(
    service: Served,
    where: Annotated[Any, Depends(schemas.Selectors)],
    limit: Limit = 50,
    cursor: str | None = None,
) -> Response:
    """The latest to change come first. The reply's `cursor` asks for the next page."""
    page = service.jobs.page(_selectors(where), limit, cursor)
    jobs = list(map(job_view, page.jobs))
    return json_reply({"jobs": jobs, "is_complete": page.cursor is None, "cursor": page.cursor})


@router.post("/jobs/cancel", response_model=schemas.Changed)
def cancel_jobs(service: Served, given: schemas.Many) -> Response:
    change = service.changes.as_of(given.as_of).cancel(_selectors(given.where))
    return json_reply(change.make(dry_run=given.dry_run))


@router.post("/jobs/delete", response_model=schemas.Deleted)
def delete_jobs(service: Served, given: schemas.Many) -> Response:
    """For operators. Remove the ended jobs, and every copy of their text. The money stays."""
    deletion = service.changes.as_of(given.as_of).delete(_selectors(given.where))
    return json_reply(deletion.make(dry_run=given.dry_run))


@router.post("/jobs/retry", response_model=schemas.Changed)
def retry_jobs(service: Served, given: schemas.RetryMany) -> Response:
    """For operators. Run the failed jobs again, or those of the state that is selected."""
    changes, where = service.changes.as_of(given.as_of), _selectors(given.where)
    change = changes.retry(where, fresh=given.fresh, template=given.template)
    return json_reply(change.make(dry_run=given.dry_run))


@router.post("/jobs/resolve", response_model=schemas.Changed)
def resolve_jobs(service: Served, given: schemas.ResolveMany) -> Response:
    """For operators. Decide about the jobs that need a person."""
    change = service.changes.as_of(given.as_of).resolve(_selectors(given.where), given.state)
    return json_reply(change.make(dry_run=given.dry_run))


@router.post("/jobs/edit", response_model=schemas.Changed)
def edit_jobs(service: Served, given: schemas.EditMany) -> Response:
    """For operators. Change the waiting jobs."""
    change = service.changes.as_of(given.as_of).edit(_selectors(given.where), _edit(given))
    return json_reply(change.make(dry_run=given.dry_run))


@router.get("/jobs/{job_id}", response_model=schemas.JobWithResult)
def read_job(service: Served, job_id: str) -> Response:
    job, result = service.jobs.read_with_result(job_id)
    return json_reply(job_view(job) | {"result": result})


@router.get("/jobs/{job_id}/why", response_model=schemas.Why)
def explain_job(service: Served, job_id: str) -> Response:
    """Why it waits, and until when."""
    return json_reply(why_view(service.jobs.why(job_id)))


@router.get("/jobs/{job_id}/log", response_class=PlainTextResponse)
def read_job_log(service: Served, job_id: str) -> str:
    return service.jobs.log(job_id)[0].decode(errors="replace")


@router.post("/jobs/{job_id}/cancel", response_model=schemas.Job)
def cancel_job(service: Served, job_id: str, given: schemas.Decision | None = None) -> Response:
    """A waiting job ends at once. One that is under way ends when its worker has stopped it."""
    return json_reply(job_view(service.jobs.cancel(job_id, _seen(given))))


@router.post("/jobs/{job_id}/retry", response_model=schemas.Job)
def retry_job(service: Served, job_id: str, given: schemas.Retry | None = None) -> Response:
    """For operators. Run a job again that ended without success."""
    fresh = bool(given and given.fresh)
    return json_reply(job_view(service.jobs.retry(job_id, _seen(given), fresh=fresh)))


@router.post(
    "/jobs/{job_id}/reply",
    status_code=201,
    response_model=schemas.Submitted,
    responses={200: _KNOWN_KEY},
)
def reply_to_job(service: Served, job_id: str, given: schemas.Reply) -> Response:
    """Answer or correct an agent whose job has ended. The new job goes on in its session."""
    job = service.jobs.reply(job_id, given.text, key=given.key, if_version=given.if_version)
    return json_reply(added_view(job), 200 if job.duplicate else 201)


@router.post("/jobs/{job_id}/resolve", response_model=schemas.Job)
def resolve_job(service: Served, job_id: str, given: schemas.Resolution) -> Response:
    """For operators. Decide about a job that needs a person."""
    job = service.jobs.resolve(job_id, given.state, given.remote_id, _seen(given))
    return json_reply(job_view(job))


@router.post("/jobs/{job_id}/correct", response_model=schemas.Job)
def correct_job(service: Served, job_id: str, given: schemas.Correction) -> Response:
    """For operators. Replace a wrong charge, in budgets and usage alike."""
    job = service.jobs.correct(job_id, given.cost, given.tokens, given.reason, _seen(given))
    return json_reply(job_view(job))


@router.post("/jobs/{job_id}/edit", response_model=schemas.Job)
def edit_job(service: Served, job_id: str, given: schemas.Edit) -> Response:
    """For operators. Change a waiting job. It keeps its place in line."""
    return json_reply(job_view(service.jobs.edit(job_id, _edit(given), _seen(given))))


def _selectors(given: Any) -> Selectors:
    return cast(Selectors, dict(given))


def _edit(given: schemas.Edit | schemas.EditMany) -> Edit:
    return Edit(given.priority, given.to, given.max_cost, given.allow_peak)


def _seen(given: schemas.Decision | None) -> Seen:
    return Seen(given.if_state, given.if_version) if given else Seen()


@router.get("/jobs/{job_id}/diff", response_class=PlainTextResponse)
def read_job_diff(service: Served, job_id: str, stat: bool = False) -> str:
    """For operators. What the job changed in its repository, as a patch."""
    return service.review.diff(job_id, stat=stat).decode(errors="replace")


@router.post("/jobs/{job_id}/keep", response_model=schemas.Reviewed)
def keep_job(service: Served, job_id: str, given: schemas.Review | None = None) -> Response:
    """For operators. Merge the job's branch into its base, or change nothing and say why."""
    return json_reply(service.review.keep(job_id, if_diff=given.if_diff if given else None))


@router.post("/jobs/keep", response_model=schemas.Kept)
def keep_jobs(service: Served, given: schemas.Keep) -> Response:
    """For operators. Keep each in turn. A refusal does not stop the rest."""
    return json_reply(service.review.keep_all(given.ids))


@router.post("/jobs/{job_id}/drop", response_model=schemas.Reviewed)
def drop_job(service: Served, job_id: str, given: schemas.Drop | None = None) -> Response:
    """For operators. Discard the job's branch and worktree."""
    return json_reply(service.review.drop(job_id, **dict(given or {})))


@router.get("/batches", response_model=list[schemas.Batch])
def find_batches(service: Served, limit: Limit = 20) -> Response:
    """For operators. The latest to change come first."""
    return json_reply(service.batches.latest(limit))


@router.get("/batches/{name}", response_model=schemas.Batch)
def read_batch(service: Served, name: str) -> Response:
    """For operators. What `lowtide batch NAME --json` prints."""
    return json_reply(service.batches.read(name))


@router.get("/batches/{name}/results", response_model=schemas.Results)
def read_results(
    service: Served, name: str, offset: Annotated[int, Query(ge=0, le=10**9)] = 0, limit: Limit = 50
) -> Response:
    """For operators. Its rows in input order, each with its state, result, error and cost."""
    found = service.batches.results(name, offset)
    rows, is_complete = list(islice(found.rows, limit)), next(found.rows, None) is None
    return json_reply({"columns": found.columns, "rows": rows, "is_complete": is_complete})


@router.post("/batches/{name}/budget", response_model=schemas.Batch)
def set_batch_budget(service: Served, name: str, given: schemas.Budget) -> Response:
    """For operators. Set what all of its jobs may cost."""
    return json_reply(service.batches.set_budget(name, given.budget))


@router.get("/status", response_model=dict[str, Any])
def read_fleet(service: Served) -> Response:
    """For operators. What `lowtide status --json` prints."""
    return json_reply(status_view(*service.fleet.status()))


@router.get("/spend", response_model=list[schemas.Spent])
def read_spend(
    service: Served,
    since: str | None = None,
    until: str | None = None,
    by: Annotated[list[str] | None, Query()] = None,
    tenant: str | None = None,
) -> Response:
    """What `lowtide spend --json` prints. Each row also has the field that each `by` names."""
    return json_reply(service.spend.read(since, until, by or "provider", tenant).rows)


@router.post("/pause", response_model=schemas.Paused)
def pause_scope(service: Served, given: schemas.PauseRequest | None = None) -> Response:
    """For operators. Once this has answered, nothing in the scope is admitted."""
    given = given or schemas.PauseRequest()
    scope = Scope.of(given.provider, given.account, given.tenant)
    return json_reply(service.fleet.pause(scope, given.reason, given.duration, given.if_version))


@router.post("/resume", response_model=schemas.Resumed)
def resume_scope(service: Served, given: schemas.ScopeRequest | None = None) -> Response:
    """For operators. Lift the scope's own pause and hold, and close its breaker."""
    given = given or schemas.ScopeRequest()
    scope = Scope.of(given.provider, given.account, given.tenant)
    return json_reply(service.fleet.resume(scope, given.if_version))


@router.get("/audit", response_model=list[schemas.AuditEntry])
def read_audit_log(service: Served, limit: Limit = 50) -> Response:
    """For operators. The latest pauses, holds, decisions and policy changes, oldest first."""
    return json_reply(service.fleet.audit(limit))
