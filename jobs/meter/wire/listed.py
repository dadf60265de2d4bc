"""The fields, parts and tools of a request that are known to be priced or harmless.

The list serves every format, since a gateway takes one format's fields in another's request and
passes them on to be billed.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple


class _Values(NamedTuple):
    """The values that a field may have, as a pattern for their text."""

    pattern: str
    are_others_dear: bool = False


# By its name, what may be in each field: an object or a list of them, certain values, or None for
# anything. The meter never looks into such a field, which holds a number or the user's own data.
Shape = dict[str, "Shape | _Values | None"]


class Unlisted(NamedTuple):
    name: str  # as `allow_fields` takes it
    words: str
    is_dear: bool  # known to have a price of its own, and so refused even without a cap


def _any(names: str) -> Shape:
    return dict.fromkeys(names.split())


def _one_of(patterns: str, *, are_others_dear: bool = False) -> _Values:
    return _Values("|".join(patterns.split()), are_others_dear)


def _only(patterns: str = "") -> _Values:
    return _one_of(patterns or "(?!)", are_others_dear=True)


_CACHING = _any("type ttl mode scope")
_FORMAT = _any("type name description schema json_schema strict syntax definition grammar")
_OUTPUT: Shape = _any("effort task_budget") | {"format": _FORMAT}
_TEXT: Shape = _any("verbosity") | {"format": _FORMAT}
_REASONING: Shape = {
    **_any("effort summary generate_summary context enabled exclude"),
    "mode": _one_of("standard"),
}

# The client runs all of these itself but for searches. The provider charges for other tools, or
# loops on them.
TOOL: Shape = {
    "type": _only(
        r"function custom namespace local_shell shell apply_patch tool_search.* computer.*"
        r" browser_toolset_\d+ (bash|text_editor|memory)_\d+ web_search.*"
    ),
    **_any("name description parameters input_schema output_schema input_examples strict async"),
    **_any("allowed_callers defer_loading eager_input_streaming execution configs max_characters"),
    **_any("display_height display_width display_height_px display_width_px display_number"),
    **_any("enable_zoom max_uses allowed_domains blocked_domains user_location filters"),
    "response_inclusion": None,
    **_any("search_context_size search_content_types external_web_access image_settings"),
    "cache_control": _CACHING,
    "format": _FORMAT,
    "environment": {"type": _only("local"), "skills": None},
}
TOOL |= dict.fromkeys(["tools", "function", "custom"], TOOL)

IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
# The provider keeps or fetches these, so their size in the request says nothing.
UNSEEN_PARTS = ("file", "input_file", "document", "item_reference", "container_upload", "video_url")
UNSEEN_FIELDS = ("conversation", "prompt", "container")

# A message, or a part of one.
PART: Shape = {
    "type": _one_of(
        " ".join([*IMAGES, *UNSEEN_PARTS])
        + " message text input_text output_text refusal search_result compaction compaction_trigger"
        " reasoning reasoning_text thinking redacted_thinking tool_use server_tool_use"
        " additional_tools tool_reference tool_addition tool_removal tool_search_output"
        " browser_state configuration_update web_search_result current_time_reminder"
        " agent_message encrypted_content context_compaction"
        r" (\w+_)?tool_result(_error)? tool_search_tool_search_result"
        r" (function|custom_tool|computer|(local_)?shell|apply_patch)_call(_output)?"
        r" (web|tool)_search_call"
    ),
    **_any("id role name status phase text refusal annotations logprobs citations title context"),
    **_any("tool_calls tool_call_id function_call call_id caller namespace arguments input async"),
    **_any("tool_use_id is_error tool_name toolset_name tool_references error_code execution"),
    **_any("action actions operation pending_safety_checks acknowledged_safety_checks results"),
    **_any("stdout stderr outcome max_output_length environment tabs state_changes tool_changes"),
    **_any("thinking signature data summary encrypted_content reasoning_content reasoning_details"),
    **_any("image_url video_url detail file file_id file_data file_url filename transformations"),
    **_any("url page_age clear_at prefix partial parsed parsed_arguments parsed_output index"),
    **_any("author recipient current_time error_message omitted_result_count"),
    **_any("internal_chat_message_metadata_passthrough"),
    # Gemini's signature of a thought, and what LiteLLM adds to a message that is sent back.
    **_any("extra_content provider_specific_fields"),
    "audio": _only(),
    "input_audio": _only(),
    "cache_control": _CACHING,
    "prompt_cache_breakpoint": _CACHING,
    "output_config": _OUTPUT,
    "reasoning": _REASONING,
    "source": _any("type data media_type url file_id content"),
    "tools": TOOL,
    "tool": {**_any("name"), "type": _one_of("tool_reference tool_definition"), "definition": TOOL},
}
PART |= dict.fromkeys(["content", "output"], PART)

REQUEST: Shape = {
    **_any("model stream n max_tokens max_completion_tokens max_output_tokens max_tool_calls"),
    **_any("temperature top_p seed stop stop_sequences frequency_penalty presence_penalty"),
    **_any("logit_bias logprobs top_logprobs reasoning_effort verbosity truncation include"),
    **_any("tool_choice function_call parallel_tool_calls dimensions encoding_format"),
    **_any("user safety_identifier metadata client_metadata store storage_routing diagnostics"),
    **_any("prompt_cache_key prompt_cache_retention server_timeout_minutes"),
    **_any(" ".join(["previous_response_id", *UNSEEN_FIELDS])),
    **dict.fromkeys(["messages", "input", "system", "instructions"], PART),
    "tools": TOOL,
    "functions": TOOL,
    "stream_options": _any("include_usage include_obfuscation reasoning_summary_delivery"),
    "usage": _any("include"),
    "response_format": _FORMAT,
    "text": _TEXT,
    "output_config": _OUTPUT,
    "reasoning": _REASONING,
    "thinking": _any("type budget_tokens display block_binding"),
    "cache_control": _CACHING,
    "prompt_cache_options": _any("mode ttl prewarm comparison_response_id"),
    "thread": _any("type previous_message_id"),
    # Compacting on the way is another pass of the model, which the limit does not cover.
    "context_management": {
        "edits": {
            "type": _one_of(r"clear_\w+"),
            **_any("keep trigger clear_at_least clear_tool_inputs exclude_tools"),
        }
    },
    "plugins": {"id": _one_of("web"), "search_prompt": None},
    "service_tier": _only("auto default standard_only flex"),
    "speed": _only("standard"),
    "inference_geo": _only("global"),
    "background": _only("False"),
    "modalities": _only("text"),
    "audio": _only(),
    "mcp_servers": _only(),
    "web_search_options": _only(),
}


def walk(
    value: Any, shape: Shape, where: str = ""
) -> Iterator[tuple[Shape, dict[str, Any]] | Unlisted]:
    """Each listed object in `value` with its shape, and all that is not listed."""
    for fields in value if isinstance(value, list) else [value]:
        if not isinstance(fields, dict):
            continue
        kind = fields.get("type")
        if isinstance(kinds := shape.get("type"), _Values) and not _fits(kind, kinds):
            is_dear = kinds.are_others_dear or kind == "input_audio"
            yield Unlisted(str(kind), f"the type {kind!r:.40} in `{where}`", is_dear)
            continue
        yield shape, fields
        for name, inner in fields.items():
            if inner is None or (rule := shape.get(name, False)) is None:
                continue
            path = f"{where}.{name:.40}".lstrip(".")
            if isinstance(rule, dict):
                yield from walk(inner, rule, path)
            elif not isinstance(rule, _Values):
                yield Unlisted(name, f"the field `{path}`", is_dear=False)
            elif not _fits(inner, rule):
                yield Unlisted(name, f"`{path}` = {inner!r:.40}", rule.are_others_dear)


def _fits(value: Any, values: _Values) -> bool:
    given = value if isinstance(value, list) else [value]
    return value is None or all(re.fullmatch(values.pattern, str(each)) for each in given)
