"""An HTTP proxy on loopback, which leads made-up hosts to loopback ports and refuses all others."""

import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    def __init__(self, ports):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.ports, self.asked = ports, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.asked.append((self.path, self.headers["Proxy-Authorization"]))
        if not (port := self.server.ports.get(self.path.partition(":")[0])):
            self.send_error(403)
            return
        self.send_response(200)
        self.end_headers()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            other = {far: self.connection, self.connection: far}
            while chunk := (source := select.select([*other], [], [])[0][0]).recv(65536):
                other[source].sendall(chunk)

    def log_message(self, *_):
        pass
