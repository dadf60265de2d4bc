"""Checks of a set-up, each with its remedy. They only read, unless asked to repair."""

from collections.abc import Iterator
from contextlib import closing

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.doctor.books import check_counters
from lowtide.doctor.finding import Finding
from lowtide.doctor.fleet import check_fleet
from lowtide.doctor.host import check_host
from lowtide.doctor.redis_server import check_server
from lowtide.host.private_redis import PrivateServer, find_program
from lowtide.host.settings import Settings
from lowtide.jobs.policy.applied import read_applied
from lowtide.service.money_warnings import money_warnings
from lowtide.store import Store
from lowtide.store.failures import ScriptError


def examine(settings: Settings, *, repair: bool = False) -> Iterator[Finding]:
    """Without Redis, this host is still checked."""
    policy = settings.policy
    try:
        with closing(Store.connect(settings.server_url())) as store:
            yield from check_server(store, accept_data_loss=policy.accept_data_loss)
            # A damaged counter can keep the other checks from reading the fleet.
            yield from check_counters(store, repair=repair)
            applied = read_applied(store)
            policy = applied.policy or policy
            yield from check_fleet(store, settings, applied)
    except (RedisUnavailable, ScriptError) as error:
        yield _without_server(settings, error)
    for warning in money_warnings(policy):
        yield Finding(warning.subject, "warning", warning.detail, warning.fix)
    yield from check_host(settings, policy)


def _without_server(settings: Settings, error: Exception) -> Finding:
    """Between `init` and the first `up`, all that is needed is the program."""
    if settings.redis_url or not settings.path or PrivateServer(settings.home).data.exists():
        return Finding("redis", "problem", str(error))
    try:
        return Finding("redis", "ok", f"`lowtide up` will start {find_program()}.")
    except LowtideError as lack:
        return Finding("redis", "problem", str(lack))
