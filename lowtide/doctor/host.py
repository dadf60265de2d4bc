"""Has this host the programs and the credentials that the settings need?"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial

from lowtide.admission.policy import Provider
from lowtide.base.errors import LowtideError
from lowtide.dispatcher.receipts.notify import notify_destinations
from lowtide.dispatcher.receipts.webhook import Endpoint
from lowtide.dispatcher.router.channels import check_can_receive, check_can_reply
from lowtide.dispatcher.router.settings import ChannelSettings, MailSettings, read_secret
from lowtide.dispatcher.settings import SourceSettings, zone_of
from lowtide.dispatcher.todos.sources import open_source
from lowtide.doctor.finding import Finding
from lowtide.doctor.projects import try_project
from lowtide.host.settings import Settings
from lowtide.jobs.kinds import table
from lowtide.jobs.kinds.agent.sandbox import why_agents_are_exposed
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.kinds.project import Project
from lowtide.jobs.meter.meter import lacks
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.handlers import AgentHandler, agents_among, local_among
from lowtide.service.tokens import read_configured


def check_host(settings: Settings, policy: FleetPolicy) -> Iterator[Finding]:
    """`policy` is the one that workers obey."""
    yield from _keys(policy)
    yield from _handlers(settings, policy)
    if agents := agents_among(policy.handlers):
        yield _sandbox(agents)
    for name, source in settings.dispatcher.sources.items():
        yield _attempt(f"source {name}", partial(_read_source, source, policy))
    for name, channel in settings.dispatcher.router.channels.items():
        yield _attempt(f"channel {name}", partial(_read_secrets, name, channel))
    if (receipts := settings.dispatcher.receipts).notify:
        yield _attempt(
            "receipts", lambda: f"{len(notify_destinations(receipts))} valid; none was sent."
        )
    if receipts.webhook:
        yield _attempt(
            "webhooks", lambda: f"{len([*map(Endpoint, receipts.webhook)])} valid; none was sent."
        )
    if settings.web.tokens:
        yield _attempt("web tokens", lambda: f"{len(read_configured(settings.web))} set.")


def _keys(policy: FleetPolicy) -> Iterator[Finding]:
    for name, provider in policy.providers.items():
        # Prices are left out, since the warnings about money cover them.
        if lack := lacks(Provider(api=provider.api)):
            fix = "Set it wherever its worker runs. Until then its jobs wait."
            yield Finding(f"provider {name}", "problem", f"On this host, {lack}.", fix)
        elif provider.api and provider.api.key_env:
            yield Finding(f"provider {name}", "ok", f"{provider.api.key_env} is set.")


def _handlers(settings: Settings, policy: FleetPolicy) -> Iterator[Finding]:
    local_handlers = local_among(policy.handlers)
    with closing(Host(home=settings.home, private_paths=settings.private_paths)) as host:
        for name, handler in policy.handlers.items():
            if lack := table.lacks(handler, host, bool(policy.provider(handler.provider).api)):
                fix = "Install or set it on each host with a worker. Until then its jobs wait."
                yield Finding(f"handler {name}", "problem", f"On this host, {lack}.", fix)
            else:
                yield Finding(f"handler {name}", "ok", "Its program and variables are here.")
                if (local := local_handlers.get(name)) and local.repo:
                    project = Project.without_job(local, host, policy, "doctor")
                    yield try_project(project, local.repo, f"worktree of {name}")


def _sandbox(agents: Mapping[str, AgentHandler]) -> Finding:
    exposed = ", ".join(name for name, agent in agents.items() if not agent.shut_off)
    if cause := why_agents_are_exposed():
        effect = f"That of {exposed} can read your logins, and lift a pause."
        detail = f"Agents cannot be confined here: {cause}. {effect if exposed else 'They wait.'}"
        fix = "Mend that, or run their worker as a user of its own, with `shut_off = false`."
        return Finding("sandbox", "warning", detail, fix)
    if exposed:
        detail = f"The agent of {exposed} can read your logins and use the network."
        return Finding("sandbox", "warning", detail, "Take out `shut_off = false`.")
    online = ", ".join(name for name, agent in agents.items() if agent.network)
    more = f" That of {online} has the network too." if online else ""
    return Finding("sandbox", "ok", f"Agents reach only their workspace and their provider.{more}")


def _read_source(settings: SourceSettings, policy: FleetPolicy) -> str:
    with closing(open_source(settings, zone_of(settings, policy.timezone))) as source:
        return f"{len(source.poll().tasks):,} read from {source.place}."


def _read_secrets(name: str, channel: ChannelSettings) -> str:
    if isinstance(channel, MailSettings):
        read_secret(channel.password_env)
    else:
        check_can_receive(name, channel)
        if channel.speaks:
            check_can_reply(name, channel)
    return "Its variables are set."


def _attempt(check: str, action: Callable[[], str]) -> Finding:
    try:
        return Finding(check, "ok", action())
    except LowtideError as error:
        return Finding(check, "problem", str(error))
