"""The `[triage]` settings."""

from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from lowtide.base.errors import UsageError
from lowtide.base.model import ONE_OR_MANY, Duration, Model, Name

ScorerName = Literal["rules", "model", "llm"]


Phrase = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Phrases = Annotated[tuple[Phrase, ...], ONE_OR_MANY]


class Words(Model):
    """Changes to a built-in list of phrases."""

    add: Phrases = ()
    remove: Phrases = ()
    defaults: bool = True


class Signal(Words):
    weight: Annotated[float, Field(ge=-20, le=20)] | None = None


class RuleSettings(Model):
    trouble: Signal = Field(default_factory=Signal)
    technical: Signal = Field(default_factory=Signal)
    detail: Signal = Field(default_factory=Signal)
    solved: Signal = Field(default_factory=Signal)
    venting: Signal = Field(default_factory=Signal)


class LlmSettings(Model):
    handler: Name
    criteria: Phrase = (
        "A message is worth it if it reports a problem that an engineer could look into. "
        "Chatter, thanks, venting and what is already solved are not."
    )


class TriageSettings(Model):
    scorer: ScorerName | None = None  # None: the model once there is one, else the rules
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None  # None: the scorer's own
    min_length: Annotated[int, Field(ge=0)] = 2  # in letters; a Chinese character counts as two
    repeats_within: Duration = timedelta(hours=1)
    acknowledgements: Words = Field(default_factory=Words)
    rules: RuleSettings = Field(default_factory=RuleSettings)
    llm: LlmSettings | None = None

    @model_validator(mode="after")
    def _check_llm(self) -> Self:
        if self.scorer == "llm" and not self.llm:
            raise UsageError('scorer = "llm" needs a [triage.llm] with a `handler`.')
        return self
