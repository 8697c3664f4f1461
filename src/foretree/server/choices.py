"""Turns a request into running choices, each a stream of deltas."""

import functools
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from foretree.runtime.model import Model
from foretree.runtime.request.results import Chunk, Stats
from foretree.server.errors import ApiError
from foretree.server.requests import ChatRequest, CompletionRequest, Function, Tool
from foretree.server.tools import CallFinder, ToolDialect, call_schema

Chunks = AsyncGenerator[Chunk, None]


@dataclass
class Delta:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    stats: Stats = field(default_factory=Stats)

    @classmethod
    def of(cls, chunk: Chunk) -> "Delta":
        return cls(chunk.text, chunk.tokens, chunk.logprobs, [], chunk.finish_reason, chunk.stats)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.logprobs = None if later.logprobs is None else (self.logprobs or []) + later.logprobs
        self.calls += later.calls
        self.finish_reason, self.stats = later.finish_reason, later.stats


Choice = AsyncGenerator[Delta, None]


def prompts_of(request: CompletionRequest) -> list[Any]:
    prompt = request.prompt
    return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else list(prompt)


def completion_choices(model: Model, request: CompletionRequest, cancel: threading.Event) -> list[Choice]:
    return [
        _plain(model.astream(prompt, logprobs=request.logprobs, cancel=cancel, **request.options(choice)))
        for prompt in prompts_of(request)
        for choice in range(request.n)
    ]


def chat_choices(model: Model, dialect: ToolDialect, request: ChatRequest, cancel: threading.Event) -> list[Choice]:
    if request.top_logprobs is not None and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    functions = _callable_functions(request)
    messages, tools = dialect.prompt(request.messages, request.tools if functions else [])
    shared: dict[str, Any] = {"tools": tools, "chat_template_kwargs": request.chat_template_kwargs, "cancel": cancel}
    shared |= {"logprobs": (request.top_logprobs or 0) if request.logprobs else None}
    choices = []
    for choice in range(request.n):
        options = request.options(choice) | shared
        if request.max_completion_tokens is not None:
            options["max_tokens"] = request.max_completion_tokens
        start = functools.partial(model.astream, messages, **options)
        if not functions:
            choices.append(_plain(start()))
            continue
        if options.get("json_schema") or request.regex or request.grammar:
            raise ApiError(400, "tools cannot be combined with response_format, regex or grammar", "tools")
        forced = functools.partial(start, json_schema=call_schema(functions))
        if request.tool_choice != "auto":
            choices.append(_calling(forced(), functions, request.parallel_tool_calls, None))
        else:
            strict = any(function.strict for function in functions)
            redo = forced() if strict else None  # made now, so that a bad schema is refused before any output
            choices.append(_calling(start(), functions, request.parallel_tool_calls, redo))
    return choices


def _callable_functions(request: ChatRequest) -> list[Function]:
    functions = [tool.function for tool in request.tools]
    if isinstance(request.tool_choice, Tool):
        functions = [function for function in functions if function.name == request.tool_choice.function.name]
    if not functions and request.tool_choice not in ("auto", "none"):
        raise ApiError(400, "tool_choice asks for a function that is not among the tools", "tool_choice")
    return [] if request.tool_choice == "none" else functions


async def _plain(chunks: Chunks) -> Choice:
    async with aclosing(chunks):
        async for chunk in chunks:
            yield Delta.of(chunk)


async def _calling(chunks: Chunks, functions: list[Function], parallel: bool, redo: Chunks | None) -> Choice:
    """`redo` writes the call again under its schema, once the model has chosen to make one."""
    finder = CallFinder(functions)
    async with aclosing(chunks):
        async for chunk in chunks:
            delta = Delta.of(chunk)
            delta.text = finder.feed(chunk.text)
            if chunk.finish_reason:
                text, calls = finder.finish()
                delta.text += text
                if calls and redo:
                    delta.finish_reason = None
                    yield delta
                    async with aclosing(_calling(redo, functions, parallel, None)) as deltas:
                        async for delta in deltas:
                            yield delta
                    return
                if calls:
                    delta.calls, delta.finish_reason = calls if parallel else calls[:1], "tool_calls"
            yield delta
