"""Starts an agent's program with no more within its reach than its handler allows."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.kinds.agent.reach import REACH
from lowtide.jobs.policy.handlers import AgentHandler
from lowtide.jobs.process.supervision import HostFault, Process, describe_refusal
from lowtide.jobs.process.supervisors import Supervisors
from lowtide.jobs.running.job import RunningJob


@contextmanager
def start_agent(
    handler: AgentHandler,
    job: RunningJob,
    box: sandbox.Sandbox,
    supervisors: Supervisors,
    argv: Sequence[str],
    environment: Mapping[str, str],
    prompt: bytes,
) -> Iterator[Process]:
    with ExitStack() as stack:
        program, link = argv[0], None
        if handler.network:
            environment = {**environment, **sandbox.proxy_variables()}
        elif handler.shut_off:
            from lowtide.jobs.kinds.agent.gate import Gate  # Its HTTP client is slow to import.

            try:
                gate = stack.enter_context(Gate(_urls(handler, job, environment), job.log.note))
            except OSError as error:
                raise HostFault(describe_refusal(program, error.errno)) from error
            argv, link = gate.command(argv), gate.inner_end
            environment = {**environment, **gate.variables}
        if handler.shut_off:
            argv = _confine(handler, job, box, program, argv, environment)
        elif not sandbox.why_agents_are_exposed():
            argv = box.hide_lowtide(argv)
        folder = box.workspace.path
        with Process(supervisors, argv, environment, folder, stdin=prompt, link=link) as process:
            yield process


def _urls(handler: AgentHandler, job: RunningJob, environment: Mapping[str, str]) -> Iterator[str]:
    if meter := job.meter:
        yield f"tcp://127.0.0.1:{job.link.partition(':')[0]}"
        yield from meter.addresses.values()
    if not job.is_metered:
        yield from REACH[handler.agent].provider_urls(environment, handler.args)


def _confine(
    handler: AgentHandler,
    job: RunningJob,
    box: sandbox.Sandbox,
    program: str,
    argv: Sequence[str],
    environment: Mapping[str, str],
) -> list[str]:
    reach = REACH[handler.agent]
    own = reach.folder(environment)
    with suppress(OSError):  # Made in the sandbox, it would be gone before the session goes on.
        os.makedirs(own, 0o700, exist_ok=True)
    readable: list[str | Path] = [own / name for name in reach.users_own]
    if not job.is_metered:
        readable += reach.beside_login
    return box.confine(
        argv,
        environment,
        programs=[program],
        writable=[box.workspace.scratch, own],
        readable=readable,
        hidden=[own / reach.login] if job.is_metered else [],
        temporary=reach.temporary,
    )
