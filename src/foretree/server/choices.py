"""Turns a request into running choices, each a stream of the library's chunks."""

import threading
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from foretree.runtime.model import Model
from foretree.runtime.request.results import Chunk
from foretree.server.requests import ChatRequest, CompletionRequest


@dataclass(frozen=True)
class Echo:
    """A prompt to be given back before its answer."""

    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Choice:
    chunks: AsyncGenerator[Chunk, None]
    echo: Echo | None = None


def completion_choices(model: Model, request: CompletionRequest, cancel: threading.Event) -> list[Choice]:
    choices = []
    for prompt in request.prompts():
        streams = [model.astream(prompt, cancel=cancel, **request.options(choice)) for choice in range(request.n)]
        echo = None
        if request.echo:  # only now is the prompt known to be valid, and to fit
            echo = Echo(prompt if isinstance(prompt, str) else model.detokenize(prompt), model.tokenize(prompt))
        choices += [Choice(chunks, echo) for chunks in streams]
    return choices


def chat_choices(model: Model, request: ChatRequest, inline_reasoning: bool, cancel: threading.Event) -> list[Choice]:
    return [
        Choice(model.astream(request.messages, cancel=cancel, inline_reasoning=inline_reasoning, **options))
        for options in map(request.options, range(request.n))
    ]
