"""The table of wire formats, by the names that a provider's `api` and the meter's paths use."""

from lowtide.jobs.meter.wire.anthropic import Anthropic
from lowtide.jobs.meter.wire.interface import WireFormat
from lowtide.jobs.meter.wire.openai import OpenAI

FORMATS: dict[str, WireFormat] = {wire.name: wire for wire in (OpenAI(), Anthropic())}

# For a client whose path names no format. Its errors have the fields that every SDK looks for.
FOR_ANY_CLIENT = FORMATS[Anthropic.name]
