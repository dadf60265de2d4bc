"""A typed function's arguments and result, to and from JSON by its annotations."""

import inspect
import json
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from lowtide.base.errors import UsageError

Arguments = tuple[list[Any], dict[str, Any]]

_HIDDEN = b'"**********"'  # what pydantic writes in the place of a secret


class Signature:
    """Every method raises UsageError for a value that does not fit."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__qualname__
        self._signature = inspect.signature(function)
        try:
            hints = get_type_hints(function, include_extras=True)
            self._adapters: dict[str, TypeAdapter[Any]] = {
                name: TypeAdapter(hints.get(name, Any)) for name in self._signature.parameters
            }
            returned = hints.get("return", Any)
            self._result: TypeAdapter[Any] = TypeAdapter(Any if _goes_on(returned) else returned)
        except (NameError, PydanticUserError) as error:
            cause = str(error).partition(". ")[0]
            raise UsageError(f"The annotations of {self._name} cannot be used: {cause}.") from None

    def dump_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return self._convert(_dump, args, kwargs)

    def load_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return self._convert(_load_argument, args, kwargs)

    def dump_result(self, value: Any) -> Any:
        return self._apply(_dump, self._result, value, "result")

    def load_result(self, value: Any) -> Any:
        return self._apply(_load, self._result, value, "result")

    def _convert(
        self,
        convert: Callable[[TypeAdapter[Any], Any], Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Arguments:
        if isinstance(args, str | bytes | Mapping) or not isinstance(args, Sequence):
            raise UsageError(f"args must be a list, not {type(args).__name__}. Write args=[value].")
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"The arguments do not fit {self._name}: {error}.") from None
        for name, value in bound.arguments.items():
            adapter, what = self._adapters[name], f"argument {name}"
            match self._signature.parameters[name].kind:
                case inspect.Parameter.VAR_POSITIONAL:
                    value = tuple(self._apply(convert, adapter, item, what) for item in value)
                case inspect.Parameter.VAR_KEYWORD:
                    value = {k: self._apply(convert, adapter, v, what) for k, v in value.items()}
                case _:
                    value = self._apply(convert, adapter, value, what)
            bound.arguments[name] = value
        return list(bound.args), bound.kwargs

    def _apply(
        self,
        convert: Callable[[TypeAdapter[Any], Any], Any],
        adapter: TypeAdapter[Any],
        value: Any,
        what: str,
    ) -> Any:
        try:
            return convert(adapter, value)
        except ValidationError as error:
            cause = "; ".join(
                ": ".join(filter(None, [".".join(map(str, found["loc"])), found["msg"]]))
                for found in error.errors()[:3]
            )
        except (TypeError, ValueError) as error:
            cause = str(error)
        raise UsageError(f"The {what} of {self._name} does not fit its annotation: {cause}.")


signature_of = cache(Signature)


def _dump(adapter: TypeAdapter[Any], given: Any) -> Any:
    value = adapter.validate_python(given)
    try:
        return _dump_exactly(adapter, value, by_alias=True)
    except ValueError:
        # A field with a `serialization_alias` is read only by its name.
        with suppress(ValueError):
            return _dump_exactly(adapter, value, by_alias=False)
        raise


def _dump_exactly(adapter: TypeAdapter[Any], value: Any, *, by_alias: bool) -> Any:
    """What cannot be read back is refused now, while whoever made it can still hear of it."""
    write = partial(adapter.dump_json, by_alias=by_alias, round_trip=True, warnings="error")
    document = write(value)
    loaded = adapter.validate_json(document)
    # Either test alone is too strict: sets change their order, and not every value has an `==`.
    if write(loaded) != document and loaded != value:
        raise ValueError("it reads back from JSON as another value. Check aliases and validators")
    if _HIDDEN in document and loaded != value:
        raise ValueError("a secret is not stored. Give it to the worker in its environment")
    return json.loads(document)


def _load(adapter: TypeAdapter[Any], stored: Any) -> Any:
    """As JSON, since a strict model takes a date or a UUID as text only from there."""
    return adapter.validate_json(json.dumps(stored))


def _load_argument(adapter: TypeAdapter[Any], stored: Any) -> Any:
    """The command line and MCP give only text, so that may be the JSON of a model or a list."""
    try:
        return _load(adapter, stored)
    except ValidationError:
        if isinstance(stored, str) and stored.lstrip().startswith(("{", "[")):
            return adapter.validate_json(stored)
        raise


def _goes_on(annotation: Any) -> bool:
    """After `Then`, the job's result is another function's."""
    current = sys.modules.get("lowtide.jobs.in_job.current")
    is_union = get_origin(annotation) in (Union, types.UnionType)
    return bool(current and current.Then in (get_args(annotation) if is_union else [annotation]))
