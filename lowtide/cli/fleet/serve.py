"""`lowtide serve`"""

import logging
import threading
from typing import Annotated

import typer

from lowtide.cli.context import connect, on_stop_signals
from lowtide.host.settings import load_settings
from lowtide.host.web_settings import DEFAULT_LISTEN

logger = logging.getLogger(__name__)

Listen = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Where to listen.", show_default=DEFAULT_LISTEN),
]


def serve(listen: Listen = None) -> None:
    """Serve the status page, the API, /metrics and /healthz."""
    from lowtide.web.server import WebServer  # `lowtide --help` imports this module

    settings, stopped = load_settings(), threading.Event()
    on_stop_signals(stopped.set)
    store = connect(settings)
    store.refuse_old_format()
    with WebServer(settings, store, listen=listen) as web:
        logger.info("Status page: %s", web.link)
        logger.info("Metrics: %s/metrics", web.url)
        stopped.wait()
