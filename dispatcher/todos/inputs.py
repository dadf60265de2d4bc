"""What a task's job gets from the tasks that it needed: their results, and their branches."""

from contextlib import suppress

from lowtide.base.loose_json import value_as_text
from lowtide.dispatcher.todos.task import Task
from lowtide.jobs.query.records import JobRecord, NoSuchJob, fetch_many, fetch_with_result
from lowtide.store import Store

# Agents may get their text as one argument, which Linux limits to 128 KiB.
_MOST_CHARACTERS = 24_000


def job_text(store: Store, source_name: str, task: Task) -> str:
    parts = [task.text]
    for done in task.inputs:
        result, share = _result(store, source_name, done), _MOST_CHARACTERS // len(task.inputs)
        if len(result) > share:
            result = f"{result[:share]}\n[Cut here. `lowtide show {done.noted_job}` has it all.]"
        parts.append(f'Result of "{done.title}":\n{result}')
    return "\n\n".join(parts)


def earlier_jobs(store: Store, source_name: str, task: Task) -> list[str]:
    jobs = fetch_many(store, [done.noted_job or "" for done in task.inputs])
    return [job.id for job in jobs if _is_from(job, source_name)]


def _is_from(job: JobRecord, source_name: str) -> bool:
    """Anyone who can edit the list can write a note, which must not open other people's jobs."""
    return bool(job.receipt and (job.receipt.origin or {}).get("source") == source_name)


def _result(store: Store, source_name: str, done: Task) -> str:
    """The note stands in for a job that is no longer on record."""
    with suppress(NoSuchJob):
        job, result = fetch_with_result(store, done.noted_job or "")
        if job.receipt and _is_from(job, source_name):
            said = job.receipt.summary if result in (None, "") else value_as_text(result)
            return job.unstored or said.strip() or done.noted_text
    return done.noted_text
