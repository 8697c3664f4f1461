"""Has the runtime write text, and keeps it on disk with the target's hidden states."""

import itertools
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from foretree.export.tuning.prompts import UNFILTERED
from foretree.runtime.bundle.files import replacing
from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import MAX_SEQUENCES, Model
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node
from foretree.train.conversations import Conversation


class Document(NamedTuple):
    tokens: Tensor
    states: Tensor  # for each token but the last, in bf16, since the first token's can overflow fp16
    start: int  # tokens of the prompt, before the text that counts


class _Listener(Drafter):
    """Copies a sequence's states as it ends, before its cache goes to another."""

    def __init__(self) -> None:
        self.heard: dict[int, tuple[Tensor, Tensor]] = {}  # by seed

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        return [[] for _ in nodes]

    def finish(self, sequence: Sequence) -> None:
        if sequence.finish_reason in ("stop", "length"):
            states = torch.from_numpy(sequence.cache.states[: len(sequence.tokens) - 1])
            self.heard[sequence.options.seed] = torch.tensor(sequence.tokens), states.bfloat16()


def record(model: Model, conversations: Iterator[Conversation], first_seed: int = 0) -> Generator[Document, None, None]:
    """Holds as many conversations at once as share a pass."""
    listener, seeds = _Listener(), itertools.count(first_seed)

    def hold(conversation: Conversation) -> Generator[Document | None, None, None]:
        turn, start = next(conversation), 0
        while True:
            start = start or turn.counts * len(turn.prompt)
            options: dict[str, Any] = {
                "max_tokens": turn.max_tokens,
                "temperature": turn.temperature,
                "seed": (seed := next(seeds)),
            }
            text = ""
            for chunk in model.stream(turn.prompt, drafter=listener, tree=(), **options, **UNFILTERED):
                text += chunk.text
                yield None
            tokens, states = listener.heard.pop(seed)
            try:
                turn = conversation.send(text)
            except StopIteration:
                yield Document(tokens, states, start)
                return

    running: list[Generator[Document | None, None, None]] = []
    try:
        while running := running + list(map(hold, itertools.islice(conversations, MAX_SEQUENCES - len(running)))):
            for talk in list(running):
                if document := next(talk):
                    running.remove(talk)
                    yield document
    finally:
        for talk in running:
            talk.close()


def write_shard(path: Path, documents: list[Document]) -> None:
    tensors = {
        "tokens": torch.cat([document.tokens for document in documents]),
        "states": torch.cat([document.states for document in documents]),
        "sizes": torch.tensor([[len(document.tokens), document.start] for document in documents]),
    }
    with replacing(path) as partial:
        safetensors.torch.save_file(tensors, partial)


def read_shard(path: Path) -> list[Document]:
    """The states are mapped, not read, so there may be more of them than memory holds."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            lengths, starts = file.get_tensor("sizes").T.tolist()
            tokens = file.get_tensor("tokens").split(lengths)
            states = file.get_tensor("states").split([length - 1 for length in lengths])
    except safetensors.SafetensorError as error:
        raise ForetreeError(f"{path} is damaged: delete its folder to start anew") from error
    return list(map(Document, tokens, states, starts))
