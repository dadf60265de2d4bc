"""Where the private Redis server listens. Finding it takes no Redis client."""

import hashlib
import os
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from lowtide.base.errors import LowtideError

SOCKET_NAME = "redis.sock"

_LONGEST_SOCKET_PATH = 103  # bytes, on macOS; Linux allows four more


class PrivateSocket:
    def __init__(self, home: Path) -> None:
        self.socket_path = home / SOCKET_NAME

    @property
    def url(self) -> str:
        return f"unix://{quote(os.fsencode(self._address()))}"

    def is_listening(self) -> bool:
        if not os.path.exists(self.socket_path):
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            try:
                probe.connect(str(self._address()))
            except (ConnectionRefusedError, FileNotFoundError):
                return False
            except OSError:
                pass  # busy, or not ours: the real connection will explain
        return True

    def _address(self) -> Path:
        """The socket's path or, if that is too long to connect to, a short link to it."""
        if _fits(self.socket_path):
            return self.socket_path
        digest = hashlib.sha256(os.fsencode(self.socket_path)).hexdigest()[:16]
        name = f"lowtide-{os.getuid()}/{digest}.sock"
        link = next(filter(_fits, (Path(tempfile.gettempdir(), name), Path("/tmp", name))))
        link.parent.mkdir(mode=0o700, exist_ok=True)
        # Whoever could replace the link could hand our workers jobs from a server of theirs.
        folder = link.parent.lstat()
        if folder.st_uid != os.getuid() or folder.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise LowtideError(
                f"{link.parent} is not private to you. Remove it, or set a shorter LOWTIDE_HOME."
            )
        with suppress(FileExistsError):
            link.symlink_to(self.socket_path)
        return link


def _fits(path: Path) -> bool:
    return len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH
