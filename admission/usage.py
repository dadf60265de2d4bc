"""What a job or a call used."""

from dataclasses import dataclass, field
from decimal import Decimal

# A tier is a way to buy a model's answers, with a price of its own.
STANDARD, FLEX, BATCH = "standard", "flex", "batch"


@dataclass(frozen=True, slots=True)
class Usage:
    """What an execution used, as far as it said. What it left out stays at the estimate."""

    cost: Decimal | None = None
    tokens: int | None = None  # the total, where the parts are not known
    input_tokens: int | None = None  # without cache hits
    cached_tokens: int | None = None
    output_tokens: int | None = None
    cache_write_tokens: int = 0  # these and the next are not among the input tokens
    long_cache_write_tokens: int = 0
    web_searches: int = 0
    model: str | None = None
    tier: str = STANDARD
    # Where it is a sum over several models: the share of each.
    shares: tuple["Usage", ...] = field(default=(), compare=False)

    @property
    def total_tokens(self) -> int | None:
        parts = (self.input_tokens, self.cached_tokens, self.output_tokens)
        if self.tokens is not None or parts == (None, None, None):
            return self.tokens
        written = self.cache_write_tokens + self.long_cache_write_tokens
        return sum(part or 0 for part in parts) + written


NOTHING_USED = Usage(cost=Decimal(0), tokens=0)
NOT_REPORTED = Usage()
