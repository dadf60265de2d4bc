"""Loading lowtide.toml and LOWTIDE_* variables into the models that each layer defines."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, create_model, model_validator
from pydantic_core import ErrorDetails

from lowtide.base.errors import RedisUnavailable, UsageError, did_you_mean
from lowtide.base.model import FilePath, Model
from lowtide.dispatcher.router.settings import RouterSettings
from lowtide.dispatcher.settings import DispatcherSettings, FileSettings
from lowtide.host.fleets import how_to_reach
from lowtide.host.given import (
    DEFAULT_HOME,
    PREFIX,
    TOO_DEEP,
    check_shape,
    read_file,
    read_variables,
    running_at,
)
from lowtide.host.private_socket import PrivateSocket
from lowtide.host.secret_names import secret_names
from lowtide.host.web_settings import WebSettings
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.pools import handlers_behind
from lowtide.jobs.policy.workspaces import check_workspace

_NESTING = "__"
# pydantic names Python's types, which a TOML file does not have.
_EXPECTED = {
    **dict.fromkeys(["dict_type", "model_type", "model_attributes_type"], "a table"),
    **dict.fromkeys(["list_type", "tuple_type"], 'a list, like ["a", "b"]'),
    **dict.fromkeys(["string_type", "path_type"], "text in quotes"),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "a whole number"),
    **dict.fromkeys(["float_type", "float_parsing"], "a number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "true or false"),
}


class HostSettings(Model):
    """What concerns this host alone, and is never published."""

    home: FilePath = Field(default=DEFAULT_HOME, validate_default=True)
    redis_url: str | None = Field(default=None, repr=False)
    on_missing_policy: Literal["closed", "open"] = "closed"
    allow_pickle: bool = False  # for the jobs of stock RQ producers, under `lowtide worker`
    web: WebSettings = Field(default_factory=WebSettings)


class Settings(HostSettings):
    """The file's top-level keys, each handed to the layer that has a field of that name."""

    path: Path | None
    policy: FleetPolicy
    dispatcher: DispatcherSettings

    @property
    def private_paths(self) -> list[Path]:
        """What no job may write to, lest it raise its own budget or hand itself work."""
        sources = self.dispatcher.sources.values()
        lists = [source.path for source in sources if isinstance(source, FileSettings)]
        return [*filter(None, [self.path]), self.home, *lists]

    def would_erase(self, applied: FleetPolicy | None) -> bool:
        """Whether applying these would lift every limit only because no file was found."""
        is_blank = not self.path and not self.policy.model_fields_set
        return is_blank and bool(
            applied and (applied.providers or applied.tenants or applied.handlers)
        )

    @property
    def any_url(self) -> str:
        """Where Redis is, or will be once `lowtide up` has started it."""
        return self.redis_url or PrivateSocket(self.home).url

    def server_url(self) -> str:
        if url := running_at(self.redis_url, self.home):
            return url
        raise RedisUnavailable(f"No server is running in {self.home}: {how_to_reach(self.path)}")

    def _check_handler(self, key: str, name: str) -> None:
        if name not in (known := self.policy.handlers):
            raise UsageError(f"{key}: there is no handler {name!r}. {did_you_mean(name, known)}")

    @model_validator(mode="after")
    def _check_handlers(self) -> Self:
        for name, schedule in self.dispatcher.schedules.items():
            self._check_handler(f"schedules.{name}", schedule.handler)
        for name, source in self.dispatcher.sources.items():
            for handler in (source.handler, *source.handlers):
                self._check_handler(f"sources.{name}", handler)
        for webhook in self.dispatcher.receipts.webhook:
            for handler in webhook.handlers or ():
                self._check_handler("receipts.webhook", handler)
        for problem in self.dispatcher.router.problems(self.policy.handlers):
            raise UsageError(problem)
        if llm := self.dispatcher.triage.llm:
            self._check_handler("triage.llm", llm.handler)
            scorers = handlers_behind(llm.handler, self.policy.handlers).values()
            if any(scorer.kind != "llm" for scorer in scorers):
                raise UsageError('triage.llm: name a handler of kind = "llm", or a pool of such.')
        return self

    @model_validator(mode="after")
    def _check_workspaces(self) -> Self:
        for name, handler in self.policy.handlers.items():
            try:
                check_workspace(handler, self.private_paths)
            except UsageError as error:
                raise UsageError(f"handlers.{name}: {error}") from None
        return self


_LAYERS: dict[str, type[Model]] = {"policy": FleetPolicy, "dispatcher": DispatcherSettings}


def load_settings(path: Path | None = None, overrides: dict[str, Any] | None = None) -> Settings:
    """Read `path`, else LOWTIDE_CONFIG, else lowtide.toml if it exists; variables override it."""
    file, found, in_file = read_file(path)
    in_variables = _read_environment()
    check_shape(in_variables, f"A {PREFIX}* variable")
    given = _overridden(_overridden(in_file, in_variables), overrides or {})

    known = _fields(HostSettings, *_LAYERS.values())
    for key in sorted(given.keys() - known):
        raise UsageError(f"{file}: unknown setting {key!r}. {did_you_mean(key, known)}")
    _refuse_llm_score(given.get("handlers"), file)
    routed = _share(given, HostSettings) | {
        name: _share(given, model) for name, model in _LAYERS.items()
    }
    for model in (FleetPolicy, RouterSettings):
        model.model_rebuild()  # Each is also used alone, and so would be built twice.
    try:
        settings = Settings.model_validate(
            routed | {"path": file if found else None}, context={"base": file.parent}
        )
    except ValidationError as error:
        raise UsageError(_explain(error.errors()[0], given, file if found else None)) from None
    return _withholding_secrets(settings)


def _withholding_secrets(settings: Settings) -> Settings:
    """Their names go into the policy, since a worker may have the variables and not the file."""
    if not (names := secret_names(settings.dispatcher, settings.web)):
        return settings
    withheld = tuple(sorted({*settings.policy.withheld, *names}))
    policy = settings.policy.model_copy(update={"withheld": withheld})
    return settings.model_copy(update={"policy": policy})


def _refuse_llm_score(handlers: object, file: Path) -> None:
    for name, handler in handlers.items() if isinstance(handlers, dict) else ():
        match handler:
            case {"function": "lowtide.llm_score" | "lowtide:llm_score"}:
                raise UsageError(
                    f"{file}: handlers.{name}: lowtide has no function `llm_score`. In place of "
                    '`function` and `env`, write kind = "llm" and a `provider` that has an `api`, '
                    "and move `model` here from [triage.llm]."
                )


def _fields(*models: type[Model]) -> dict[str, Any]:
    return {
        field.alias or name: field.annotation
        for model in models
        for name, field in model.model_fields.items()
    }


def _share(given: Mapping[str, Any], model: type[Model]) -> dict[str, Any]:
    return {key: given[key] for key in _fields(model) if key in given}


def _read_environment() -> dict[str, Any]:
    # The usual variables are plain text, and pydantic-settings would add a tenth to each command.
    given = read_variables()
    plain = {key: given[key] for key in given.keys() & {"redis_url", "home"}}
    return plain if plain == given else _parse_environment() | plain


def _parse_environment() -> dict[str, Any]:
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

    fields: dict[str, Any] = {
        key: (annotation, None)
        for key, annotation in _fields(HostSettings, *_LAYERS.values()).items()
    }
    # Only the source reads this model, to learn which values are JSON.
    shape = create_model(
        "Environment", __base__=BaseSettings, __cls_kwargs__={"defer_build": True}, **fields
    )
    try:
        return EnvSettingsSource(
            shape, env_prefix=PREFIX, env_nested_delimiter=_NESTING, env_ignore_empty=True
        )()
    except RecursionError:
        raise UsageError(f"A {PREFIX}* variable {TOO_DEEP}") from None
    except SettingsError as error:
        key = re.search(r'field "(\w+)"', str(error))
        raise UsageError(
            f"A variable {PREFIX}{key[1].upper() if key else ''}... sets a list or a table, "
            'so it must be JSON. Write it like ["a", "b"] or {"qps": 2}.'
        ) from None


def _overridden(given: Any, overrides: Any) -> Any:
    if not isinstance(given, dict) or not isinstance(overrides, dict):
        return overrides
    merged = dict(given)
    spelling_of = {_in_variable(key): key for key in given}
    for name, value in overrides.items():
        key = name if name in given else spelling_of.get(_in_variable(name), name)
        merged[key] = _overridden(given.get(key), value)
    return merged


def _in_variable(key: str) -> str:
    return key.upper().replace("-", "_")


def _explain(problem: ErrorDetails, given: Mapping[str, Any], file: Path | None) -> str:
    """One line that names the file or variable, the key and the cause."""
    keys, value = list[str](), given
    # The location also names layers and members of unions, which the user never wrote.
    kind_seen_in = None
    for part in problem["loc"]:
        if isinstance(value, dict) and value is not kind_seen_in and part == value.get("kind"):
            kind_seen_in = value  # A handler of the kind "function" also has a key of that name.
        elif isinstance(value, dict) and part in value:
            keys.append(str(part))
            value = value[str(part)]

    if problem["type"] == "missing":
        cause = f"`{problem['loc'][-1]}` is missing. Add it."
    elif problem["type"] in _EXPECTED:
        cause = f"must be {_EXPECTED[problem['type']]}."
    else:
        cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        cause += "" if cause.endswith((".", "?")) else "."
        # In TOML, a line at the end of the file belongs to the last table.
        unknown = re.match(r"unknown setting '(\w+)'", cause)
        if unknown and unknown[1] in _fields(HostSettings, *_LAYERS.values()):
            cause = f"{unknown[0]}. It belongs at the top of the file, before any [table]."

    variable = PREFIX + _NESTING.join(map(_in_variable, keys))
    if os.environ.get(variable):
        return f"{variable}: {cause}"
    origin = str(file or f"{PREFIX}* variables")
    if file and keys and any(name.startswith(variable + _NESTING) for name in os.environ):
        origin += f" or {variable}{_NESTING}*"
    key = ".".join(key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in keys)
    return ": ".join(filter(None, [origin, key, cause]))
