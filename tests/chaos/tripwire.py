"""Runs `lowtide`, and freezes it in mid-work. Usage: tripwire.py WORD COUNT ARGUMENT...

That is after every COUNT requests, from the first with WORD in it; with 0, never. A blow at a
random time would mostly hit its imports.
"""

import signal
import socket
import sys

from lowtide.cli import main

_, word, count, *arguments = sys.argv
send, sent = socket.socket.sendall, 0


def send_and_count(self, data):
    global sent
    send(self, data)
    if (sent or word.encode() in bytes(data)) and (sent := sent + 1) % int(count) == 0:
        signal.raise_signal(signal.SIGSTOP)


if int(count):
    socket.socket.sendall = send_and_count  # type: ignore
main(arguments)
