"""One server for many tests. Starting it and loading the scripts take longer than most tests do."""

import tempfile
from contextlib import closing, contextmanager

import redis

from tests.support import RedisServer

KEEPS_DATA = ("--appendonly", "yes", "--appendfsync", "no")  # or `apply` would refuse it
_MOST_TESTS = 50  # A test that restarts the server waits while it replays them all.


class SharedServer:
    def __init__(self, root):
        self._root, self._server = root, None

    @contextmanager
    def lent(self):
        """An empty server. One that a test has changed or stopped is not used again."""
        if not self._server:
            self._server, self._tests = (
                RedisServer(tempfile.mkdtemp(dir=self._root), *KEEPS_DATA),
                0,
            )
            self._as_new = self._describe(self._server.client)
        try:
            yield self._server
        finally:
            self._tests += 1
            if self._tests == _MOST_TESTS or not self._renew():
                self.close()

    def close(self):
        if self._server:
            self._server.kill()
        self._server = None

    def _describe(self, client):
        return client.info("server")["run_id"], client.config_get("*"), client.acl_list()

    def _renew(self):
        server = self._server
        try:
            # Whatever the test has left running cannot find it under its new name.
            server.use_socket(server.socket.rename(server.folder / f"{self._tests}.sock"))
            options = {"unix_socket_path": str(server.socket), "socket_timeout": 5, "retry": None}
            with closing(redis.Redis(**options)) as client:
                for kind in ("normal", "pubsub"):
                    client.client_kill_filter(_type=kind, skipme=True)
                client.flushall()
                client.config_resetstat()
                return self._describe(client) == self._as_new
        except (OSError, redis.RedisError):
            return False
