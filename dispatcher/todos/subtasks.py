"""What holds a task back holds its subtasks too.

Nothing that is inherited makes a subtask run sooner, and none of it is part of its id or its
fingerprint. So an edit of the parent is no edit of the subtask, and cannot run that again.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from lowtide.dispatcher.todos.task import Task


def inherit(task: Task, parent: Task) -> Task:
    """`parent` has already inherited from its own."""
    task = replace(
        task,
        repo=task.repo or parent.repo,
        other_tags=task.other_tags | parent.tags | parent.other_tags,
        given_up_with=parent if parent.closed == "abandoned" else parent.given_up_with,
    )
    if task.start or task.due:
        return task
    task = replace(task, dated_by=parent if parent.start or parent.due else parent.dated_by)
    if parent.closed:
        return task
    whose = f"in the task above it ({parent.where}), "
    doubts = [replace(doubt, message=whose + doubt.message) for doubt in parent.doubts]
    problem = task.problem or (parent.problem and whose + parent.problem)
    return replace(task, problem=problem, doubts=(*task.doubts, *doubts))


def nest(tasks: Sequence[Task], parents: Sequence[int | None]) -> list[Task]:
    """The tasks of a list in which each follows its parent, whose index `parents` has."""
    nested: list[Task] = []
    awaited_by = _awaited_in(tasks)
    # For each task, the open ancestors that wait for other tasks.
    waiting_above: list[tuple[Task, ...]] = []
    for task, at in zip(tasks, parents, strict=True):
        above = () if at is None else waiting_above[at]
        # A parent often depends on its own subtasks, and those must not wait for themselves.
        above = tuple(it for it in above if task.label not in awaited_by(it))
        waiting_above.append((*above, task) if task.waits_for else above)
        if above and not task.waits_for:
            task = replace(task, waits_for=above[-1].waits_for)
        nested.append(task if at is None else inherit(task, nested[at]))
    return nested


def with_ancestors(task: Task, parent_of: Callable[[Task], Task | None]) -> Task:
    """The same for a task of a service, whose parent is looked up."""
    line, seen = [task], {task.where}
    while (parent := parent_of(line[-1])) and parent.where not in seen:
        line.append(parent)
        seen.add(parent.where)
    inherited = line.pop()
    while line:
        inherited = inherit(line.pop(), inherited)
    return inherited


def _awaited_in(tasks: Sequence[Task]) -> Callable[[Task], set[str]]:
    """Gives the labels of all that a task depends on, also through other tasks."""
    needs: defaultdict[str | None, list[str]] = defaultdict(list)
    for task in tasks:
        needs[task.label] += task.needs

    def awaited_by(task: Task) -> set[str]:
        found, left = set[str](), list(task.needs)
        while left:
            if (label := left.pop()) not in found:
                found.add(label)
                left += needs[label]
        return found

    return awaited_by
