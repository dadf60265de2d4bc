"""Following a batch, and downloading its results."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from lowtide.files.results import save
from lowtide.web.pages.visit import Visiting

_LATEST_JOBS = 10

router = APIRouter()


@router.get("/batches")
def batches_page(visit: Visiting, limit: Annotated[int, Query(ge=1, le=1000)] = 20) -> Response:
    batches = visit.service.batches.latest(limit)
    waits = visit.waits(batch.first_waiting for batch in batches)
    return visit.show("batches.html", batches=batches, waits=waits, limit=limit)


@router.get("/batches/{name}")
def batch_page(visit: Visiting, name: str) -> Response:
    jobs, batch = visit.service.jobs, visit.service.batches.read(name)
    reasons = jobs.why(batch.first_waiting).reasons if batch.first_waiting else []
    return visit.show(
        "batch.html",
        batch=batch,
        reasons=reasons,
        held_by=visit.service.batches.held_by(batch),
        jobs=visit.last_ended(_LATEST_JOBS, batch.name),
    )


@router.get("/batches/{name}/results.{kind}")
def results_file(visit: Visiting, name: str, kind: Literal["xlsx", "csv", "jsonl"]) -> Response:
    """The file is whole before it is sent, so that a failure cannot pass for its end."""
    found, folder = visit.service.batches.results(name), TemporaryDirectory(prefix="lowtide-")
    save(path := Path(folder.name, f"results.{kind}"), found.columns, found.rows)
    return FileResponse(path, filename=f"{name}.{kind}", background=BackgroundTask(folder.cleanup))
