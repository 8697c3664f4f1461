"""Rewrites of a conversation, for templates that would refuse or drop a part of it. None changes its argument."""

import hashlib
import itertools
import json

from foretree.runtime.chat import wording
from foretree.runtime.chat.forms import CallForm
from foretree.runtime.chat.messages import REASONING_KEYS, Message
from foretree.runtime.chat.tools import Json


def with_system(messages: list[Message]) -> list[Message]:
    return messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]


def with_tools_described(messages: list[Message], definitions: list[Json]) -> list[Message]:
    system, *rest = with_system(messages)
    return [_joined([system, {"content": wording.of_tools(definitions)}]), *rest]


def with_one_system(messages: list[Message]) -> list[Message]:
    """Those at the start become one, and a later one is the user's."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    return ([_joined(leading)] if leading else []) + without_system(messages[len(leading) :])


def without_system(messages: list[Message]) -> list[Message]:
    """Each goes in front of the user's next message."""
    rewritten: list[Message] = []
    for earlier, message in zip([{"role": ""}, *messages], messages, strict=False):
        own = message | {"role": "user"} if message["role"] == "system" else message
        joins = earlier["role"] == "system" and own["role"] == "user"
        rewritten.append(_joined([rewritten.pop(), own]) if joins else own)
    return rewritten


def with_calls_in_content(messages: list[Message], form: CallForm) -> list[Message]:
    def rewritten(message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        return kept | {"content": message["content"] + form.write(calls)}

    return [rewritten(message) if "tool_calls" in message else message for message in messages]


def with_calls_as(messages: list[Message], arguments_as_text: bool, no_content: bool) -> list[Message]:
    def call_of(call: Json) -> Json:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}} if arguments_as_text else call

    blank = {"content": None} if no_content else {}
    return [
        message | blank | {"tool_calls": list(map(call_of, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def with_results_from_the_user(messages: list[Message], next_step: str) -> list[Message]:
    rewritten = []
    for is_result, run in itertools.groupby(with_plain_ids(messages), lambda message: message["role"] == "tool"):
        if is_result:
            results = [wording.of_result(message.get("name"), message["content"]) for message in run]
            rewritten.append({"role": "user", "content": "\n".join([*results, next_step])})
        else:
            rewritten += run
    return rewritten


def with_note(messages: list[Message], note: str) -> list[Message]:
    """At the end of the user's last message."""
    last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
    return [_joined([each, {"content": note}]) if at == last and note else each for at, each in enumerate(messages)]


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result."""
    rewritten, rest = [], messages[::-1]
    while rest:
        message = rest.pop()
        if len(calls := message.get("tool_calls", [])) < 2:
            rewritten.append(message)
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for call in calls:
            rewritten.append(message | {"tool_calls": [call]})
            message = {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": ""}
            own = [at for at, result in enumerate(results) if result.get("tool_call_id") in (None, call.get("id"))]
            rewritten += [results.pop(at) for at in own[:1]]
        rewritten += results
    return rewritten


def with_plain_ids(messages: list[Message]) -> list[Message]:
    """Nine letters and digits, as Mistral insists. A result also gets its tool's name."""
    rewritten, waiting = [], list[tuple[object, Json]]()
    for place, message in enumerate(messages):
        if given := message.get("tool_calls"):
            calls = [call | {"id": _plain_id(place, at)} for at, call in enumerate(given)]
            waiting = [(old.get("id"), new) for old, new in zip(given, calls, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            at = next((at for at, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")), 0)
            call = waiting.pop(at)[1]
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": _plain_id(place, 0)}
        rewritten.append(message)
    return rewritten


def with_empty_thoughts(messages: list[Message]) -> list[Message]:
    return [{"reasoning_content": ""} | message if message["role"] == "assistant" else message for message in messages]


def with_results_answered(messages: list[Message]) -> list[Message]:
    """Mistral lets no user speak after a result."""
    rewritten: list[Message] = []
    for message in messages:
        if message["role"] == "user" and rewritten and rewritten[-1]["role"] == "tool":
            rewritten.append({"role": "assistant", "content": "OK."})
        rewritten.append(message)
    return rewritten


def with_alternating_roles(messages: list[Message]) -> list[Message]:
    """The user speaks first, and nobody twice in a row."""

    def speaker(message: Message) -> object:
        return object() if message["role"] == "tool" or "tool_calls" in message else message["role"]

    rewritten = [_joined(list(run)) for _, run in itertools.groupby(messages, speaker)]
    first = 1 if rewritten[0]["role"] == "system" else 0
    if first == len(rewritten) or rewritten[first]["role"] != "user":
        rewritten.insert(first, {"role": "user", "content": ""})
    return rewritten


def with_results_joined(messages: list[Message]) -> list[Message]:
    runs = itertools.groupby(messages, lambda message: message["role"] == "tool" or object())
    return [_joined(list(run)) for _, run in runs]


def _joined(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    return messages[0] | {"content": "\n\n".join(filter(None, (message["content"] for message in messages)))}


def _plain_id(*place: int) -> str:
    return hashlib.sha256(repr(place).encode()).hexdigest()[:9]
