"""What a task's job may cost and how long it may take. A task can only tighten what is set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lowtide.base.units import format_duration, format_money
from lowtide.dispatcher.settings import TodoSettings
from lowtide.dispatcher.todos.faults import reason_to_hold
from lowtide.dispatcher.todos.task import Limits, Task, handler_for
from lowtide.jobs.policy.fleet import read_applied
from lowtide.jobs.policy.handlers import Handler, handlers_behind
from lowtide.store import Store


def limits_of(task: Task, settings: TodoSettings) -> Limits:
    """The task's own, and for the rest its source's."""
    own = task.limits
    return Limits(
        own.max_cost or settings.max_cost, own.timeout or settings.timeout, own.by or settings.by
    )


def hold_excessive(store: Store, tasks: Sequence[Task], settings: TodoSettings) -> Sequence[Task]:
    """The tasks, with a problem on each that asks for more than its source or handler allows."""
    if not any(map(_asks, tasks)):
        return tasks
    handlers = read_applied(store).handlers

    def checked(task: Task) -> Task:
        try:
            return replace(task, problem=task.problem or _excess(task, settings, handlers))
        except Exception as error:
            return replace(task, problem=reason_to_hold(error))

    return [checked(task) if _asks(task) else task for task in tasks]


def _asks(task: Task) -> bool:
    return not task.closed and bool(task.limits.max_cost or task.limits.timeout)


def _excess(task: Task, settings: TodoSettings, handlers: Mapping[str, Handler]) -> str | None:
    name = handler_for(task, settings)
    if name not in handlers:
        return f"its limits cannot be checked until the handler {name!r} is applied"
    members = list(handlers_behind(name, handlers).values())
    for key, show in (("max_cost", format_money), ("timeout", format_duration)):
        setters = [settings] if getattr(settings, key) is not None else members
        most = min((v for s in setters if (v := getattr(s, key)) is not None), default=None)
        if (asked := getattr(task.limits, key)) and most is not None and asked > most:
            whose = "handler" if setters is members else "source"
            return f"its {key} of {show(asked)} is above its {whose}'s {show(most)}. Lower it"
    return None
