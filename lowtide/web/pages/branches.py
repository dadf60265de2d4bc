"""The branches that wait for a review, and what each would change."""

import re
from dataclasses import dataclass

from fastapi import APIRouter, Response

from lowtide.jobs.control.control import WrongState
from lowtide.jobs.git.command import GitError
from lowtide.service.review import digest
from lowtide.web.pages.visit import MOST_SHOWN, Visiting

# These could hide a part of a line, or make code read otherwise than it runs.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff]")
_RUN = re.compile(r"^([-+@]).*\n(?:\1.*\n)*|(?:[^-+@\n].*\n|\n)+", re.MULTILINE)
_KINDS = {"+": "added", "-": "removed", "@": "hunk"}

router = APIRouter()


@dataclass(frozen=True)
class File:
    name: str
    runs: list[tuple[str, str]]  # each is a kind of line, and the neighbouring lines of that kind
    is_cut: bool


@router.get("/branches")
def branches_page(visit: Visiting) -> Response:
    return visit.show("branches.html", jobs=visit.service.review.waiting())


@router.get("/jobs/{job_id}/diff")
def diff_page(visit: Visiting, job_id: str, whole: bool = False) -> Response:
    """It is a view apart, since git reads the whole worktree for it."""
    job, patch, problem = visit.service.jobs.read(job_id), b"", None
    try:
        patch = visit.service.review.diff(job.id)
    except (WrongState, GitError) as error:
        problem = str(error)
    files = _files(patch.decode(errors="replace"), None if whole else MOST_SHOWN)
    return visit.show(
        "diff.html",
        job=job,
        problem=problem,
        rests_on=[]
        if problem
        else [it.title or it.id for it in visit.service.review.rests_on(job.id)],
        files=files,
        is_cut=any(file.is_cut for file in files),
        digest=digest(patch),
    )


def _files(patch: str, most: int | None) -> list[File]:
    """In a long patch each file gets an equal share, so that a large one hides no other."""
    parts = re.split("(?m)^diff --git ", patch)[1:]
    share = most // len(parts) if most and len(patch) > most else None
    return [_file(part, share) for part in parts]


def _file(part: str, most: int | None) -> File:
    head, at, hunks = part.partition("\n@@")
    is_cut = most is not None and len(hunks) > most
    # Line ends are marked only where they differ, or every line of some files would have a mark.
    ends = {line.endswith("\r") for line in re.findall("(?m)^[-+ ].*", hunks)}
    head = _revealed(head).removesuffix("\n")
    hunks = _revealed(hunks[:most].replace("\r\n", "<CR>\n" if len(ends) > 1 else "\n"))
    hunks = hunks.removesuffix("\n")
    names, *facts = head.split("\n")
    once = re.fullmatch(r"a/(.*) b/\1", names)
    moved = " → ".join(re.findall("(?m)^rename (?:from|to) (.*)", head))
    about = "".join(f"{fact}\n" for fact in facts if not fact.startswith(("index ", "---", "+++")))
    runs = _RUN.finditer(f"{at[1:]}{hunks}\n" if hunks else "")
    kinds = [("faint", about), *((_KINDS.get(run[1], ""), run[0]) for run in runs)]
    name = once[1] if once else moved or names
    return File(name, [(kind, text) for kind, text in kinds if text], is_cut)


def _revealed(text: str) -> str:
    return _UNSEEN.sub(lambda found: f"<U+{ord(found[0]):04X}>", text)
