"""The `[handlers.NAME]` tables: each is a named way to run jobs."""

import hashlib
import json
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lowtide.admission.usage import Usage
from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.model import (
    Model,
    Money,
    Name,
    PositiveDuration,
    Variable,
    VariableOrPattern,
    kind_among,
)
from lowtide.base.names import DEFAULT, dotted_path

_SHORT_ANSWER_TOKENS = 256


def _check_word(word: str) -> str:
    if "\0" in word:
        raise UsageError(f"{word!r:.80} holds a NUL character, which no program can be given.")
    return word


def _check_list(given: Any) -> Any:
    if isinstance(given, str | dict):
        raise UsageError('write a list with one item for each word, like ["first", "second"].')
    return given


def _check_path(given: str) -> str:
    if not (path := dotted_path(given)):
        raise UsageError(f'{given!r:.80} is not a dotted path. Write it like "myapp.ocr".')
    return path


def _anchor(path: str, info: ValidationInfo) -> str:
    """A relative path is from the settings file. `~` is left for each worker to expand."""
    if not path.strip():
        raise UsageError("name a folder.")
    base = (info.context or {}).get("base")
    if base and not path.startswith("~"):
        path = os.path.join(os.path.abspath(base), path)
    return os.path.normpath(path)


def _check_inside(path: str) -> str:
    if path.startswith(("/", "~")) or os.path.normpath(path).split("/")[0] in (".", ".."):
        raise UsageError(
            f'name a file from the top of the repository, like ".env", not {path!r:.80}.'
        )
    return path


DottedPath = Annotated[str, AfterValidator(_check_path)]
Word = Annotated[str, AfterValidator(_check_word)]
Folder = Annotated[Word, AfterValidator(_anchor)]
Inside = Annotated[Word, AfterValidator(_check_inside)]
Words = Annotated[tuple[Word, ...], BeforeValidator(_check_list)]
Variables = Annotated[tuple[Variable, ...], BeforeValidator(_check_list)]
AgentName = Literal["dsh", "claude", "codex"]
Strategy = Literal["round_robin", "random", "weighted", "hash", "least_active", "ordered"]
ParkCause = Literal["hold", "budget", "peak", "paused"]


def _check_causes(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        raise UsageError('list what it stops for, like park = ["hold", "budget"].')
    for cause in given:
        if cause not in (known := get_args(ParkCause)):
            raise UsageError(f"no job parks for {cause!r:.80}. {did_you_mean(str(cause), known)}")
    return given


class Repositories(NamedTuple):
    """Where a handler's jobs may work on a branch."""

    own: str | None = None
    folders: tuple[str, ...] = ()  # A job may name one of its own in or under these.
    base: str | None = None  # None: the branch that is checked out


_NO_REPOSITORIES = Repositories()


class BaseHandler(Model):
    """The defaults that a handler gives its jobs, and the facts about its kind.

    Code outside policy/ and kinds/ asks for these facts, and never for the kind itself.
    """

    is_pool: ClassVar[bool] = False  # it runs no job itself, and has no provider
    is_function: ClassVar[bool] = False  # its jobs call the user's Python
    is_agent: ClassVar[bool] = False  # its jobs have sessions, in which a reply goes on
    is_model_call: ClassVar[bool] = False  # each job is a text for the meter to send
    is_remote: ClassVar[bool] = False  # its jobs spend at their provider, out of the meter's sight
    can_track: ClassVar[bool] = False  # a run may end as "tracking", and the job is then polled

    provider: Name = DEFAULT
    account: Name | None = None
    timeout: PositiveDuration = timedelta(minutes=30)
    cost: Money | None = None
    max_cost: Money | None = None
    tokens: Annotated[int, Field(ge=0, le=10**12)] | None = None
    idempotent: bool = False
    retries: Annotated[int, Field(ge=0, le=1000)] = 0
    backoff: PositiveDuration = timedelta(seconds=10)
    by: PositiveDuration | None = None  # from when a job is due

    @property
    def lock(self) -> str | None:
        """A name that only one running job of the fleet may hold."""
        return None

    @property
    def variables(self) -> tuple[str, ...]:
        """Those of the worker's that it lists for its jobs."""
        return ()

    @property
    def also_calls(self) -> tuple[str, ...]:
        """The providers that its jobs may call beside their own."""
        return ()

    @property
    def withheld(self) -> tuple[str, ...]:
        """Those that are for the commands around its jobs, and not for the jobs."""
        return ()

    @property
    def may_spawn(self) -> tuple[str, ...]:
        """The handlers that its jobs' children may use."""
        return ()

    @property
    def fixed_workspace(self) -> str | None:
        return None

    @property
    def idle_timeout_s(self) -> float | None:
        return None

    @property
    def repositories(self) -> Repositories:
        return _NO_REPOSITORIES

    @property
    def uses_git(self) -> bool:
        return False

    def likely_usage(self, text: str) -> Usage | None:
        """Of a job with this text, where that tells."""
        return None

    @property
    def unlikely_usage(self) -> Usage | None:
        """What the longest answer would add to `likely_usage`."""
        return None

    @property
    def check_command(self) -> tuple[str, ...]:
        """What decides whether a job's work is done."""
        return ()

    @property
    def called_model(self) -> str | None:
        """The one model that its jobs call, where its settings say so."""
        return None

    @property
    def result_fields(self) -> list[str]:
        """Those that every result has, by its schema."""
        return []

    def default_of(self, option: str) -> Any:
        """What it gives a job that has no such option of its own."""
        return getattr(self, option, None)

    def going_on_in(self, function: str) -> Self:
        """The handler for a job's next step, in another function."""
        raise ValueError("its handler is no longer a function")


class ProcessHandler(BaseHandler):
    """A handler that starts a process."""

    env: Annotated[tuple[VariableOrPattern, ...], BeforeValidator(_check_list)] = ()
    spawns: Annotated[tuple[Name, ...], BeforeValidator(_check_list)] = ()
    workspace: Word | None = None  # None: a fresh folder for each job

    @field_validator("workspace")
    @classmethod
    def _anchor_workspace(cls, path: str | None, info: ValidationInfo) -> str | None:
        if path is None:
            return None
        if not path.strip():
            raise UsageError("name a folder, or leave `workspace` out for a fresh one each time.")
        return _anchor(path, info)

    @property
    def lock(self) -> str | None:
        if self.workspace is None:
            return None
        return f"workspace-{hashlib.sha256(os.fsencode(self.workspace)).hexdigest()[:16]}"

    @property
    def variables(self) -> tuple[str, ...]:
        return self.env

    @property
    def may_spawn(self) -> tuple[str, ...]:
        return self.spawns

    @property
    def fixed_workspace(self) -> str | None:
        return self.workspace


class LocalHandler(ProcessHandler):
    """A handler whose work is done in its process, and so may be done on a repository."""

    idle_timeout: PositiveDuration | None = None
    repo: Folder | None = None
    repos: Annotated[tuple[Folder, ...], BeforeValidator(_check_list)] = ()
    base: Annotated[Word | None, Field(pattern=r"^[^-\s~^:][^\s~^:]*$")] = None
    max_unreviewed: Annotated[int | None, Field(ge=1, le=10**6)] = None
    # Pydantic has a `copy` of its own. None: what the repository's .worktreeinclude names.
    copies: Annotated[tuple[Inside, ...] | None, BeforeValidator(_check_list)] = Field(
        None, alias="copy"
    )
    setup: Words = ()
    setup_env: Variables = ()
    publish: Words = ()
    publish_env: Variables = ()

    @property
    def idle_timeout_s(self) -> float | None:
        return self.idle_timeout.total_seconds() if self.idle_timeout else None

    @property
    def repositories(self) -> Repositories:
        return Repositories(self.repo, self.repos, self.base)

    @property
    def uses_git(self) -> bool:
        return bool(self.repo or self.repos)

    @property
    def withheld(self) -> tuple[str, ...]:
        return self.setup_env + self.publish_env

    @model_validator(mode="after")
    def _check_repository(self) -> Self:
        if self.uses_git and self.workspace:
            raise UsageError("a job on a repository works in a worktree, so leave `workspace` out.")
        for name in ("base", "max_unreviewed", "copies", "setup", "publish"):
            if getattr(self, name) and not self.uses_git:
                raise UsageError(f"`{type(self).model_fields[name].alias or name}` needs a `repo`.")
        for name in ("setup", "publish"):
            if getattr(self, f"{name}_env") and not getattr(self, name):
                raise UsageError(f"`{name}_env` needs a command in `{name}`.")
        return self


class CodeHandler(LocalHandler):
    """A handler that runs the user's own code."""

    other_providers: Annotated[tuple[Name, ...], BeforeValidator(_check_list)] = ()

    @property
    def also_calls(self) -> tuple[str, ...]:
        return self.other_providers


class CommandHandler(CodeHandler):
    kind: Literal["command"] = "command"
    argv: Words

    @field_validator("argv")
    @classmethod
    def _check_program(cls, argv: tuple[str, ...]) -> tuple[str, ...]:
        if not argv or not argv[0]:
            raise UsageError('name a program, like argv = ["./report.sh", "--short"].')
        return argv


class FunctionHandler(CodeHandler):
    is_function = can_track = True

    kind: Literal["function"] = "function"
    function: DottedPath
    # It hands `current_job().api` to its SDK itself, so it can be metered in a thread.
    passes_api: bool = False
    # How many jobs a child process runs before it is replaced. 1 gives each job a new one.
    jobs_per_process: Annotated[int, Field(ge=1, le=10**9)] | None = None

    def going_on_in(self, function: str) -> Self:
        return self.model_copy(update={"function": function})


class RemoteHandler(ProcessHandler):
    """`timeout` is for the submit; the job's deadline is what ends the tracking."""

    is_remote = can_track = True

    kind: Literal["remote"] = "remote"
    remote: DottedPath  # a subclass of lowtide.remote.Remote
    poll_every: PositiveDuration = timedelta(seconds=10)
    poll_timeout: PositiveDuration = timedelta(minutes=1)
    max_poll_errors: Annotated[int, Field(ge=1, le=1000)] = 10  # in a row


def _read_schema(given: Any) -> Any:
    """A table, or JSON as text, which is how schemas are usually handed around."""
    from jsonschema import Draft202012Validator, SchemaError, validators  # It is slow to import.

    try:
        schema = json.loads(given) if isinstance(given, str) else given
        if not isinstance(schema, dict):
            raise ValueError("it is no table or object")
        validators.validator_for(schema, Draft202012Validator).check_schema(schema)
    except (ValueError, SchemaError) as error:
        raise UsageError(f"this is no JSON schema: {getattr(error, 'message', error)}") from None
    return schema


class LlmHandler(BaseHandler):
    """One model call through the meter. The job's text is the prompt."""

    is_model_call = can_track = True

    kind: Literal["llm"] = "llm"
    model: Annotated[str, Field(pattern=r"^[!-~]{1,200}$")]
    system: str = ""
    answer_schema: Annotated[dict[str, JsonValue] | None, BeforeValidator(_read_schema)] = Field(
        None, alias="schema"
    )
    max_tokens: Annotated[int, Field(ge=1, le=10**6)] = 4096
    parameters: dict[str, JsonValue] = Field(default_factory=dict)  # more fields for the request

    @property
    def called_model(self) -> str | None:
        return self.model

    @property
    def result_fields(self) -> list[str]:
        fields = (self.answer_schema or {}).get("properties")
        return list(fields) if isinstance(fields, dict) else []

    def likely_usage(self, text: str) -> Usage:
        given = len(f"{self.system}{text}{self.answer_schema or ''}".encode(errors="replace")) // 3
        output = min(self.max_tokens, _SHORT_ANSWER_TOKENS)
        return Usage(input_tokens=given, output_tokens=output, model=self.model)

    @property
    def unlikely_usage(self) -> Usage:
        output = max(self.max_tokens - _SHORT_ANSWER_TOKENS, 0)
        return Usage(input_tokens=0, output_tokens=output, model=self.model)

    @field_validator("parameters")
    @classmethod
    def _check_parameters(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in sorted(
            given.keys() & {"model", "messages", "system", "stream", "n", "max_tokens"}
        ):
            raise UsageError(f"lowtide sets `{name}` itself. Leave it out.")
        return given


class PoolHandler(BaseHandler):
    """Hands each job to one of its members, whose own settings then apply."""

    is_pool = True

    kind: Literal["pool"] = "pool"
    members: Annotated[tuple[Name, ...], BeforeValidator(_check_list), Field(min_length=1)]
    strategy: Strategy = "round_robin"
    weights: dict[Name, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)  # default 1
    hash_by: Literal["key", "tenant", "text"] = "key"
    move_waiting: bool = False  # away from a member that cannot work

    @property
    def moves_jobs(self) -> bool:
        return self.move_waiting or self.strategy == "ordered"

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        for name in sorted(self.model_fields_set & BaseHandler.model_fields.keys()):
            raise UsageError(f"a pool has no `{name}` of its own. Set it on the members.")
        for name in sorted(self.weights.keys() - set(self.members)):
            raise UsageError(f"weights: {name!r} is no member. {did_you_mean(name, self.members)}")
        if self.weights and self.strategy != "weighted":
            raise UsageError('weights count only with strategy = "weighted".')
        return self


class AgentHandler(LocalHandler):
    is_agent = True

    kind: Literal["agent"] = "agent"
    agent: AgentName
    program: Word | None = None  # None: the agent's name, on the worker's PATH
    args: Words = ()  # further options for the program
    shut_off: bool = True  # It is confined, and waits for a worker that can do that.
    network: bool = False  # It and its check reach more than its provider.
    visible: Annotated[tuple[Folder, ...], BeforeValidator(_check_list)] = ()  # to both, to read
    check: Words = ()  # the command that decides whether it is done
    check_turns: Annotated[int, Field(ge=0, le=20)] = 2  # after a check that failed
    check_unconfined: bool = False
    # Of a subscription's five-hour or weekly window: once it is used, the account is held.
    subscription_share: Annotated[float | None, Field(gt=0, le=1)] = None
    # What it stops for between two steps, and goes on after.
    park: Annotated[tuple[ParkCause, ...], BeforeValidator(_check_causes)] = ("hold", "budget")

    @property
    def check_command(self) -> tuple[str, ...]:
        return self.check

    @model_validator(mode="after")
    def _check_share(self) -> Self:
        if self.subscription_share and self.agent == "dsh":
            raise UsageError("dsh has no subscription to share. Give its provider a `budget`.")
        return self

    @field_validator("agent", mode="before")
    @classmethod
    def _check_agent(cls, name: Any) -> Any:
        if name not in (known := get_args(AgentName)):
            raise UsageError(f"unknown agent {name!r:.80}. {did_you_mean(str(name), known)}")
        return name


def _python_is_function(given: Any) -> Any:
    is_python = isinstance(given, dict) and given.get("kind") == "python"
    return {**given, "kind": "function"} if is_python else given


Handler = Annotated[
    CommandHandler | FunctionHandler | AgentHandler | LlmHandler | RemoteHandler | PoolHandler,
    Field(discriminator="kind"),
    kind_among("handler", "command", "function", "agent", "llm", "remote", "pool"),
    BeforeValidator(_python_is_function),
]


def agents_among(handlers: Mapping[str, Handler]) -> dict[str, AgentHandler]:
    return {name: handler for name, handler in handlers.items() if handler.kind == "agent"}


def local_among(handlers: Mapping[str, Handler]) -> dict[str, LocalHandler]:
    return {name: found for name, found in handlers.items() if isinstance(found, LocalHandler)}
