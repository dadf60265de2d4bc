"""Keeps the values of a handler's variables out of everything that lowtide stores."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

MASK = "***"
# Other text holds a shorter value by chance, as it does a placeholder such as "none".
SHORTEST_SECRET = 8
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
# These go by whole words, so that neither AUTHOR nor MAX_TOKENS is a secret.
_SECRET_WORD = re.compile(
    r"(^|_)((API|ACCESS|SECRET|PRIVATE|MASTER)?KEYS?|[A-Z]*(TOKEN|SECRETS?|PASSWORD|PASSWD)"
    r"|PASS(PHRASE|CODE)?|PWD|CREDENTIALS?|CREDS|AUTH(ORIZATION)?|PAT|COOKIE|WEBHOOK)\d*(_|$)"
)
_ONLY_ABOUT_ONE = re.compile(
    r"_(PREFIX|NAME|USER(NAME)?|FILE|DIR|HOST|DOMAIN|REGION|TYPE|MODE|METHOD|PROVIDER|FIELD|COLUMN"
    r"|LIMIT|BUDGET|LENGTH|TTL|TIMEOUT|ENABLED|ENDPOINT|(?<!WEBHOOK_)UR[LI])$"
    r"|(^|_)(SORT|PRIMARY|PARTITION|OBJECT)_KEY$"
)
_SECRET_SHAPE = re.compile(
    r"://[^/@\s]*:[^/@\s]+@|://[^/@\s]{16,}@"  # a URL with a login
    r"|(?i:(key|token|secret|password|pwd|sig|signature)\"?[=:]\s*[^\s&;]{4})"  # among settings
    r"|PRIVATE KEY-----|^(Bearer|Basic) \S{16,}$"
    r"|\b(sk|rk|gh[pousr]|github_pat|glpat|xox[a-z]|hf|whsec)[-_][\w-]{8}|\bAKIA[A-Z0-9]{16}"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")


def _may_be_secret(name: str, value: str) -> bool:
    """Masking DEBUG=1 or a folder's name would only garble the output."""
    if os.path.isabs(value) and os.path.exists(value):
        return False
    return len(value) >= (4 if _SECRET_NAME.search(name) else SHORTEST_SECRET)


def _is_secret(name: str, value: str) -> bool:
    name = name.upper()
    if _SECRET_WORD.search(name) and not _ONLY_ABOUT_ONE.search(name):
        return value.lower() not in ("true", "false", "none", "null")
    is_random = not name.endswith("_ID") and any(map(_is_random, _LONG_WORD.findall(value)))
    return is_random or bool(_SECRET_SHAPE.search(value))


def _is_random(word: str) -> bool:
    return all(any(map(is_kind, word)) for is_kind in (str.islower, str.isupper, str.isdigit))


class Secrets:
    """A log or an error can spare any value that may be a secret. A result cannot."""

    def __init__(self, variables: Mapping[str, str], keys: Iterable[str] = ()) -> None:
        """`keys` are those of providers, whatever their variables are called."""
        self._listed = {n: v for n, v in variables.items() if _may_be_secret(n, v)}
        self._keys = [key for key in keys if _may_be_secret("KEY", key)]
        values = {value.strip() for value in (*self._listed.values(), *self._keys)}
        forms = {
            form
            for value in filter(None, values)
            for form in (
                value,
                json.dumps(value)[1:-1],
                json.dumps(value, ensure_ascii=False)[1:-1],
            )
        }
        self._texts = sorted(forms, key=len, reverse=True)  # one may be the start of another
        self._bytes = [os.fsencode(text) for text in self._texts]

    @cached_property
    def in_results(self) -> "Secrets":
        """Only those that are secrets by their name or their shape."""
        listed = {name: value for name, value in self._listed.items() if _is_secret(name, value)}
        # A local server's key may be a word like "ollama".
        return Secrets(listed, [key for key in self._keys if len(key) >= 16 or _is_secret("", key)])

    def mask(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, MASK)
        return text

    def mask_json(self, document: str) -> str:
        """Mask within the values, so that the document stays JSON."""
        if not self._texts or not any(secret in document for secret in self._texts):
            return document
        return json.dumps(self._mask_value(json.loads(document)))

    def mask_stream(self, data: bytes) -> tuple[bytes, bytes]:
        """What may be shown, and an end to hold back because a secret may be starting in it."""
        cut = len(data)
        for secret in self._bytes:
            start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
            while start >= 0 and not secret.startswith(data[start:]):
                start = data.find(secret[:1], start + 1)
            cut = min(cut, start) if start >= 0 else cut
        for secret in self._bytes:  # never cut through a whole one
            start = data.find(secret, max(0, cut - len(secret) + 1), cut + len(secret) - 1)
            if 0 <= start < cut:
                cut = start + len(secret)
        return self.mask_bytes(data[:cut]), data[cut:]

    def mask_bytes(self, data: bytes) -> bytes:
        for secret in self._bytes:
            data = data.replace(secret, MASK.encode())
        return data

    def _mask_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.mask(key): self._mask_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._mask_value(item) for item in value]
        if isinstance(value, str):
            return self.mask(value)
        return MASK if value is not None and json.dumps(value) in self._texts else value


NO_SECRETS = Secrets({})
