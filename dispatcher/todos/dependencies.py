"""Tasks that need others of their list: what each waits for, and what it gets from them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from lowtide.base.text import one_line
from lowtide.dispatcher.todos.task import DROPPED, Task


def link(tasks: Sequence[Task]) -> list[Task]:
    """The tasks, with what follows from their `needs`. An id stands for all that carry it."""
    labelled: defaultdict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        if task.label:
            labelled[task.label].append(task)
    circular = _circular(labelled)
    return [_linked(t, labelled, circular) if t.needs and not t.closed else t for t in tasks]


def _linked(task: Task, labelled: Mapping[str, list[Task]], circular: set[str]) -> Task:
    needed = [other for label in task.needs for other in labelled.get(label, ())]
    unfinished = [other for other in needed if other.closed != "finished"]
    if unknown := [label for label in task.needs if label not in labelled]:
        problem = f'it depends on "{unknown[0]:.40}", but no task in this list has that id'
    elif dropped := [other for other in unfinished if other.closed in ("abandoned", "archived")]:
        problem = f"it depends on {_name(dropped[0])}, which is {dropped[0].closed}"
    elif undone := [other for other in needed if other.closed and _was_dropped(other)]:
        problem = f"it depends on {_name(undone[0])}, whose branch was dropped"
    elif circular.intersection(task.needs):
        problem = "it waits for tasks that depend on each other in a circle"
    elif unfinished:
        more = f" and {len(unfinished) - 1} more" if unfinished[1:] else ""
        return replace(task, waits_for=_name(unfinished[0]) + more)
    else:
        done = (other for other in needed if other.noted_job and not other.noted_failure)
        return replace(task, inputs=tuple(done))
    return replace(task, problem=task.problem or f"{problem}. Mend or remove the ⛔")


def _circular(labelled: Mapping[str, list[Task]]) -> set[str]:
    """The ids of the tasks that are in a circle, or that wait for one that is."""
    waiting = {
        label: {need for t in tasks if not t.closed for need in t.needs if need in labelled}
        for label, tasks in labelled.items()
    }
    order = TopologicalSorter(waiting)
    with suppress(CycleError):  # It still gives all that lies outside the circles.
        order.prepare()
    stuck = set(waiting)
    while ready := order.get_ready():
        stuck.difference_update(ready)
        order.done(*ready)
    return stuck


def _was_dropped(task: Task) -> bool:
    return task.noted_text.startswith(DROPPED)


def _name(task: Task) -> str:
    return f'"{one_line(task.title, 60)}" ({task.where})'
