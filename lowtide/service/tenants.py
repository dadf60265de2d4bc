"""Tenants and their tokens, as an application manages them while the fleet runs."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypedDict

from pydantic import ValidationError

from lowtide.admission.entries import limits_of, seal, tenant_entry
from lowtide.admission.policy import ANY, Tenant
from lowtide.base.errors import LowtideError, UsageError, did_you_mean, quoted
from lowtide.base.names import DEFAULT, check_name
from lowtide.base.units import from_micros
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.service.caller import Caller
from lowtide.service.tokens import Grant, digest_of, parse_grant
from lowtide.store import Script, Store

LONGEST_PAGE = 1000

_CHANGE, _READ = Script("service/change_tenant"), Script("service/read_tenants")


class NoSuchTenant(LowtideError):
    """No tenant has that name, or none of its tokens that id."""


_REFUSALS: dict[str, tuple[type[LowtideError], str]] = {
    "no_tenant": (NoSuchTenant, "There is no tenant {name}. `lowtide tenant set {name}` adds it."),
    "no_token": (NoSuchTenant, "Tenant {name} has no such token. See `lowtide token list {name}`."),
    "in_file": (
        LowtideError,
        "Tenant {name} is in the settings file. Change it and its tokens there, and apply.",
    ),
    "has_jobs": (
        LowtideError,
        "Tenant {name} has jobs that have not ended, and they would run without a budget. "
        "Wait for them, or `lowtide cancel --tenant {name}`.",
    ),
}


class TenantSettings(TypedDict, total=False):
    """As in the settings file. A limit that is left out is no limit."""

    budget: Mapping[str, str | float | Decimal | None]
    concurrency: int | None
    requests_per_minute: int | None
    tokens_per_minute: int | None


@dataclass(frozen=True)
class TenantInfo:
    name: str
    budget: dict[str, Decimal]  # by period: "daily" and "monthly"
    concurrency: int | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    spent: dict[str, Decimal]  # today and this month, by the same names
    reserved: Decimal
    is_in_file: bool
    is_damaged: bool  # then its limits are unknown, and its jobs wait


@dataclass(frozen=True)
class TokenInfo:
    id: str
    handlers: list[str]
    providers: list[str]


@dataclass(frozen=True)
class NewToken(TokenInfo):
    token: str = field(repr=False)  # which is stored nowhere


@dataclass(frozen=True)
class Tenants:
    _store: Store
    _caller: Caller

    def read(self, name: str) -> TenantInfo:
        return _info(self._find(name))

    def page(self, limit: int = 100, after: str | None = None) -> list[TenantInfo]:
        """The file's and those set at run time, by name."""
        if not (isinstance(limit, int) and 1 <= limit <= LONGEST_PAGE):
            raise UsageError(f"The limit must be from 1 to {LONGEST_PAGE}, not {quoted(limit)}.")
        start = check_name(after, "tenant") if after else ""
        in_file = sorted(name for name in self._policy().tenants if name != ANY and name > start)
        found = self._run(_READ, {"names": in_file[:limit], "after": start, "most": limit})
        return sorted(map(_info, found), key=lambda tenant: tenant.name)[:limit]

    def set(self, name: str, settings: Mapping[str, Any] | Tenant) -> TenantInfo:
        """Add it, or replace all of its limits."""
        self._caller.must_be_operator()
        if name in (DEFAULT, ANY):
            raise UsageError(f'The limits of "{name}" belong in the settings file.')
        limits = _check_limits(settings)
        words = limits.model_dump_json(exclude_defaults=True)
        self._change("set_tenant", name, words=words, entry=seal(tenant_entry(limits)))
        return self.read(name)

    def remove(self, name: str) -> None:
        """With its tokens. Its jobs and what it has spent stay."""
        self._change("remove_tenant", name)

    def tokens(self, name: str) -> list[TokenInfo]:
        """A damaged one is listed with no rights, so that it can be revoked."""
        stored = dict(self._find(name, with_tokens=True)["grants"])
        return [
            TokenInfo(id_, [*grant.handlers], [*grant.providers])
            if (grant := parse_grant(stored[id_]))
            else TokenInfo(id_, [], [])
            for id_ in sorted(stored)
        ]

    def create_token(
        self, name: str, handlers: Sequence[str] = (), providers: Sequence[str] = ()
    ) -> NewToken:
        policy = self._policy()
        handlers = _check_known("handler", handlers, list(policy.handlers))
        providers = _check_known("provider", providers, policy.provider_names)
        if not (handlers or providers):
            raise UsageError("Name the handlers that the token may submit, or providers to call.")
        id_, token = f"{name}.{secrets.token_hex(6)}", f"lt_{secrets.token_hex(24)}"
        grant = Grant(
            name=id_,
            role="tenant",
            tenant=check_name(name, "tenant"),
            handlers=tuple(handlers),
            providers=tuple(providers),
            digest=digest_of(token),
        )
        stored = grant.model_dump_json(exclude_none=True)
        words = f"{id_}, for {', '.join([*handlers, *providers])}"
        self._change("create_token", name, words=words, id=id_, grant=stored)
        return NewToken(id_, handlers, providers, token)

    def revoke_token(self, name: str, token_id: str) -> None:
        self._caller.must_be_operator()
        if not str(token_id).startswith(f"{check_name(name, 'tenant')}."):
            raise _refusal("no_token", name)
        self._change("revoke_token", name, words=token_id, id=token_id)

    def _policy(self) -> FleetPolicy:
        self._caller.must_be_operator()
        return read_applied(self._store).policy_or_blank

    def _run(self, script: Script, request: dict[str, Any]) -> Any:
        self._caller.must_be_operator()
        return self._store.run(script, request)

    def _find(self, name: str, *, with_tokens: bool = False) -> Any:
        request = {"names": [check_name(name, "tenant")], "with_tokens": with_tokens}
        if not (found := self._run(_READ, request)):
            raise _refusal("no_tenant", name)
        return found[0]

    def _change(self, action: str, name: str, **more: str) -> None:
        request = {"action": action, "name": check_name(name, "tenant"), **more}
        if reply := self._run(_CHANGE, request | {"by": self._caller.signature}):
            raise _refusal(reply["refused"], name)


def _refusal(code: str, name: str) -> LowtideError:
    kind, words = _REFUSALS[code]
    return kind(words.format(name=name))


def _check_limits(settings: Mapping[str, Any] | Tenant) -> Tenant:
    try:
        return Tenant.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "The tenant"
        raise UsageError(f"{place}: {problem['msg'].removeprefix('Value error, ')}") from None


def _check_known(what: str, given: Sequence[str], known: list[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in known:
            raise UsageError(f"There is no {what} {quoted(name)}. {did_you_mean(name, known)}")
    return names


def _info(found: Mapping[str, Any]) -> TenantInfo:
    entry = dict(found["entry"])
    return TenantInfo(
        name=found["name"],
        **(limits := limits_of(entry)).model_dump(exclude={"budget"}),
        budget=limits.budget.model_dump(exclude_none=True),
        spent={period: from_micros(found[period]["spent"]) for period in ("daily", "monthly")},
        reserved=from_micros(found["daily"]["reserved"]),
        is_in_file=found["is_in_file"],
        is_damaged="damaged" in entry,
    )
