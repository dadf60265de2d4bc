"""The sessions that agents keep in folders of their own, among those of the user."""

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lowtide.jobs.kinds.agent.reach import REACH

# An agent names its own session, so anything shorter could match files that are not its own.
_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NOTE = ".session"


def note_session(scratch: str, session_id: str) -> None:
    """Leaves its id beside the workspace, since a job's record names only its latest session."""
    if _ID.fullmatch(session_id):
        with suppress(OSError):
            Path(scratch).with_suffix(f".{session_id}{_NOTE}").touch()


def noted_in(path: str) -> str | None:
    """The session that a file beside a workspace stands for, if any."""
    return Path(path).suffixes[-2].removeprefix(".") if path.endswith(_NOTE) else None


def delete_from_codex(session_id: str, transcripts: Iterable[Path]) -> None:
    """Codex has its sessions in databases too, which only it can change. Raises OSError."""
    folder = REACH["codex"].folder(os.environ)
    if any(path.is_relative_to(folder) for path in transcripts):
        command = ["codex", "delete", "--force", session_id]
        try:
            subprocess.run(command, input=b"", capture_output=True, timeout=60, check=True)
        except subprocess.SubprocessError as error:
            raise OSError(str(error)) from error


def find_transcripts() -> dict[str, list[Path]]:
    """This user's files and folders, by the session that each is named after."""
    found = defaultdict[str, list[Path]](list)
    for reach in REACH.values():
        for pattern in reach.session_files:
            for path in reach.folder(os.environ).glob(pattern):
                if named := _ID.search(path.name):
                    found[named[0]].append(path)
    return found
