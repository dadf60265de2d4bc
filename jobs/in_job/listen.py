"""The first program in a sandbox that has a network of its own: `listen.py PORTS PROGRAM...`.

It listens on those loopback ports, hands the sockets to the worker over descriptor 3, and becomes
the program. So nothing of lowtide's stays inside, and no socket needs a file.
"""

import os
import signal
import socket
import sys

if __name__ == "__main__":
    ports, argv = sys.argv[1].split(","), sys.argv[2:]
    try:
        listeners = [socket.create_server(("127.0.0.1", int(port))) for port in ports]
        with socket.socket(fileno=3) as worker:
            socket.send_fds(worker, [b"."], [listener.fileno() for listener in listeners])
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execv(argv[0], argv)
    except OSError as error:
        sys.exit(f"could not start {argv[0]} in its sandbox: {error}")
