"""The `[web]` settings. Every command loads them, so imports stay light."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lowtide.base.errors import UsageError
from lowtide.base.model import Model, Name, readable_by

LOOPBACK = "127.0.0.1"
DEFAULT_LISTEN = f"{LOOPBACK}:8433"

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]:|(?P<host>[\w.-]*):)?(?P<port>[0-9]{1,5})")


def parse_address(text: str) -> tuple[str, int]:
    """A port alone means loopback: no other network is served unless it is named."""
    found = _ADDRESS.fullmatch(text.strip())
    if not found or int(found["port"]) > 65_535:
        raise UsageError(
            f'{text!r:.80} is not an address to listen on. Write it like "{DEFAULT_LISTEN}", '
            '"0.0.0.0:8433" or "[::1]:8433".'
        )
    return found["v6"] or found["host"] or LOOPBACK, int(found["port"])


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        # Not echoed: what stands here by mistake is often the token itself.
        raise UsageError(
            'name the variable that holds the token, in capitals, like token_env = "ACME_TOKEN".'
        )
    return name


class TokenSettings(Model):
    token_env: Annotated[str, AfterValidator(_check_variable)]
    role: Literal["operator", "tenant", "metrics"]
    tenant: Name | None = None  # None: the token's name
    handlers: tuple[Name, ...] = ()
    providers: tuple[Name, ...] = ()  # those that it may call through the meter
    allow_peak: bool = False  # for those calls

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role == "tenant" and not (self.handlers or self.providers):
            raise UsageError('list what this tenant may submit, like handlers = ["report"].')
        if self.role == "operator" and (self.tenant or self.handlers):
            raise UsageError(
                "an operator is not limited by `tenant` or `handlers`. "
                'Leave them out, or use role = "tenant".'
            )
        if self.role == "metrics" and (self.tenant or self.handlers or self.providers):
            raise UsageError("this role only reads /metrics, so give it nothing but `token_env`.")
        return self


class WebSettings(Model):
    listen: Annotated[str | None, BeforeValidator(str), readable_by(parse_address)] = None
    tokens: dict[Name, TokenSettings] = Field(default_factory=dict)
