"""What in a request can cost money, besides the length of its output.

These lists serve every format, since a gateway takes one format's fields in another's request and
passes them on to be billed.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# A token is at least a byte, and the providers add prompts of their own, more so with tools.
_OVERHEAD_TOKENS, _TOOLS_OVERHEAD_TOKENS = 32, 1000
_LIKELY_IMAGE_TOKENS = 1500
_SEARCH_TOKENS, _USUAL_SEARCHES = 20_000, 10
_LOWEST_LIMIT = 256

_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_UNSEEN_PARTS = ("file", "input_file", "document", "item_reference", "container_upload")
_UNSEEN_FIELDS = ("previous_response_id", "conversation", "prompt", "container")
# Tools that the client runs itself. The provider charges for the others, or loops on them.
_OWN_TOOLS = re.compile(
    r"function|custom|namespace|local_shell|shell|apply_patch|tool_search.*|computer.*"
    r"|(bash|text_editor|memory)_\d+"
)
_USUAL = {  # any other value has another price
    "service_tier": ("auto", "default", "standard_only", "flex"),
    "speed": ("standard",),
    "inference_geo": ("global",),
    "background": (False,),
    "modalities": (["text"],),
    "audio": (),
    "mcp_servers": ([],),
    "web_search_options": (),
}


class Contents(NamedTuple):
    most_input: int  # in tokens, of the input that is in view
    likely_input: int
    has_unseen_input: bool  # such as a file or an earlier reply, which the provider keeps
    may_write_long_cache: bool
    searches: int  # the most that the provider may make
    choices: int  # how many answers it asks for
    floor: int  # the lowest limit on its output that is of any use
    unpriced: list[str]  # in words, what it asks for that has no price


def read_contents(body: dict[str, Any], data: bytes, image_tokens: int) -> Contents:
    """`body` is `data` parsed. Where it has the wrong shape, Python's own errors are raised."""
    unpriced = [
        f"{name} = {body[name]!r:.40}"
        for name, usual in _USUAL.items()
        if body.get(name) is not None and body[name] not in usual
    ]
    has_unseen_input = any(body.get(name) for name in _UNSEEN_FIELDS)
    size, images, searches = len(data), 0, 0
    for part in _parts([body.get("messages"), body.get("input"), body.get("system")]):
        kind = part.get("type")
        if kind in _IMAGES:
            size, images = size - len(json.dumps(part)) + 64, images + 1
        elif kind in _UNSEEN_PARTS or (kind is None and part.keys() == {"id"}):
            has_unseen_input = True
        elif kind == "input_audio":
            unpriced.append("audio")
    for tool in body.get("tools") or []:
        kind = tool.get("type") or "custom"
        if kind.startswith("web_search"):
            most = whole_number(tool, "max_uses") or whole_number(body, "max_tool_calls")
            searches += most or _USUAL_SEARCHES
        elif not _OWN_TOOLS.fullmatch(kind) or "container" in str(tool.get("environment")):
            unpriced.append(f"the hosted tool {kind!r:.40}")
    size = max(size, 0)
    overhead = _OVERHEAD_TOKENS + (_TOOLS_OVERHEAD_TOKENS if body.get("tools") else 0)
    return Contents(
        most_input=size + overhead + images * image_tokens + searches * _SEARCH_TOKENS,
        likely_input=size // 3 + images * _LIKELY_IMAGE_TOKENS,
        has_unseen_input=has_unseen_input,
        may_write_long_cache=b'ttl"' in data or b"cache_retention" in data,
        searches=searches,
        choices=whole_number(body, "n") or 1,
        # A model's thinking counts towards the limit, which must be above the budget for it.
        floor=_LOWEST_LIMIT + (whole_number(body.get("thinking") or {}, "budget_tokens") or 0),
        unpriced=unpriced,
    )


def whole_number(fields: dict[str, Any], name: str) -> int | None:
    value = fields.get(name)
    if value is not None and (type(value) is not int or not 0 <= value <= 10**9):
        raise ValueError(f"{name} is {value!r:.40}, and must be a whole number.")
    return value


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    """Messages and their parts, but not the arguments of tool calls, which may look like any."""
    if isinstance(value, list):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, dict):
        yield value
        yield from _parts([value.get("content"), value.get("output")])
