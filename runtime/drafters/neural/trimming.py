"""Vocabulary trimming (FR-Spec): which panels of an output matrix a draft scores."""

import weakref
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.kernels.layout import PANEL
from foretree.runtime.drafters.neural.base import DraftContext
from foretree.runtime.request.sequence import Sequence

HEAD_TOKENS = 32768  # that count as frequent for a head, whose output matrix would otherwise be most of its cost
FOREIGN_SHARE = 0.35  # of recent tokens being infrequent, past which the whole head is used
RECENT = 48  # tokens


class Trimming:
    """Wants the frequent tokens, and those near any that a sequence holds."""

    def __init__(self, share: float) -> None:
        """That share of the vocabulary is frequent: tokenizers number their tokens roughly by frequency."""
        self.share = share
        self._marks = weakref.WeakKeyDictionary[Sequence, tuple[int, NDArray[np.bool_], bool]]()

    def mark(self, wanted: NDArray[np.bool_], texts: Mapping[Sequence, list[int]]) -> None:
        """`texts` are in the draft's vocabulary."""
        frequent, wanted[:] = int(len(wanted) * self.share) + 1, False
        for sequence, tokens in texts.items():
            read, panels, foreign = self._marks.get(sequence) or (0, np.arange(len(wanted)) < frequent, False)
            if read < len(tokens):
                panels[[token // PANEL for token in tokens[read:]]] = True
                recent = tokens[-RECENT:]
                foreign = sum([token >= frequent * PANEL for token in recent]) > FOREIGN_SHARE * len(recent)
                self._marks[sequence] = len(tokens), panels, foreign
            wanted |= True if foreign else panels


def trimming_for(context: DraftContext, graph: str) -> Trimming | None:
    """For a head that scores a large vocabulary in the target's order, if this graph can skip a part of it."""
    engine, size = context.engine, context.spec.vocabulary
    if size <= HEAD_TOKENS or engine.bundle.manifest.vocabulary_map or "wanted" not in engine.graphs[graph].inputs:
        return None
    return Trimming(HEAD_TOKENS / size)
