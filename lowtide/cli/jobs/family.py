"""A job's family and progress, as `show` displays them."""

import json

from lowtide.base.text import one_line
from lowtide.base.units import format_money
from lowtide.cli.output import Cell
from lowtide.jobs.query.records import JobRecord
from lowtide.jobs.submit.family import Family


def family_facts(job: JobRecord, family: Family) -> list[list[Cell]]:
    board = (f"{name} = {json.dumps(v, ensure_ascii=False)}" for name, v in family.board.items())
    return [
        ["progress", None if job.receipt else _progress(job)],
        ["family", "\n".join(_tree(job, family)) if len(family.members) > 1 else None],
        ["board", "\n".join(one_line(line, 200) for line in board)],
    ]


def _progress(job: JobRecord) -> str:
    said = job.progress or {}
    counts = (f"{said[name]:,.10g}" for name in ("done", "total") if said.get(name) is not None)
    return ", ".join(filter(None, [" of ".join(counts), said.get("note")]))


def _tree(job: JobRecord, family: Family) -> list[str]:
    lines = []
    for depth, member in family.members:
        shown = sum(other.parent == member.id for _, other in family.members)
        remarks = [
            member.state,
            format_money(member.cost) if member.cost else "",
            f"{shown} of its {member.children:,} children shown" if shown < member.children else "",
            "this job" if member.id == job.id else "",
        ]
        facts = ", ".join(filter(None, remarks))
        lines.append(f"{'  ' * depth}{member.id} ({facts}): {one_line(member.title, 50)}")
    return lines
