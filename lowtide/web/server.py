"""Serves the web application from a thread, beside whatever else the process does."""

import errno
import socket
from typing import Any, Self

from lowtide.base.errors import LowtideError
from lowtide.host.settings import Settings
from lowtide.host.web_settings import DEFAULT_LISTEN, LOOPBACK, parse_address
from lowtide.store import Store
from lowtide.web.app import create_app
from lowtide.web.meter import WithMeter
from lowtide.web.serving import Serving
from lowtide.web.tokens import Tokens


class WebServer:
    """Listens from entering to leaving.

    With `any_port`, a free port stands in for the default one if that is taken.
    """

    url: str

    def __init__(
        self, settings: Settings, store: Store, *, listen: str | None = None, any_port: bool = False
    ) -> None:
        chosen = settings.web.listen if listen is None else listen
        self._address = parse_address(DEFAULT_LISTEN if chosen is None else chosen)
        self._may_move = any_port and chosen is None
        self._tokens = Tokens(settings.web, settings.home, store)
        app = create_app(settings, store, self._tokens)
        self._app: Any = WithMeter(app, app.state.service, self._tokens)

    @property
    def link(self) -> str:
        """To the page. It signs in once, and never with a token from the settings."""
        # A fragment is not sent, so no preview or prefetch of the link can use it up.
        code = f"#once={self._tokens.link_code}" if self._tokens.made else ""
        return f"{self.url}/{code}"

    def __enter__(self) -> Self:
        listener = self._listen(*self._address)
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._serving = Serving(self._app, listener, self._app.close)
        self._tokens.warn_of_unapplied()
        return self

    def __exit__(self, *_: object) -> None:
        self._serving.close()

    def _listen(self, host: str, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            if error.errno == errno.EADDRINUSE and self._may_move and port:
                return self._listen(host, 0)
            cause = str(error.strerror or error).partition(" (while")[0]
            raise LowtideError(
                f"Cannot listen on {host}:{port}: {cause}. Name another address with "
                "`--listen`, or as `listen` under [web]."
            ) from None
