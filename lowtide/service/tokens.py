"""The API's tokens. Redis has each one's digest and rights, and is asked at every request."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from typing import Any, cast

from pydantic import ValidationError

from lowtide.base.errors import UsageError
from lowtide.base.model import Model
from lowtide.host.web_settings import TokenSettings, WebSettings
from lowtide.service.caller import Caller, Forbidden
from lowtide.store import Script, Store, keys

TOKEN = re.compile(r"[!-~]{16,512}")

_FIND = Script("service/find_token")
_WRITE = Script("service/write_tokens")


class Grant(Model):
    """What a token may do. It is a stored format."""

    name: str
    role: str
    tenant: str | None = None
    handlers: tuple[str, ...] = ()
    providers: tuple[str, ...] = ()
    allow_peak: bool = False
    token_env: str | None = None  # of a token in the settings file
    digest: str | None = None  # None if `apply` lacked that variable: each server's own then counts
    replaced: tuple[str, ...] = ()  # its earlier digests, which a stale variable must not revive

    @classmethod
    def of(cls, name: str, entry: TokenSettings, digest: str | None) -> "Grant":
        tenant = (entry.tenant or name) if entry.role == "tenant" else None
        return cls(**entry.model_dump() | {"name": name, "tenant": tenant, "digest": digest})

    @property
    def caller(self) -> Caller:
        if self.role == "metrics":
            raise Forbidden("This token only reads /metrics.")
        return Caller(self.name, self.tenant, self.handlers, self.providers, self.allow_peak)


def digest_of(token: str) -> str:
    """Only digests are compared, so the time that a lookup takes says nothing of any token."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def read_configured(settings: WebSettings, *, may_be_unset: bool = False) -> dict[str, Grant]:
    """The file's tokens by name, with the values that this process has for them."""
    grants: dict[str, Grant] = {}
    names: dict[str, str] = {}
    for name, entry in settings.tokens.items():
        token = os.environ.get(entry.token_env, "").strip()
        if not TOKEN.fullmatch(token) and (token or not may_be_unset):
            problem = "must be 16 to 512 ASCII characters without spaces" if token else "is not set"
            raise UsageError(
                f"web.tokens.{name}: the variable {entry.token_env} {problem}. "
                "`openssl rand -hex 24` makes a token."
            )
        if token and names.setdefault(token, name) != name:
            raise UsageError(
                f"web.tokens.{name} has the same token as {names[token]}. Give each its own."
            )
        grants[name] = Grant.of(name, entry, digest_of(token) if token else None)
    return grants


def parse_grant(stored: str) -> Grant | None:
    """None if it is damaged. A tenant's that had lost its tenant would be an operator's."""
    try:
        grant = Grant.model_validate_json(stored)
    except ValidationError:
        return None
    return grant if grant.tenant or grant.role in ("operator", "metrics") else None


def find_grant(store: Store, digest: str, configured: Grant | None) -> Grant | None:
    """`configured` is what this host's settings say of that token. It counts until an `apply`."""
    reply = store.run(_FIND, {"digest": digest, "id": configured and configured.name})
    if "grant" not in reply:
        return None if reply["is_applied"] else configured
    if not (grant := parse_grant(reply["grant"])):
        return None
    is_from_variable = not grant.digest and configured and configured.token_env == grant.token_env
    return grant if grant.digest == digest or is_from_variable else None


@dataclass(frozen=True)
class FileTokens:
    """The settings file's, as `apply` is about to publish them. Their ids are their names."""

    _store: Store
    _old: dict[str, Grant]
    _new: dict[str, Grant]
    warnings: list[str]

    @classmethod
    def plan(cls, store: Store, settings: WebSettings) -> "FileTokens":
        with store.errors():
            ids = json.loads(cast(bytes, store.redis.get(keys.FILE_TOKENS) or b"[]"))
            stored = cast(list[Any], store.redis.hmget(keys.TOKENS, ids)) if ids else []
        old = {g.name: g for g in map(Grant.model_validate_json, filter(None, stored))}
        new, warnings = {}, []
        for name, grant in read_configured(settings, may_be_unset=True).items():
            before = old.get(name)
            new[name] = _succeed(before, grant) if before else grant
            about = f"web.tokens.{name}: {grant.token_env}"
            if grant.digest in new[name].replaced:
                warnings.append(f"{about} holds a token that was replaced, so the newer one stays.")
            elif not new[name].digest and new[name] != before:
                warnings.append(
                    f"{about} is not set here, so the token works only on a server that has "
                    "started with it. To have it work at once, export it and apply again."
                )
        return cls(store, old, new, warnings)

    @property
    def changes(self) -> list[str]:
        return [f"- web.tokens.{name}" for name in self._old if name not in self._new] + [
            f"{'~' if name in self._old else '+'} web.tokens.{name}"
            for name, grant in self._new.items()
            if grant != self._old.get(name)
        ]

    def publish(self, by: str) -> None:
        put = {name: grant.model_dump_json(exclude_none=True) for name, grant in self._new.items()}
        request = {"remove": list(self._old), "put": put, "file_ids": json.dumps(list(put))}
        self._store.run(_WRITE, request | {"by": by, "changes": "; ".join(self.changes) or None})


def _succeed(old: Grant, new: Grant) -> Grant:
    """The new rights, with whichever value is the later one."""
    is_unknown = not new.digest and new.token_env == old.token_env
    digest = old.digest if is_unknown or new.digest in old.replaced else new.digest
    replaced = (*old.replaced, old.digest) if old.digest not in (None, digest) else old.replaced
    return new.model_copy(update={"digest": digest, "replaced": replaced})
