"""Loading lowtide.toml and LOWTIDE_* variables into the models that each layer defines."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, create_model, model_validator
from pydantic_core import ErrorDetails

from lowtide.base.errors import RedisUnavailable, UsageError, did_you_mean
from lowtide.base.model import FilePath, Model
from lowtide.base.textfile import MIB, read_text
from lowtide.dispatcher.settings import DispatcherSettings, FileSettings
from lowtide.host.fleets import how_to_reach
from lowtide.host.private_redis import PrivateServer
from lowtide.host.secret_names import secret_names
from lowtide.host.web_settings import WebSettings
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.handlers import handlers_behind
from lowtide.jobs.policy.workspaces import check_workspace

FILE_NAME = "lowtide.toml"

_MOST_BYTES = 4 * MIB
_MOST_NESTING = 20
_MOST_DIGITS = 30
_TOO_DEEP = f"is nested over {_MOST_NESTING} deep. No setting needs that."
_TOO_LONG = f"has a number of over {_MOST_DIGITS} digits. No setting needs that."
# The parser's time grows with the square of a dotted key's length.
_DEEP_KEY = re.compile(
    r"""(?m)^[ \t[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){200}"""
)
_CONFIG = "LOWTIDE_CONFIG"
_PREFIX, _NESTING = "LOWTIDE_", "__"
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

    home: FilePath = Field(default=Path(".lowtide"), validate_default=True)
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
        return self.redis_url or PrivateServer(self.home).url

    def server_url(self) -> str:
        if self.redis_url:
            return self.redis_url
        if (server := PrivateServer(self.home)).is_listening():
            return server.url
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


def settings_path() -> Path:
    """Where the settings file is looked for."""
    return _absolute(os.environ.get(_CONFIG) or FILE_NAME)


def load_settings(path: Path | None = None, overrides: dict[str, Any] | None = None) -> Settings:
    """Read `path`, else LOWTIDE_CONFIG, else lowtide.toml if it exists; variables override it."""
    file = _absolute(path) if path else settings_path()
    found = bool(path or os.environ.get(_CONFIG)) or os.path.lexists(file)
    in_file, in_variables = _read_toml(file) if found else {}, _read_environment()
    _check_shape(in_file, str(file))
    _check_shape(in_variables, f"A {_PREFIX}* variable")
    given = _overridden(_overridden(in_file, in_variables), overrides or {})

    known = _fields(HostSettings, *_LAYERS.values())
    for key in sorted(given.keys() - known):
        raise UsageError(f"{file}: unknown setting {key!r}. {did_you_mean(key, known)}")
    _refuse_llm_score(given.get("handlers"), file)
    routed = _share(given, HostSettings) | {
        name: _share(given, model) for name, model in _LAYERS.items()
    }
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


def _absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _fields(*models: type[Model]) -> dict[str, Any]:
    return {
        field.alias or name: field.annotation
        for model in models
        for name, field in model.model_fields.items()
    }


def _share(given: Mapping[str, Any], model: type[Model]) -> dict[str, Any]:
    return {key: given[key] for key in _fields(model) if key in given}


def _read_toml(file: Path) -> dict[str, Any]:
    text = read_text(file, encoding="utf-8", most_bytes=_MOST_BYTES)  # as TOML is by definition
    if _DEEP_KEY.search(text):
        raise UsageError(f"{file} {_TOO_DEEP}")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The line is not quoted, since it may hold a password.
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else ""
        raise UsageError(f"{file} is not valid TOML: {error}. {_toml_hint(error, line)}") from None
    except RecursionError:
        raise UsageError(f"{file} {_TOO_DEEP}") from None
    except ValueError:  # Python's own limit on digits
        raise UsageError(f"{file} {_TOO_LONG}") from None


def _check_shape(value: Any, origin: str, depth: int = 0) -> None:
    if depth > _MOST_NESTING:
        raise UsageError(f"{origin} {_TOO_DEEP}")
    if isinstance(value, int) and abs(value) >= 10**_MOST_DIGITS:
        raise UsageError(f"{origin} {_TOO_LONG}")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_shape(item, origin, depth + 1)


def _toml_hint(error: Exception, line: str) -> str:
    if re.search("twice|overwrite", str(error)):
        return "Give each key and table once."
    if re.search("[“”‘’＝，\u00a0\u3000]", line):
        return "Replace its typographic quotes, spaces or punctuation with plain ones."
    if "\\" in line:
        return "Put text that has a backslash in 'single quotes'."
    return 'Write settings like name = "text", count = 2 or run = true.'


def _read_environment() -> dict[str, Any]:
    given = {
        name[len(_PREFIX) :].lower(): value
        for name, value in os.environ.items()
        if name.upper().startswith(_PREFIX) and value and name != _CONFIG
    }
    # The usual variables are plain text, and pydantic-settings would add a tenth to each command.
    found: dict[str, Any] = given if given.keys() <= {"redis_url", "home"} else _parse_environment()
    if "home" in found:  # a shell's paths are relative to its own directory, not to the file
        found["home"] = _absolute(found["home"])
    return found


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
            shape, env_prefix=_PREFIX, env_nested_delimiter=_NESTING, env_ignore_empty=True
        )()
    except RecursionError:
        raise UsageError(f"A {_PREFIX}* variable {_TOO_DEEP}") from None
    except SettingsError as error:
        key = re.search(r'field "(\w+)"', str(error))
        raise UsageError(
            f"A variable {_PREFIX}{key[1].upper() if key else ''}... sets a list or a table, "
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

    variable = _PREFIX + _NESTING.join(map(_in_variable, keys))
    if os.environ.get(variable):
        return f"{variable}: {cause}"
    origin = str(file or f"{_PREFIX}* variables")
    if file and keys and any(name.startswith(variable + _NESTING) for name in os.environ):
        origin += f" or {variable}{_NESTING}*"
    key = ".".join(key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in keys)
    return ": ".join(filter(None, [origin, key, cause]))
