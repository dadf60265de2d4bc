"""The `[router]` settings, with its channels. Every command loads them, so imports stay light."""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.model import (
    ONE_OR_MANY,
    Duration,
    Model,
    Name,
    PositiveDuration,
    Priority,
    Url,
    Variable,
    kind_among,
)
from lowtide.dispatcher.router.triage.settings import Phrase, Phrases
from lowtide.jobs.policy.handlers import AgentHandler, Handler, agents_among
from lowtide.jobs.policy.pools import handlers_behind

ANYONE = "*"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def read_secret(variable: str) -> str:
    if value := os.environ.get(variable, "").strip():
        return value
    raise UsageError(f"the variable {variable} is not set. Export it.")


Id = Annotated[Phrase, BeforeValidator(lambda given: str(given) if type(given) is int else given)]
Ids = Annotated[tuple[Id, ...], ONE_OR_MANY]
Port = Annotated[int, Field(ge=1, le=65535)]
Proactive = Literal["off", "observe", "auto"]
CommandName = Literal["status", "why", "cancel", "pause", "resume", "report"]
CHANGING_COMMANDS = ("cancel", "pause", "resume")
Security = Literal["tls", "starttls", "none"]


class Route(Model):
    """Where every condition that it has holds, it replaces the channel's own choices."""

    senders: Ids = ()
    places: Ids = ()
    words: Phrases = ()
    addressed: bool | None = None

    handler: Name | None = None
    tenant: Name | None = None
    priority: Priority | None = None


class BaseChannel(Model):
    _ID: ClassVar[str] = ".+"
    _ID_HINT: ClassVar[str] = ""
    _NEEDED_TO_REPLY: ClassVar[tuple[str, ...]] = ()

    senders: Ids
    strangers: Literal["drop", "triage"] = "drop"
    places: Ids = (ANYONE,)
    proactive: Proactive | None = None  # None: the router's
    credibility: Annotated[float, Field(ge=-5, le=5)] = 0

    handler: Name
    tenant: Name | None = None
    priority: Priority = 0
    routes: tuple[Route, ...] = ()
    trust_agents: bool = False

    reply: bool = False
    reply_with: Literal["outcome", "summary", "result"] | None = None  # None: by who can read it
    commands: Annotated[tuple[CommandName, ...], ONE_OR_MANY] = ()

    @property
    def handlers(self) -> set[str]:
        return {self.handler, *(route.handler for route in self.routes if route.handler)}

    @property
    def speaks(self) -> bool:
        return self.reply or bool(self.commands)

    def reply_detail(self, *, is_public: bool) -> str:
        return self.reply_with or ("outcome" if is_public else "summary")

    def is_among(self, given: str, ids: tuple[str, ...]) -> bool:
        return ANYONE in ids or given in ids

    @model_validator(mode="after")
    def _check_senders_and_reply(self) -> Self:
        for sender in (*self.senders, *(s for route in self.routes for s in route.senders)):
            if sender != ANYONE and not re.fullmatch(self._ID, sender):
                raise UsageError(f"the sender {sender!r:.80} is not {self._ID_HINT}")
        for name in self._NEEDED_TO_REPLY:
            if self.speaks and not getattr(self, name):
                what = "reply = true" if self.reply else "answering `commands`"
                raise UsageError(f"{what} needs `{name}`. Add it.")
        return self

    @model_validator(mode="after")
    def _check_commands(self) -> Self:
        for command in self.commands:
            if command in CHANGING_COMMANDS and ANYONE in self.senders:
                raise UsageError(f'with senders = "*", anyone could {command}. Name the senders.')
            if command in ("pause", "resume") and self.tenant:
                raise UsageError(
                    f"a channel with a `tenant` acts for it, and a tenant may not {command}. "
                    "Take that out of `commands`."
                )
        return self


class GitHubSettings(BaseChannel):
    _ID = r"\d+"
    _ID_HINT = "a user's id. A login can change hands: use `gh api users/LOGIN --jq .id`."
    _NEEDED_TO_REPLY = ("token_env",)

    kind: Literal["github"]
    secret_env: Variable
    bot: Annotated[Phrase, AfterValidator(lambda login: login.removeprefix("@"))] | None = None
    token_env: Variable | None = None
    base_url: Url = "https://api.github.com"

    def is_among(self, given: str, ids: tuple[str, ...]) -> bool:
        return ANYONE in ids or given.lower() in map(str.lower, ids)


class SlackSettings(BaseChannel):
    _ID = r"[UW][A-Z0-9]+"
    _ID_HINT = 'a member id like "U024BE7LH". Copy it from the profile in Slack.'
    _NEEDED_TO_REPLY = ("token_env",)

    kind: Literal["slack"]
    secret_env: Variable
    bot: Id | None = None  # None: whom each event says that it is for
    token_env: Variable | None = None
    base_url: Url = "https://slack.com/api"


class FeishuSettings(BaseChannel):
    _ID = r"ou_\w+"
    _ID_HINT = 'an open id like "ou_84aad35d". `lowtide triage list` shows those of senders.'
    _NEEDED_TO_REPLY = ("app_id", "app_secret_env")

    kind: Literal["feishu", "lark"]
    secret_env: Variable  # the Encrypt Key, without which Feishu signs nothing
    verification_token_env: Variable
    bot: Id | None = None
    app_id: str | None = None
    app_secret_env: Variable | None = None
    base_url: Url | None = None

    @property
    def api_url(self) -> str:
        host = "open.feishu.cn" if self.kind == "feishu" else "open.larksuite.com"
        return self.base_url or f"https://{host}/open-apis"


class WebhookSettings(BaseChannel):
    _NEEDED_TO_REPLY = ("reply_url",)

    kind: Literal["webhook"]
    secret_env: Variable
    reply_url: Url | None = Field(default=None, repr=False)


class MailServer(Model):
    host: Phrase
    port: Port | None = None  # None: the usual one for `security`
    security: Security = "tls"

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        if self.security == "none" and self.host not in _LOOPBACK:
            raise UsageError('security = "none" would send the password in the clear. Use "tls".')
        return self


ServerOrHost = Annotated[
    MailServer, BeforeValidator(lambda given: {"host": given} if isinstance(given, str) else given)
]


class MailSettings(BaseChannel):
    _ID = r"[^@\s<>*]*@[^@\s<>]+"
    _ID_HINT = 'an address like "ada@example.com", or a domain like "@example.com".'
    _NEEDED_TO_REPLY = ("smtp",)

    kind: Literal["mail"]
    imap: ServerOrHost
    smtp: ServerOrHost | None = None
    user: Phrase
    password_env: Variable
    authserv_id: Phrase  # how the user's own server signs its Authentication-Results
    bot: Phrase | None = None
    folder: Phrase = "INBOX"
    interval: PositiveDuration = timedelta(minutes=1)

    def is_among(self, given: str, ids: tuple[str, ...]) -> bool:
        names = {ANYONE, given.lower(), f"@{given.lower().rpartition('@')[2]}"}
        return not names.isdisjoint(map(str.lower, ids))


HookSettings = GitHubSettings | SlackSettings | FeishuSettings | WebhookSettings
ChannelSettings = Annotated[
    HookSettings | MailSettings,
    Field(discriminator="kind"),
    kind_among("channel", "github", "slack", "feishu", "lark", "webhook", "mail"),
]


def _check_keep(keep: timedelta) -> timedelta:
    if keep < timedelta(days=5):
        raise UsageError("keep messages for 5 days or more, or a replayed one could run again.")
    return keep


class RouterSettings(Model):
    proactive: Proactive = "observe"
    keep: Annotated[Duration, AfterValidator(_check_keep)] = timedelta(days=14)
    channels: dict[Name, ChannelSettings] = Field(default_factory=dict)

    def problems(self, handlers: Mapping[str, Handler]) -> Iterator[str]:
        for name, channel in self.channels.items():
            for handler in sorted(channel.handlers):
                if problem := why_not_handler(channel, handler, handlers):
                    yield f"router.channels.{name}: {problem}"


def why_not_handler(channel: BaseChannel, name: str, handlers: Mapping[str, Handler]) -> str | None:
    if name not in handlers:
        return f"there is no handler {name!r}. {did_you_mean(name, handlers)}"
    for member, agent in agents_behind(name, handlers).items():
        if not (agent.shut_off or channel.trust_agents):
            return (
                f"a message could talk the agent {member!r} into lifting your limits. Set "
                f"shut_off = true in [handlers.{member}], or trust_agents = true for the channel."
            )
    return None


def agents_behind(name: str, handlers: Mapping[str, Handler]) -> dict[str, AgentHandler]:
    return agents_among(handlers_behind(name, handlers))
