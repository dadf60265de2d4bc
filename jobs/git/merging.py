"""Merges commits without a checkout, so that no program of a job's or the user's runs."""

from collections.abc import Sequence

from lowtide.jobs.git.command import listed
from lowtide.jobs.git.repository import Repository

# Git names each side as it was given, and a whole hash tells ours from any in a file's own text.
_MARKER = r"^(<{7,}|>{7,}) [0-9a-f]{40}"
_NOTE = """\
<<<<<<< {ours}
The commits above and below conflict in these files, which cannot hold markers:

{paths}

Each may be binary, or deleted or moved on one side. `git show COMMIT:FILE` prints a side.
Make each file what it should be, or delete it. Then delete this note.
>>>>>>> {theirs}
"""


def combine(repository: Repository, commits: Sequence[str], message: str) -> tuple[str, list[str]]:
    """A commit that has them all, and the files in which they conflict, which have the markers."""
    needed = repository.git("merge-base", "--independent", *commits).split()
    merged, *others = parents = [commit for commit in dict.fromkeys(commits) if commit in needed]
    conflicts: set[str] = set()
    for count, other in enumerate(others, 2):
        tree, paths = repository.merged_tree(merged, other)
        if unmarked := paths and sorted({*paths} - {*with_markers(repository, merged, tree)}):
            tree = _with_note(repository, tree, unmarked, merged, other)
        merged = repository.commit(tree, parents[:count], message)
        conflicts.update(paths)
    return merged, sorted(conflicts)


def with_markers(repository: Repository, since: str, commit: str) -> list[str]:
    """Those of the changed files that have a marker of `combine`'s."""
    options = ("-l", "-z", "--no-color", "--extended-regexp", "-e", _MARKER)
    found = (repository.git.ask("grep", *options, commit, "--") or "").split("\0")
    paths = {name.removeprefix(f"{commit}:") for name in found}
    return [path for path in repository.changed(since, commit) if path in paths]


def _with_note(repository: Repository, tree: str, paths: list[str], ours: str, theirs: str) -> str:
    """Git has taken one side of these. The note's markers stand until someone has looked."""
    git, name = repository.git, f"CONFLICT-{ours[:7]}-{theirs[:7]}.txt"
    note = _NOTE.format(ours=ours, theirs=theirs, paths="\n".join(paths))
    blob = git("hash-object", "-w", "--stdin", stdin=note.encode(errors="replace"))
    entries = [*git.names("ls-tree", "-z", tree), f"100644 blob {blob}\t{name}"]
    return git("mktree", "-z", stdin=listed(entries))
