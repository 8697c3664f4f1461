"""Drafts with a small model that sees the target's noise: with its whole head, or a trimmed one (FR-Spec)."""

import weakref
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.kernels.layout import PANEL
from foretree.runtime.decoder import Decoder
from foretree.runtime.drafters.draft_passes import DraftPasses
from foretree.runtime.drafters.network import NetworkDrafter, Read, Setting, T
from foretree.runtime.sequence import Sequence
from foretree.runtime.tree import Node

FREQUENT_SHARE = 0.25  # of the vocabulary. Tokenizers number their tokens roughly by frequency.
FOREIGN_SHARE = 0.35  # of recent tokens being infrequent, past which the whole head is used


def open_passes(setting: Setting) -> DraftPasses:
    return DraftPasses(Decoder(*setting.for_decoder()), setting.noise, setting.bridge)


class ModelDrafter(NetworkDrafter):
    name = "model"

    def __init__(self, passes: DraftPasses) -> None:
        super().__init__(passes.bridge)
        self.passes = passes

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        buffers = self.passes.decoder.buffers
        if wanted := buffers.get("wanted"):  # only our kernels can skip a part of the head
            self._mark(wanted.host, nodes)
        asked = self.passes.run(nodes)
        return dict(zip(asked, read(buffers, len(asked)), strict=True))

    def observe(self, root: Node, emitted: list[int]) -> None:
        self.passes.settle(root, emitted)

    def step_seconds(self, nodes: list[Node]) -> float:
        return self.passes.step_seconds(nodes)

    def lag_seconds(self, sequence: Sequence) -> float:
        return self.passes.lag_seconds(sequence)

    def catch_up(self, sequence: Sequence) -> None:
        self.passes.catch_up(sequence)

    def reset(self) -> None:
        self.passes.reset()

    def _mark(self, wanted: NDArray[np.bool_], nodes: list[Node]) -> None:
        wanted[:] = True


class TrimmedDrafter(ModelDrafter):
    """Scores the frequent tokens, and those near any that the sequence holds."""

    name = "trimmed"

    def __init__(self, passes: DraftPasses) -> None:
        super().__init__(passes)
        self._marks: weakref.WeakKeyDictionary[Sequence, tuple[int, NDArray[np.bool_], bool]] = (
            weakref.WeakKeyDictionary()
        )

    def _mark(self, wanted: NDArray[np.bool_], nodes: list[Node]) -> None:
        wanted[:] = False
        frequent = int(len(wanted) * FREQUENT_SHARE) + 1
        for sequence in {node.sequence for node in nodes}:
            tokens = self.passes.tokens_of(sequence)
            read, blocks, foreign = self._marks.get(sequence) or (0, np.arange(len(wanted)) < frequent, False)
            if read < len(tokens):
                blocks[[token // PANEL for token in tokens[read:]]] = True
                recent = tokens[-48:]
                foreign = sum([token >= frequent * PANEL for token in recent]) > FOREIGN_SHARE * len(recent)
                self._marks[sequence] = len(tokens), blocks, foreign
            wanted |= True if foreign else blocks
