"""Putting this host's settings into effect for the whole fleet."""

from lowtide.admission import peaks
from lowtide.base.errors import LowtideError
from lowtide.host.web_settings import WebSettings
from lowtide.jobs.policy.fleet import apply, consequences_of
from lowtide.service import Service
from lowtide.service.money_warnings import money_warnings
from lowtide.service.tokens import FileTokens
from lowtide.store.durability import why_it_forgets


def apply_policy(
    service: Service, web: WebSettings | None = None, *, dry_run: bool = False
) -> tuple[list[str], list[str]]:
    """Publish the policy and `web`'s tokens. Returns the changes, and warnings."""
    service.caller.must_be_operator()
    store, by = service.store, service.caller.signature
    policy, now = service.shared.local_policy, store.now()
    forgets = why_it_forgets(store, accept_data_loss=policy.accept_data_loss)
    if forgets and not dry_run:
        raise LowtideError(f"Nothing was applied. {forgets}")
    touched = [*filter(None, [forgets]), *consequences_of(store, policy)]
    tokens = web and FileTokens.plan(store, web)
    changes = apply(store, policy, by=by, dry_run=dry_run)
    if tokens:
        changes, touched = changes + tokens.changes, touched + tokens.warnings
        if not dry_run:
            tokens.publish(by)
    return changes, touched + [
        f"provider {name}: {warning}"
        for name, provider in policy.providers.items()
        for warning in (peaks.warnings(provider.peak, now) if provider.peak else [])
    ] + [str(warning) for warning in money_warnings(policy)]
