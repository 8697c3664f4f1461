"""Tool calls: telling a model about tools, forcing a call, and finding calls in its text."""

import json
import re
import secrets
from contextlib import suppress
from typing import Any

from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import Model
from foretree.server.errors import ApiError
from foretree.server.requests import Function, Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"
INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n"
    'To call one, reply with <tool_call>{{"name": <its name>, "arguments": <a JSON object>}}</tool_call>. '
    "If none helps, answer in words."
)

Message = dict[str, Any]


class ToolDialect:
    """What a model's template leaves out, of tools and of earlier calls, is put into the messages' text."""

    def __init__(self, model: Model) -> None:
        question, tool = (
            {"role": "user", "content": "?"},
            {"name": "zq", "description": "", "parameters": {"type": "object", "properties": {}}},
        )
        call = {"id": "123456789", "type": "function", "function": {"name": "zq", "arguments": {}}}
        result = {"role": "tool", "tool_call_id": "123456789", "content": "!"}

        def shows(messages: list[Message], tools: list[Message] | None) -> bool:
            with suppress(ForetreeError):
                return "zq" in model.detokenize(model.tokenize(messages, tools=tools))
            return False

        self._lists_tools = shows([question], [{"type": "function", "function": tool}])
        self._shows_calls = shows([question, {"role": "assistant", "content": "", "tool_calls": [call]}, result], None)
        self._takes_system = shows([{"role": "system", "content": "zq"}, question], None)

    def prompt(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Message] | None]:
        """The messages and the tools, for the template."""
        messages = list(map(self._message, messages))
        listed = [{"type": "function", "function": tool.function.model_dump(exclude={"strict"})} for tool in tools]
        if not tools or self._lists_tools:
            return messages, listed or None
        notice = INSTRUCTIONS.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in listed)
        )
        first = messages[0]
        if self._takes_system and first.get("role") != "system":
            return [{"role": "system", "content": notice}, *messages], None
        content = first.get("content")
        parts = content if isinstance(content, list) else [{"text": content}]
        return [{**first, "content": [*parts, {"text": f"\n\n{notice}"}]}, *messages[1:]], None

    def _message(self, given: Message) -> Message:
        message = {key: value for key, value in given.items() if value is not None}
        if message.get("role") not in ("system", "developer", "user", "assistant", "tool"):
            raise ApiError(400, "a message's role must be system, developer, user, assistant or tool", "messages")
        if message["role"] == "developer":
            message["role"] = "system"
        if calls := message.pop("tool_calls", None):
            try:
                calls = [{**call, "function": _with_parsed_arguments(call["function"])} for call in calls]
                written = "".join(f"{OPEN}{json.dumps(call['function'], ensure_ascii=False)}{CLOSE}" for call in calls)
            except (KeyError, TypeError, ValueError, RecursionError) as error:
                raise ApiError(
                    400, "each of tool_calls needs a function with a name and JSON arguments", "messages"
                ) from error
            content = message.setdefault("content", "")
            if self._shows_calls:
                return message | {"tool_calls": calls}
            message["content"] = [*(content if isinstance(content, list) else [{"text": content}]), {"text": written}]
        if message["role"] == "tool" and not self._shows_calls:
            content = message.get("content")
            parts = content if isinstance(content, list) else [{"text": content}]
            return {"role": "user", "content": [{"text": "<tool_response>\n"}, *parts, {"text": "\n</tool_response>"}]}
        return message


def _with_parsed_arguments(function: Message) -> Message:
    arguments = function["arguments"]
    return {
        "name": function["name"],
        "arguments": json.loads(arguments or "{}") if isinstance(arguments, str) else arguments,
    }


def call_schema(functions: list[Function]) -> dict[str, Any]:
    """Of one call of any of these functions."""

    def one(at: int, function: Function) -> dict[str, Any]:
        # With an id of its own, a nested schema's references still start at its root.
        arguments = {"type": "object", **function.parameters, "$id": f"urn:tool:{at}"}
        properties = {"name": {"const": function.name}, "arguments": arguments}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    return {"anyOf": [one(at, function) for at, function in enumerate(functions)]}


class CallFinder:
    """Passes text on until it may be a call: tagged, or JSON from the very start, as Llama and Mistral write it."""

    def __init__(self, functions: list[Function]) -> None:
        self._names = [function.name for function in functions]
        self._held, self._passed = "", False

    def feed(self, text: str) -> str:
        held = self._held + text
        if not self._passed and held.lstrip()[:1] in "{[":
            cut = 0
        elif (cut := held.find(OPEN)) < 0:
            cut = next(at for at in range(max(0, len(held) - len(OPEN)), len(held) + 1) if OPEN.startswith(held[at:]))
        self._held, self._passed = held[cut:], self._passed or cut > 0
        return held[:cut]

    def finish(self) -> tuple[str, list[Message]]:
        """What was held back: as calls if all of it is calls, or else as text."""
        calls, rest = [], self._held
        try:
            while rest := re.sub(rf"^(\s|{OPEN}|{CLOSE})*", "", rest):
                value, end = json.JSONDecoder().raw_decode(rest)
                calls += [self._call(entry) for entry in (value if isinstance(value, list) else [value])]
                rest = rest[end:]
                if calls and OPEN not in rest:
                    return rest.replace(CLOSE, "").strip(), calls
        except (KeyError, TypeError, ValueError, RecursionError):
            return self._held, []
        return ("", calls) if calls else (self._held, [])

    def _call(self, entry: Any) -> Message:
        name, arguments = entry["name"], entry["arguments"] if "arguments" in entry else entry["parameters"]
        if name not in self._names or not isinstance(arguments, dict):
            raise ValueError("not a call")
        # Nine letters and digits, which Mistral's template insists on.
        return {
            "id": secrets.token_hex(5)[:9],
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
