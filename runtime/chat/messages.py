"""Checks chat messages, and brings OpenAI's shape and transformers' into one."""

import json
from collections.abc import Mapping
from typing import Any

from foretree.runtime.chat.tools import Json
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.text.template import plain_data

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def is_message(item: object) -> bool:
    return isinstance(item, Mapping) or hasattr(item, "role")


def parse_message(given: object) -> Message:
    """Its content is text, and its calls' arguments are dicts. The caller's own is left as it is."""
    message = plain_data(given)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ForetreeError(f"a chat message must be a dict with a role and content, not {brief(given)}")
    message = {key: value for key, value in message.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _parse_calls(calls)
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}  # templates read either
    # A reply that was cut short may have no content at all.
    content = message.get("content", message.get("refusal", "") if message["role"] == "assistant" else None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ForetreeError(f"only text is supported in a message's content, not {brief(content)}")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ForetreeError(f"a chat message's content must be text, not {brief(content)}")
    return message | {"content": content}


def _parse_calls(calls: Any) -> list[Json]:
    try:
        return list(map(_parse_call, calls))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ForetreeError(
            f"each of tool_calls needs a function with a name and a JSON object of arguments, unlike {brief(calls)}"
        ) from error


def _parse_call(call: Json) -> Json:
    function = call.get("function", call)
    name, arguments = function["name"], function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = plain_data(json.loads(arguments))
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError
    named = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}
