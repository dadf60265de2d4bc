"""A reply: a new job that goes on where an agent's job ended."""

from collections.abc import Mapping
from typing import Any, cast

from lowtide.base.errors import UsageError
from lowtide.base.names import DEFAULT
from lowtide.base.text import digest
from lowtide.jobs.model import payload
from lowtide.jobs.model.request import OPTIONS, JobRequest, Options, option_in_force
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.query.records import JobRecord, fetch_many
from lowtide.store import Store


def last_reply(store: Store, job: JobRecord) -> JobRecord:
    """The latest in the job's chain of replies, or else itself. Only that one can be answered."""
    while job.reply and (found := fetch_many(store, [job.reply])):
        job = found[0]
    return job


def can_go_on(job: JobRecord) -> bool:
    """Whether an agent was at work in it, as opposed to its host or its workspace being gone."""
    return bool(job.has_session and job.receipt and "session" in job.receipt.details)


def reply_to(store: Store, job: JobRecord, text: str, *, by: str) -> JobRequest:
    """The reply has the job's tenant and limits. What it spends of `max_cost` starts at zero."""
    if not isinstance(text, str) or not text.strip():
        raise UsageError("Say what the agent should know or do.")
    handler = read_applied(store).handlers.get(job.handler or "")
    if not (handler and handler.is_agent):
        raise UsageError(f"Job {job.id} is no agent's job, so nobody would read a reply.")
    options: dict[str, Any] = {
        name: option_in_force(name, job.options, None)
        for name, option in OPTIONS.items()
        if option.stored and name not in ("run_anyway", "traceparent")
    }
    if (job.provider, job.account) != (handler.provider, handler.account or DEFAULT):
        options |= {"provider": job.provider, "account": job.account}
    options |= {"tenant": job.tenant, "priority": job.priority, "allow_peak": job.allow_peak}
    return JobRequest(
        target=job.handler,
        args=[text if job.has_session else _with_earlier_try(store, job, text)],
        replies_to={"job": job.id, "by": by, "said": digest(text)},
        **cast(Options, options | {"title": job.title}),
    )


def _with_earlier_try(store: Store, job: JobRecord, text: str) -> str:
    """With no session to go on in, a new one is told what came before."""
    call = payload.read_call(store, job.id)
    task = "\n".join(map(str, call.args if call else ())) or job.title
    details: Mapping[str, Any] = job.receipt.details if job.receipt else {}
    said = [job.receipt.summary, job.question or job.receipt.error] if job.receipt else []
    said += [f"Its files were in {details['workspace']}."] if "workspace" in details else []
    earlier = "\n".join(filter(None, [f"An earlier try at this ended as {job.state}.", *said]))
    return f"{task}\n\n{earlier}\n\nThe reply to that:\n{text}"
