"""A `lowtide` command that a person types on one of the hosts."""

import os
import sys
import time

from tests.chaos.fleet import BUILD, HERE, Fleet, Site
from tests.chaos.processes import Daemon


class Command(Daemon):
    """`trip` is a word and a count, as tripwire.py takes them."""

    def __init__(
        self,
        fleet: Fleet,
        site: Site,
        *arguments: str,
        trip: tuple[str, int] = ("", 0),
        build: str = BUILD,
    ) -> None:
        self._folder, self._said = fleet.folder, fleet.folder / "commands.log"
        with self._said.open("a") as log:
            print("$ lowtide", *arguments, f"  # on {site.name} at {time.time():.2f}", file=log)
            self._offset = log.tell()
        program = [sys.executable, "-P", str(HERE / "tripwire.py"), *map(str, trip)]
        argv = [*site.host.prefix, *program, *arguments]
        super().__init__(argv, self._said, fleet.environment(site, build))
        os.close(self._log)

    def start(self) -> None:
        super().start(cwd=self._folder)

    @property
    def said(self) -> str:
        return self._said.read_bytes()[self._offset :].decode()

    def trips(self) -> bool:
        """Waits until it has ended, or is frozen at its tripwire."""
        found = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        return bool(found and found.si_code == os.CLD_STOPPED)

    def succeeds(self) -> bool:
        return self.process.wait() == 0
