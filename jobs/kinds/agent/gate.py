"""The one way out of a confined agent's network, which leads only to the addresses that it needs.

One on loopback keeps its port. The others are reached through an HTTP proxy, which is served here,
and which goes through the worker's own proxy if that has one. TLS passes unopened.
"""

import base64
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import Self
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from lowtide.jobs.in_job import listen

_PROXY_PORT = 24817  # below those that the system hands out, and none that projects are used to
_LOOPBACK = ("127.0.0.1", "localhost")
_CHUNK_BYTES = 64 * 1024
_MOST_SOCKETS = 256  # They are the worker's, which other jobs need too.
_MOST_NOTES = 10
_CONNECT_S = 30

_Address = tuple[str, int]


class Gate:
    """`inner_end` is for descriptor 3 of `command`. `note` tells the job's log."""

    def __init__(self, urls: Iterable[str], note: Callable[[str], None]) -> None:
        self._schemes = {found: urlsplit(url).scheme for url in urls if (found := _address(url))}
        self._ports = {_PROXY_PORT, *(port for host, port in self._schemes if host in _LOOPBACK)}
        self._note = note
        self._said: set[str] = set()
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()
        self._is_closed = False
        self._outer_end, self.inner_end = socket.socketpair()

    def __enter__(self) -> Self:
        _in_thread(self._receive_listeners)
        return self

    def __exit__(self, *_: object) -> None:
        self.inner_end.close()
        with self._lock:
            self._is_closed = True
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)  # which wakes the thread that closes it

    @property
    def variables(self) -> dict[str, str]:
        proxy = f"http://127.0.0.1:{_PROXY_PORT}"
        given = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": ",".join(_LOOPBACK)}
        return given | {name.lower(): value for name, value in given.items()}

    def command(self, argv: Sequence[str]) -> list[str]:
        return [sys.executable, "-I", "-S", listen.__file__, ",".join(map(str, self._ports)), *argv]

    @contextmanager
    def _using(self, opened: socket.socket) -> Iterator[socket.socket]:
        try:
            with self._lock:
                if self._is_closed or len(self._sockets) >= _MOST_SOCKETS:
                    raise ConnectionAbortedError
                self._sockets.add(opened)
            yield opened
        finally:
            with self._lock:
                self._sockets.discard(opened)
                opened.close()

    def _receive_listeners(self) -> None:
        with self._outer_end:
            for fd in socket.recv_fds(self._outer_end, 1, len(self._ports))[1]:
                _in_thread(self._accept, socket.socket(fileno=fd))

    def _accept(self, listener: socket.socket) -> None:
        with self._using(listener):
            while not self._is_closed:
                try:
                    _in_thread(self._serve, listener.accept()[0])
                except (OSError, RuntimeError):  # out of descriptors or threads for now, or closed
                    threading.Event().wait(0.05)

    def _serve(self, inside: socket.socket) -> None:
        with self._using(inside):
            if (port := inside.getsockname()[1]) == _PROXY_PORT:
                self._be_proxy(inside)
                return
            host = next(host for host in _LOOPBACK if (host, port) in self._schemes)
            with self._using(socket.create_connection((host, port))) as outside:
                _join(inside, outside)

    def _be_proxy(self, inside: socket.socket) -> None:
        received = b""
        while b"\r\n\r\n" not in received:
            if len(received) > _CHUNK_BYTES or not (chunk := inside.recv(_CHUNK_BYTES)):
                return
            received += chunk
        head, _, body = received.partition(b"\r\n\r\n")
        first, *headers = head.decode("latin-1").split("\r\n")
        method, _, rest = first.partition(" ")
        target = rest.partition(" ")[0]
        address = _address(f"https://{target}" if method == "CONNECT" else target)
        if not address or address not in self._schemes:
            host = f"{address[0]:.100}" if address else "that"
            problem = f"{host} is out of the agent's reach; `network = true` would open it"
            self._refuse(inside, "403 Forbidden", problem)
            return
        try:
            outside = _connect(address, self._schemes[address])
        except (OSError, HTTPException, ValueError) as error:
            self._refuse(inside, "502 Bad Gateway", f"cannot reach {address[0]}: {error}")
            return
        with self._using(outside):
            if method == "CONNECT":
                inside.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:  # The client's next request may be for another host, so this one is the last.
                path = urlsplit(target)._replace(scheme="", netloc="").geturl() or "/"
                kept = (h for h in headers if not h.lower().startswith(("connection:", "proxy-")))
                lines = [f"{method} {path} HTTP/1.1", *kept, "Connection: close", "", ""]
                body = "\r\n".join(lines).encode("latin-1") + body
            outside.sendall(body)
            _join(inside, outside)

    def _refuse(self, inside: socket.socket, status: str, problem: str) -> None:
        if problem not in self._said and len(self._said) < _MOST_NOTES:
            self._said.add(problem)
            self._note(problem)
        inside.sendall(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{problem}\n".encode())


def _address(url: str) -> _Address | None:
    with suppress(ValueError):
        if (parts := urlsplit(url)).hostname:
            return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    return None


def _connect(address: _Address, scheme: str) -> socket.socket:
    proxies = {} if address[0] in _LOOPBACK or proxy_bypass(address[0]) else getproxies()
    if url := proxies.get(scheme) or proxies.get("all"):
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        if proxy.scheme != "http":
            raise ValueError("the worker's proxy is no http:// one, so set `network = true`")
        connection = HTTPConnection(proxy.hostname or "", proxy.port, timeout=_CONNECT_S)
        login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode())
        headers = {"Proxy-Authorization": f"Basic {login.decode()}"} if proxy.username else {}
        connection.set_tunnel(*address, headers)
    else:
        connection = HTTPConnection(*address, timeout=_CONNECT_S)
    connection.connect()
    opened: socket.socket = connection.sock
    opened.settimeout(None)
    return opened


def _join(inside: socket.socket, outside: socket.socket) -> None:
    """Returns once both directions have ended."""
    answers = _in_thread(_copy, outside, inside)
    _copy(inside, outside)
    answers.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while chunk := source.recv(_CHUNK_BYTES):
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _in_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    def run() -> None:
        with suppress(OSError):  # The agent learns of it from its own connection.
            work(*arguments)

    (thread := threading.Thread(target=run, name="lowtide-gate", daemon=True)).start()
    return thread
