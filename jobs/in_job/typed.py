"""How a function asks for its annotations to be followed. Only such a function loads pydantic."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from lowtide.base.errors import UsageError

if TYPE_CHECKING:
    from lowtide.jobs.in_job.signature import Signature

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__lowtide_typed__"  # Its value is the handler's name, or None.


@overload
def typed(function: F, /) -> F: ...
@overload
def typed(*, handler: str | None = None) -> Callable[[F], F]: ...
def typed(function: Any = None, /, *, handler: str | None = None) -> Any:
    """As a job, the function gets its arguments and gives its result as they are annotated.

    With `handler`, submitting the function submits to that handler. A direct call is unchanged.
    """

    def mark(function: F) -> F:
        if not hasattr(function, "__code__"):
            raise UsageError('Write @typed or @typed(handler="NAME") right above a `def`.')
        setattr(function, _MARK, handler)
        return function

    return mark if function is None else mark(function)


def signature_if_typed(function: Any) -> "Signature | None":
    if not hasattr(function, _MARK):
        return None
    from lowtide.jobs.in_job.signature import signature_of

    return signature_of(function)


def handler_of(function: Any) -> str | None:
    return getattr(function, _MARK, None)
