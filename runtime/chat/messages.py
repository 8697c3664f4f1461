"""Checks chat messages, and brings OpenAI's shape and transformers' into one."""

import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from foretree.runtime.chat.tools import Json
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.pictures.parts import Part, Picture, is_picture
from foretree.runtime.text.template import plain_data

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Holds a picture's place in a content, which stays text until the template gets it. No user can guess it.
PICTURE = f"zq{secrets.token_hex(16)}"


def is_message(item: object) -> bool:
    return isinstance(item, Mapping) or hasattr(item, "role")


def map_pictures(given: object, change: Callable[[Part], object]) -> Any:
    """The message, with each picture's part changed. Nothing else decides what in a message is a picture."""
    message = given if isinstance(given, Mapping) else plain_data(given)
    if not isinstance(message, Mapping) or not isinstance(content := message.get("content"), list | tuple):
        return message
    parts: list[Any] = [part if isinstance(part, Mapping | Picture) else plain_data(part) for part in content]
    return {**message, "content": [change(part) if is_picture(part) else part for part in parts]}


def parse_messages(given: list[object]) -> tuple[list[Message], list[Part]]:
    """Each content is text, and each call's arguments are a dict. The pictures' parts are taken out, in order."""
    pictures: list[Part] = []

    def take(part: Part) -> Json:
        pictures.append(part)
        return {"text": PICTURE}

    return [_parse_message(plain_data(map_pictures(each, take)), each) for each in given], pictures


def with_parts(message: Message, always: bool) -> Message:
    """Its content as transformers' list of parts, if it has pictures or the template `always` wants that."""
    if not isinstance(content := message.get("content"), str) or not (always or PICTURE in content):
        return message
    parts: list[Json] = []
    for at, text in enumerate(content.split(PICTURE)):
        parts += [{"type": "image"}] if at else []
        parts += [{"type": "text", "text": text}] if text or not content else []
    return message | {"content": parts}


def _parse_message(message: Any, given: object) -> Message:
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
        if others := [part for part in content if not (isinstance(part, dict) and isinstance(part.get("text"), str))]:
            raise ForetreeError(f"only text and pictures are supported in a message's content, not {brief(others[0])}")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ForetreeError(f"a chat message's content must be text, not {brief(content)}")
    if PICTURE in content and message["role"] != "user":  # repairs may move others, and pictures go by their order
        raise ForetreeError(f"pictures go in a user's message, not in one with the role {brief(message['role'])}")
    return {**message, "content": content}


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
