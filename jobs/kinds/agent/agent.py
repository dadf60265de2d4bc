"""What lowtide needs to know about an agent: its command line, and how to read its events."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar

from lowtide.jobs.kinds.agent.token_count import TokenCount
from lowtide.jobs.kinds.agent.windows import Window
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.session import Session, Totals
from lowtide.jobs.running.reports import Reports


@dataclass(frozen=True, slots=True)
class Setup:
    """What differs from one run of an agent to the next."""

    scratch: str  # a folder for this session alone
    extra: Sequence[str] = ()  # the handler's own arguments
    has_network: bool = False  # its own sandbox lets its commands out
    meter_url: str | None = None
    # It is under a cap that no meter keeps. Its events are then all that can be counted, so
    # whatever pays without showing in them is switched off.
    must_count_all: bool = False
    allowance: Decimal | None = None  # what is left of its max_cost, where no meter keeps that
    tools: Sequence[str] = ()  # the command that serves lowtide's own tools, if it gets them
    link: str = ""  # over which those reach the worker


class Agent(ABC):
    """One run of an agent. The events are untrusted: any field may be absent or of any type."""

    sdk: ClassVar[str]  # whose format it speaks
    key_variable: ClassVar[str | None] = None  # what it cannot run without
    variables: ClassVar[tuple[str, ...]] = ()  # passed on where the worker has them

    def __init__(self, reports: Reports, earlier: Session | None = None) -> None:
        self.reports = reports
        self.resumes = earlier.id if earlier else None
        self.tokens = TokenCount(reports, earlier.totals if earlier else Totals())
        self.answer = ""  # its latest message
        self.completed = False  # it said that its turn ended normally
        self.failed_later = False  # in a turn after its verdict, which its exit status is about
        self.tells_of_sigterm = False  # by its events, where its exit status does not
        self.error = ""
        self.session = ""
        self.steps = 0  # how often the last of its running tools has ended
        self.stopped_for = ""  # why it was stopped between two steps
        self._tools_running: set[str] = set()
        self.windows: dict[str, Window] = {}  # of its subscription, by name
        self.waits_out: Hold | None = None  # a refusal after which it keeps trying by itself

    @abstractmethod
    def arguments(self, setup: Setup) -> list[str]:
        """For a headless run with the prompt on stdin."""

    def environment(self, setup: Setup) -> Mapping[str, str]:
        """Defaults, which a variable that the handler lists overrides."""
        return {}

    def through_meter(self, environment: dict[str, str], url: str, token: str) -> dict[str, str]:
        """Its environment, changed so that it pays through the meter and in no other way."""
        return environment

    def prompt(self, task: bytes) -> bytes:
        return task

    @abstractmethod
    def read(self, event: dict[str, Any]) -> str:
        """Take note of an event, and return what the log should show for it."""

    @property
    def is_in_tool(self) -> bool:
        return bool(self._tools_running)

    def note_tool(self, call_id: Any, *, has_ended: bool) -> None:
        if not has_ended:
            self._tools_running.add(text(call_id))
            return
        self._tools_running.discard(text(call_id))
        self.steps += not self._tools_running

    def recall(self, environment: Mapping[str, str]) -> None:  # noqa: B027
        """Called before it resumes a session."""

    def keeps_session_in(self, scratch: str) -> bool:
        return False

    def look(self, environment: Mapping[str, str], *, is_last: bool) -> None:  # noqa: B027
        """Called often, to take note of what it writes elsewhere than in its events."""

    def finish(self) -> None:  # noqa: B027
        """Called after the last event."""


def text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def count(value: Any) -> int:
    return value if type(value) is int and 0 < value < 10**15 else 0


def fields(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def describe_call(tool: Any, arguments: Any) -> str:
    match arguments:
        case {"command": str(command)}:
            return f"$ {command}"
    return f"[{text(tool)}] {arguments!r:.500}"
