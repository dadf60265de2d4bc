"""What a trial is given."""

from dataclasses import dataclass
from pathlib import Path

from tests.chaos.network import Network


@dataclass(frozen=True)
class Run:
    network: Network
    folder: Path
    seed: int
    is_short: bool
    faults: int

    def tamper(self, path: str, old: str, new: str) -> None:
        file = self.folder / "build/lowtide" / path
        assert old in file.read_text(), f"{path} has changed, so this control must too"
        file.write_text(file.read_text().replace(old, new))
