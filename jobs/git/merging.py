"""Merges commits without a checkout, so that no program of a job's or the user's runs."""

from collections.abc import Sequence

from lowtide.jobs.git.repository import Repository

# Git names each side as it was given, and a whole hash tells ours from any in a file's own text.
_MARKER = r"^(<{7,}|>{7,}) [0-9a-f]{40}"


def combine(repository: Repository, commits: Sequence[str], message: str) -> tuple[str, list[str]]:
    """A commit that has them all, and the files in which they conflict, which have the markers."""
    needed = repository.git("merge-base", "--independent", *commits).split()
    merged, *others = parents = [commit for commit in dict.fromkeys(commits) if commit in needed]
    conflicts: set[str] = set()
    for count, other in enumerate(others, 2):
        tree, paths = repository.merged_tree(merged, other)
        merged = repository.commit(tree, parents[:count], message)
        conflicts.update(paths)
    return merged, sorted(conflicts)


def with_markers(repository: Repository, since: str, commit: str) -> list[str]:
    """Those of the changed files that have a marker of `combine`'s."""
    options = ("-l", "-z", "--no-color", "--extended-regexp", "-e", _MARKER)
    found = (repository.git.ask("grep", *options, commit, "--") or "").split("\0")
    paths = {name.removeprefix(f"{commit}:") for name in found}
    return [path for path in repository.changed(since, commit) if path in paths]
