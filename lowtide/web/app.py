"""The routes, put together."""

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from lowtide.admission.errors import RedisUnavailable
from lowtide.admission.store import Store
from lowtide.metrics import CONTENT_TYPE, Exporter
from lowtide.settings import Settings
from lowtide.web.tokens import Tokens


def create_app(settings: Settings, store: Store, tokens: Tokens) -> FastAPI:
    app = FastAPI(openapi_url=None)
    exporter = Exporter(store)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(exporter.scrape(), media_type=CONTENT_TYPE)

    @app.get("/healthz")
    def healthz() -> Response:
        try:
            store.now()
        except RedisUnavailable:
            return JSONResponse({"redis": "down"}, 503)
        return JSONResponse({"redis": "up"})

    return app
