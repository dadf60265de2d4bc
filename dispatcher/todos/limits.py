"""What a task may ask for: limits that only tighten what is set, a handler and a repository."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lowtide.base.errors import UsageError
from lowtide.base.units import format_duration, format_money
from lowtide.dispatcher.settings import TodoSettings
from lowtide.dispatcher.todos.faults import reason_to_hold
from lowtide.dispatcher.todos.task import Limits, Task, handler_for, is_skipped
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.handlers import Handler
from lowtide.jobs.policy.pools import handlers_behind
from lowtide.jobs.submit.repo import choose_repo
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
    return not task.closed and bool(task.tags or _has_options(task))


def _has_options(task: Task) -> bool:
    return bool(task.limits.max_cost or task.limits.timeout or task.repo)


def _excess(task: Task, settings: TodoSettings, handlers: Mapping[str, Handler]) -> str | None:
    if is_skipped(task, settings):
        return None
    known = {name.casefold() for name in (settings.handler, *settings.handlers, settings.peak_tag)}
    for other in handlers:
        if other.casefold() in task.tags - known:
            advice = "Add that to the source's `handlers`, or remove the tag"
            return f"its tag #{other} names a handler that its source does not list. {advice}"
    if not _has_options(task):
        return None
    name = handler_for(task, settings)
    if name not in handlers:
        return f"its marks cannot be checked until the handler {name!r} is applied"
    members = list(handlers_behind(name, handlers).values())
    try:
        for member in members if task.repo else ():
            choose_repo(member, task.repo)
    except UsageError as error:
        return str(error)
    for key, show in (("max_cost", format_money), ("timeout", format_duration)):
        setters = [settings] if getattr(settings, key) is not None else members
        most = min((v for s in setters if (v := getattr(s, key)) is not None), default=None)
        if (asked := getattr(task.limits, key)) and most is not None and asked > most:
            whose = "handler" if setters is members else "source"
            return f"its {key} of {show(asked)} is above its {whose}'s {show(most)}. Lower it"
    return None
