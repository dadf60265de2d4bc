"""The one form that a message has, wherever it came from."""

from dataclasses import dataclass, field
from typing import Any

from lowtide.base.text import digest

LONGEST_TEXT = 65_536
JOB_PREFIX = "msg-"  # with a message's id, that of its job


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    channel: str
    key: str  # what tells it from the channel's other messages; taken from signed bytes only
    sender: str  # an id that the service vouches for
    thread: str
    text: str
    own_words: str | None = None  # where a command would stand, if that is not all of `text`
    context: str = ""  # what it answers, by anyone; its job gets this, but no verdict rests on it
    link: str = ""
    place: str = ""  # the repository, chat or folder
    is_addressed: bool = False  # to the bot
    is_public: bool = True  # others can read its thread
    unfit: str = ""  # why it may never start work by itself, such as that a bot wrote it
    reply_to: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("text", "own_words", "context"):
            if (excess := len(text := getattr(self, name) or "") - LONGEST_TEXT) > 0:
                note = f"\n[lowtide: about {excess:,} characters left out]"
                object.__setattr__(self, name, text[: LONGEST_TEXT - len(note)] + note)

    @property
    def id(self) -> str:
        return digest(self.channel, self.key)


@dataclass(frozen=True, slots=True)
class Example:
    """A message's text with its label, for triage to learn from."""

    text: str
    label: bool  # whether it is worth a job
