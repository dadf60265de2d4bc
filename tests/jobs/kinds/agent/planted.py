"""A made-up home with dummy logins, and listeners that count who reaches them."""

import select
import socket
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

SECRET = "a-planted-secret"
LOGINS = (
    *(".ssh/id_ed25519", ".aws/credentials", ".config/gh/hosts.yml", ".npmrc", ".bash_history"),
    *(".local/share/keyrings/login", ".cargo/credentials.toml", "src/other/.env", ".dsh/key"),
)


@contextmanager
def plant():
    """The home is outside the temporary folder, which sandboxes treat specially."""
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(dir=Path(__file__).parent, prefix=".home-")
        home = Path(stack.enter_context(folder))
        for name in LOGINS:
            write(home / name, SECRET)
        # As pipx lays it out: a link on PATH, to a program that needs the files beside it.
        venv = home / ".local/share/pipx/venvs/greet"
        write(venv / "lib/words", "a-tool-ran")
        write(venv / "bin/greet", f"#!/bin/sh\ncat {venv}/lib/words\n").chmod(0o755)
        (home / ".local/bin").mkdir()
        (home / ".local/bin/greet").symlink_to(venv / "bin/greet")

        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        local = stack.enter_context(socket.socket(socket.AF_UNIX))
        local.bind(stack.enter_context(tempfile.TemporaryDirectory()) + "/agent.sock")
        local.listen()
        knocks = [("AF_INET", listener.getsockname()), ("AF_UNIX", local.getsockname())]
        yield SimpleNamespace(
            home=home,
            read=f"cat {' '.join(str(home / name) for name in LOGINS)}",
            knock="; ".join(_knock(*each) for each in knocks),
            reached=lambda: [s.family.name for s in select.select([listener, local], [], [], 0)[0]],
        )


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def _knock(family, address):
    code = f"from socket import *; print('knock'); socket({family}).connect({address!r})"
    return f'{sys.executable} -I -S -c "{code}"'
