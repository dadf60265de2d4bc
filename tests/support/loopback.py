"""An HTTP server on loopback, for standing in for an outside service."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = object()


class LoopbackServer:
    """Serves `answer(method, path, headers, body) -> (status, reply)`, or drops the connection."""

    def __init__(self, host="127.0.0.1"):
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def serve(self):
                raw = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                answer = owner.answer(self.command, self.path, self.headers, owner.read(raw))
                if answer is DROP:
                    return
                status, reply = answer
                if not isinstance(reply, bytes):
                    reply = b"" if reply is None else json.dumps(reply).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(reply)))
                with suppress(ConnectionError):  # Its client may have been killed.
                    self.send_header("Content-Type", owner.content_type(reply))
                    self.end_headers()
                    self.wfile.write(reply)

            do_GET = do_POST = do_DELETE = serve

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((host, 0), Handler)
        self.address = f"{host}:{self._server.server_port}"

    def read(self, raw):
        return json.loads(raw or "0")

    def content_type(self, reply):
        return "application/json"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
