"""Packs documents into batches.

Row t holds the target's state at token t. Step k of a head starts from such a row, its anchor, has been given
tokens up to t + 1 + k, and should predict what the target does at row t + 1 + k.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretree.train.recording import Document

# Short documents would teach nothing of long prompts. So some share a context, with positions skipped between them.
CONTEXT_DOCUMENTS = (1, 1, 2, 4)
MEAN_GAP = 300


class Batch(NamedTuple):
    states: Tensor  # [rows, taps * hidden], the final state last
    following: Tensor  # [rows], the next token
    positions: Tensor  # [rows]
    contexts: list[int]  # rows of each run whose rows see each other
    anchors: list[Tensor]  # for each step, ascending, and among those of the step before

    def kept(self, step: int) -> Tensor:
        """Where this step's anchors are among the last one's."""
        return torch.searchsorted(self.anchors[step - 1], self.anchors[step])


def pack(contexts: Sequence[Sequence[Document]], shares: Sequence[float], chooser: random.Random, device: str) -> Batch:
    """Each step keeps its share of the rows that the model wrote."""
    states, following, positions, lengths, room = [], [], [], [], []
    for documents in contexts:
        position = length = 0
        for document in documents:
            first = _shared_start(documents[0], document) if length else 0
            rows = torch.arange(first, len(document.states))
            states.append(document.states[first:])
            following.append(document.tokens[first + 1 :])
            positions.append(rows + position)
            room.append((len(document.states) - 1 - rows) * (rows >= document.start - 1))
            position += len(document.states) + int(chooser.expovariate(1 / MEAN_GAP))
            length += len(rows)
        lengths.append(length)
    steps_left = torch.cat(room)
    luck = torch.rand(len(steps_left), generator=torch.Generator().manual_seed(chooser.getrandbits(32)))
    anchors = [((steps_left > step) & (luck < share)).nonzero()[:, 0].to(device) for step, share in enumerate(shares)]
    joined = [torch.cat(parts).to(device) for parts in (states, following, positions)]
    return Batch(joined[0].float(), joined[1], joined[2], lengths, anchors)


def shuffled_batches(
    documents: Sequence[Document], tokens: int, shares: Sequence[float], seed: int, device: str
) -> Iterator[Batch]:
    """Endless. Each has about this many anchors."""
    chooser = random.Random(seed)
    stream = (document for _ in itertools.count() for document in chooser.sample(documents, len(documents)))
    while True:
        contexts, count = list[list[Document]](), 0
        while count < tokens and len(contexts) < len(documents):
            contexts.append(list(itertools.islice(stream, chooser.choice(CONTEXT_DOCUMENTS))))
            count += sum(len(document.tokens) - document.start for document in contexts[-1])
        yield pack(contexts, shares, chooser, device)


def _shared_start(first: Document, later: Document) -> int:
    """Such as a system prompt, which a context holds only once."""
    count = min(first.start, later.start) - 1
    return int((first.tokens[:count] == later.tokens[:count]).cumprod(0).sum())
