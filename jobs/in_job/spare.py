"""A workspace that a function left as it was, kept under another name for the next job.

Making and removing a folder can take longer than a function does. The child sees to this, since in
the worker each system call would hand the interpreter to another thread.
"""

import os
import stat

SUFFIX = ".spare"


def set_aside(workspace: str) -> bool:
    """False if it is not as new, and so stays where it is."""
    try:
        if os.lstat(workspace).st_mode != stat.S_IFDIR | 0o700 or os.listdir(workspace):
            return False
        os.rename(workspace, workspace + SUFFIX)
    except OSError:
        return False
    return True
