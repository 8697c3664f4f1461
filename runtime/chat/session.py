"""`Chat`: a conversation that keeps its history, makes room in the context, and runs Python functions as tools."""

import dataclasses
import inspect
import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from typing import Any, Unpack

import pydantic
import pydantic_core

from foretree.runtime.chat.messages import Message, is_message, map_pictures
from foretree.runtime.chat.tools import Json, Tool, parse_tools
from foretree.runtime.chat.trimming import INSTRUCTING, trim
from foretree.runtime.checks import list_of, whole_number
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.pictures.parts import Part, with_data_url
from foretree.runtime.request.builder import GenerateOptions
from foretree.runtime.request.results import Chunk, Result, ToolCall, result_of
from foretree.runtime.text.template import plain_data
from foretree.runtime.text.tokenizer import Tokenizer

Said = str | Mapping[str, Any] | Iterable[Mapping[str, Any]]
Stream = Generator[Chunk, None, None]

MAX_STEPS = 8
# Of the history, when it is trimmed. Dropping any makes the cache useless behind it, so that had better be rare.
KEPT_SHARE = 0.5

logger = logging.getLogger("foretree")


class Chat:
    """Made by `Model.chat`. One thread at a time may use it."""

    def __init__(
        self,
        stream: Callable[..., Stream],
        tokenizer: Tokenizer,
        context: int,
        system: str | None,
        max_steps: int,
        options: Mapping[str, Any],
    ) -> None:
        if not isinstance(system, str | None):
            raise ForetreeError(f"system must be text, not {brief(system)}")
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.forgotten: list[Message] = []
        self._stream, self._tokenizer, self._context = stream, tokenizer, context
        self._max_steps, self._options = whole_number("max_steps", max_steps, 1), _with_parsed_tools(options)
        first = [*self.messages, {"role": "user", "content": "."}]
        stream(first, **self._options).close()  # raises now what every turn would

    def send(self, message: Said, **options: Unpack[GenerateOptions]) -> Result:
        """The answer, after any calls of Python functions that the model made on the way."""
        steps: list[list[Chunk]] = []
        for _ in self._turn(message, options, steps):
            pass
        return result_of(steps[-1])

    def stream(self, message: Said, **options: Unpack[GenerateOptions]) -> Stream:
        """As `send`, a round at a time. It also shows the replies that made calls."""
        return self._turn(message, options, [])

    def clear(self) -> None:
        """Starts over, with the same system message."""
        self.messages[:] = itertools.takewhile(lambda message: message["role"] in INSTRUCTING, list(self.messages))
        self.forgotten.clear()

    def _turn(self, said: Said, given: Mapping[str, Any], steps: list[list[Chunk]]) -> Stream:
        """Not a generator itself, so that bad arguments raise at once."""
        options = self._options | _with_parsed_tools(given)
        if isinstance(said, str):
            said = {"role": "user", "content": said}
        listed = [said] if is_message(said) else list_of("a message", said, "chat messages, or else text")
        new = plain_data([map_pictures(message, self._kept_picture) for message in listed])
        if not new or not all(map(is_message, new)):
            raise ForetreeError(f"a message must be text, a dict or a list of dicts, not {brief(said)}")
        if options.get("continue_final_message"):
            raise ForetreeError("continue_final_message goes with generate, not with a chat")
        return self._steps(*self._start(new, options), options, steps)

    def _kept_picture(self, part: Part) -> Json:
        return with_data_url(self._tokenizer.read_picture(part))

    def _start(self, new: list[Message], options: Mapping[str, Any]) -> tuple[list[Message], list[Message], Stream]:
        kept, dropped = trim([*self.messages, *new], options, self._tokenizer, self._context, KEPT_SHARE)
        return kept, dropped, self._stream(kept, **options)

    def _steps(
        self,
        kept: list[Message],
        dropped: list[Message],
        chunks: Stream,
        options: dict[str, Any],
        steps: list[list[Chunk]],
    ) -> Stream:
        """The history changes only when a reply is whole, and then with the results of its calls."""
        tools = {tool.name: tool for tool in options.get("tools") or []}
        while True:
            steps.append(step := [])
            with closing(chunks):
                for chunk in chunks:
                    step.append(chunk)
                    if not chunk.finish_reason:
                        yield chunk
            reply = result_of(step)
            runs = [call for call in reply.tool_calls if tools[call.name].function]
            if reply.finish_reason != "cancelled":
                self.messages[:] = [*kept, reply.message, *(_run(tools[call.name], call) for call in runs)]
                self.forgotten += dropped
            if not runs or len(runs) < len(reply.tool_calls) or reply.finish_reason == "cancelled":
                yield step[-1]
                return
            gap = "\n\n" if reply.content else ""  # between its words and those of the next reply
            yield dataclasses.replace(step[-1], content=step[-1].content + gap, finish_reason=None)
            options = options | {"tool_choice": "auto" if len(steps) < self._max_steps else "none"}
            kept, dropped, chunks = self._start([], options)


def _with_parsed_tools(options: Mapping[str, Any]) -> dict[str, Any]:
    if options.get("tools") is None:
        return dict(options)
    tools = parse_tools(options["tools"])
    if waiting := [tool.name for tool in tools if inspect.iscoroutinefunction(tool.function)]:
        raise ForetreeError(f"a chat cannot await the tool {waiting[0]}: give a plain function, or its JSON schema")
    return {**options, "tools": tools}


def _run(tool: Tool, call: ToolCall) -> Message:
    """The model is told of a failure, so that it can try again or explain."""
    assert tool.function
    try:
        if unknown := call.arguments.keys() & getattr(tool.function, "keywords", {}):
            raise TypeError(f"there is no parameter {min(unknown)}")
        value = pydantic.TypeAdapter(tool.function).validate_python(call.arguments)  # which calls it
        content = value if isinstance(value, str) else pydantic_core.to_json(value, fallback=str).decode()
    except Exception as error:
        logger.warning("the tool %s failed, and the model is told so: %r", tool.name, error)
        content = f"Error: {type(error).__name__}: {error}"
    return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": content}
