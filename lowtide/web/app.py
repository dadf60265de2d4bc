"""The routes, put together."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.host.settings import Settings
from lowtide.service import Service
from lowtide.store import Store
from lowtide.web import api, pages, tenants
from lowtide.web.guard import Guard
from lowtide.web.hooks import hook_routes
from lowtide.web.metrics import CONTENT_TYPE, Exporter
from lowtide.web.responses import answer_error, json_reply
from lowtide.web.tokens import Tokens


def create_app(settings: Settings, store: Store, tokens: Tokens) -> FastAPI:
    # FastAPI's own pages about the API load their scripts from a CDN.
    app = FastAPI(title="lowtide", version=version("lowtide"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, tokens=tokens)
    for kind in (LowtideError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, answer_error)
    app.state.service = Service(store, settings.policy)
    app.include_router(api.router)
    app.include_router(tenants.router)
    app.include_router(hook_routes(settings, store))
    app.include_router(pages.routes())
    exporter = Exporter(store)

    @app.get("/metrics", include_in_schema=False)
    def metrics(request: Request) -> Response:
        text = exporter.scrape()
        if not request.state.sees_tenants:
            text = _without_tenants(text)
        return Response(text, media_type=CONTENT_TYPE)

    @app.api_route("/healthz", methods=["GET", "HEAD"], include_in_schema=False)
    def healthz() -> Response:
        try:
            with store.errors():
                store.redis.ping()
        except RedisUnavailable:
            return json_reply({"redis": "down"}, 503)
        return json_reply({"redis": "up"})

    return app


def _without_tenants(scraped: bytes) -> bytes:
    """Every series of a tenant has this label."""
    kept = (line for line in scraped.splitlines(keepends=True) if b'scope="tenant"' not in line)
    return b'# Tenants are shown to a token with role = "metrics".\n' + b"".join(kept)
