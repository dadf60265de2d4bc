"""What in a request can cost money, besides the length of its output."""

import json
from typing import Any, NamedTuple

from lowtide.jobs.meter.wire import listed
from lowtide.jobs.meter.wire.listed import Shape, Unlisted
from lowtide.jobs.meter.wire.reply import object_at, options_in

USUAL_SEARCHES = 10  # the limit that a call gets if it names none

# A token is at least a byte, and the providers add prompts of their own, more so with tools.
_OVERHEAD_TOKENS, _TOOLS_OVERHEAD_TOKENS = 32, 1000
_LIKELY_IMAGE_TOKENS = 1500
_SEARCH_TOKENS = 20_000
_LOWEST_LIMIT = 256


class Contents(NamedTuple):
    most_input: int  # in tokens, of the input that is in view
    likely_input: int
    has_unseen_input: bool  # such as a file or a conversation, which the provider keeps
    follows: str | None  # the id of an earlier reply, which is input too, with all before it
    is_plain: bool  # text alone, so that nothing in it can explain a surprise in its reply
    may_write_long_cache: bool
    searches: int  # the most that the provider may make
    sure_searches: int  # those of them that it always makes, and does not count in its reply
    has_open_search: bool  # a tool for searching, with no limit on its uses
    choices: int  # how many answers it asks for
    floor: int  # the lowest limit on its output that is of any use
    options: dict[str, str]  # that change the price of its tokens
    unlisted: list[Unlisted]


def read_contents(body: dict[str, Any], data: bytes, shape: Shape, image_tokens: int) -> Contents:
    """`body` is `data` parsed. Where it has the wrong shape, Python's own errors are raised."""
    if not isinstance(body.get("tools") or [], list):
        raise ValueError("tools must be a list.")
    has_unseen_input = any(body.get(name) for name in listed.UNSEEN_FIELDS)
    has_unseen_input |= object_at(body, "thread").get("type", "create") != "create"
    follows = str(body.get("previous_response_id") or "") or None
    size, images, has_tools = len(data), 0, False
    unlisted: list[Unlisted] = []
    search_limits: list[int | None] = []
    for found in listed.walk(body, shape):
        if isinstance(found, Unlisted):
            unlisted.append(found)
            continue
        place, fields = found
        if place is listed.TOOL:
            has_tools = True
            if is_search(fields):
                most = whole_number(fields, "max_uses") or whole_number(body, "max_tool_calls")
                search_limits.append(most)
        elif place is listed.PART and fields.get("type") in listed.IMAGES:
            size, images = size - len(json.dumps(fields)) + 64, images + 1
        elif place is listed.PART:
            has_unseen_input |= _is_unseen(fields)
    # OpenRouter searches once for either of these.
    plugins = [plugin["id"] for plugin in body.get("plugins") or []]
    sure_searches = int("web" in plugins or ":online" in str(body["model"]))
    searches = sure_searches + sum(most or USUAL_SEARCHES for most in search_limits)
    size = max(size, 0)
    overhead = _OVERHEAD_TOKENS + (_TOOLS_OVERHEAD_TOKENS if has_tools else 0)
    return Contents(
        most_input=size + overhead + images * image_tokens + searches * _SEARCH_TOKENS,
        likely_input=size // 3 + images * _LIKELY_IMAGE_TOKENS,
        has_unseen_input=has_unseen_input,
        follows=follows,
        is_plain=not (has_unseen_input or follows or has_tools or images or searches or unlisted),
        may_write_long_cache=b'ttl"' in data or b"cache_retention" in data,
        searches=searches,
        sure_searches=sure_searches,
        has_open_search=not all(search_limits),
        choices=whole_number(body, "n") or 1,
        # A model's thinking counts towards the limit, which must be above the budget for it.
        floor=_LOWEST_LIMIT + (whole_number(body.get("thinking") or {}, "budget_tokens") or 0),
        options=options_in(body),
        unlisted=unlisted,
    )


def is_search(tool: Any) -> bool:
    return isinstance(tool, dict) and str(tool.get("type")).startswith("web_search")


def whole_number(fields: dict[str, Any], name: str) -> int | None:
    value = fields.get(name)
    if value is not None and (type(value) is not int or not 0 <= value <= 10**9):
        raise ValueError(f"{name} is {value!r:.40}, and must be a whole number.")
    return value


def _is_unseen(part: dict[str, Any]) -> bool:
    kind = part.get("type")
    if kind == "reasoning":  # Without its content, it stands for thoughts that the provider keeps.
        return not (part.get("encrypted_content") or part.get("content"))
    if kind == "document" and object_at(part, "source").get("type") == "text":
        return bool(object_at(part, "citations").get("enabled"))  # Those add to every sentence.
    return kind in listed.UNSEEN_PARTS or (kind is None and part.keys() <= {"id", "type"})
