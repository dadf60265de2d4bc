"""Keeps the values of a handler's variables out of everything that lowtide stores."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)


def _is_secret(name: str, value: str) -> bool:
    """Masking DEBUG=1 or a folder's name would only garble the output."""
    if os.path.isabs(value) and os.path.exists(value):
        return False
    return len(value) >= (4 if _SECRET_NAME.search(name) else 8)


class Secrets:
    def __init__(self, variables: Mapping[str, str]) -> None:
        values = {value.strip() for name, value in variables.items() if _is_secret(name, value)}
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
