"""The page's views. They only read: their buttons call the API."""

from fastapi import APIRouter

from lowtide.web.pages import batches, branches, fleet, job, jobs, overview, spending, tenants


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    router.include_router(overview.routes())
    for views in (jobs, job, batches, branches, spending, tenants, fleet):
        router.include_router(views.router)
    return router
