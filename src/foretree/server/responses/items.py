"""The items of a request's input, and the chat messages that they stand for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, InstanceOf

from foretree.runtime.chat.trimming import INSTRUCTING
from foretree.runtime.errors import brief
from foretree.runtime.pictures.parts import Picture, is_picture
from foretree.server.bodies import FAIL_FAST, Body, Json
from foretree.server.errors import ApiError
from foretree.server.requests import inline_picture


class Returned(Body):
    """Clients send earlier output back as they got it, with ids, statuses and fields of their own."""

    model_config = ConfigDict(extra="ignore")


class Part(Returned):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(Returned):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Parts = Annotated[list[Part | Refusal], FAIL_FAST]
PartOrPicture = Annotated[
    Part | Refusal | InstanceOf[Picture],
    BeforeValidator(lambda part: inline_picture(part) if is_picture(part) else part),
]


class Message(Returned):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[PartOrPicture], FAIL_FAST]


class Thought(Returned):
    type: Literal["reasoning"]
    content: Parts = Field([])
    summary: Parts = Field([])


class Call(Returned):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutput(Returned):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Parts


def _typed(item: Any) -> Any:
    """A message, and a reference to a stored item, may leave out their type."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    if kind == "item_reference":
        raise ValueError("item_reference is not supported: this server stores nothing, so send the item itself")
    if kind not in ("message", "reasoning", "function_call", "function_call_output"):
        raise ValueError(f"items of type {brief(kind)} are not supported")
    return item | {"type": kind}


Item = Annotated[Message | Thought | Call | CallOutput, Field(discriminator="type"), BeforeValidator(_typed)]


def messages_of(items: list[Item]) -> list[Json]:
    """Templates expect one system message, and a turn's thought, words and calls in one message."""
    turns: list[list[Item]] = []
    for item in items:
        if turns and _role(item) == _role(turns[-1][0]) and _role(item) in ("system", "assistant"):
            turns[-1].append(item)
        else:
            turns.append([item])
    return list(map(_message, turns))


def _role(item: Item) -> str:
    if isinstance(item, Message):
        return "system" if item.role in INSTRUCTING else item.role
    return "tool" if isinstance(item, CallOutput) else "assistant"


def _message(turn: list[Item]) -> Json:
    if isinstance(first := turn[0], CallOutput):
        return {"role": "tool", "tool_call_id": first.call_id, "content": _text(first.output)}
    if isinstance(first, Message) and first.role == "user" and not isinstance(first.content, str):
        parts = [part if isinstance(part, Picture) else {"text": part.text} for part in first.content]
        return {"role": "user", "content": parts}
    words = [_text(item.content) for item in turn if isinstance(item, Message)]
    thoughts = [_text(item.content or item.summary) for item in turn if isinstance(item, Thought)]
    calls = [
        {"id": item.call_id, "type": "function", "function": {"name": item.name, "arguments": item.arguments}}
        for item in turn
        if isinstance(item, Call)
    ]
    further = {"reasoning_content": "\n\n".join(filter(None, thoughts)), "tool_calls": calls}
    message = {"role": _role(first), "content": "\n\n".join(filter(None, words))}
    return message | {name: value for name, value in further.items() if value}


def _text(content: str | Sequence[PartOrPicture]) -> str:
    if isinstance(content, str):
        return content
    if len(texts := [part.text for part in content if not isinstance(part, Picture)]) < len(content):
        raise ApiError(400, "pictures go in a user's message", "input")
    return "".join(texts)
