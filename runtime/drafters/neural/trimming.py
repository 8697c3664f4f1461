"""Vocabulary trimming (FR-Spec): which panels of an output matrix a draft scores."""

import weakref
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.kernels.layout import PANEL
from foretree.runtime.request.sequence import Sequence

FREQUENT_SHARE = 0.25  # of the vocabulary. Tokenizers number their tokens roughly by frequency.
FOREIGN_SHARE = 0.35  # of recent tokens being infrequent, past which the whole head is used
RECENT = 48  # tokens


class Trimming:
    """Wants the frequent tokens, and those near any that a sequence holds."""

    def __init__(self) -> None:
        self._marks = weakref.WeakKeyDictionary[Sequence, tuple[int, NDArray[np.bool_], bool]]()

    def mark(self, wanted: NDArray[np.bool_], texts: Mapping[Sequence, list[int]]) -> None:
        """`texts` are in the draft's vocabulary."""
        frequent, wanted[:] = int(len(wanted) * FREQUENT_SHARE) + 1, False
        for sequence, tokens in texts.items():
            read, panels, foreign = self._marks.get(sequence) or (0, np.arange(len(wanted)) < frequent, False)
            if read < len(tokens):
                panels[[token // PANEL for token in tokens[read:]]] = True
                recent = tokens[-RECENT:]
                foreign = sum([token >= frequent * PANEL for token in recent]) > FOREIGN_SHARE * len(recent)
                self._marks[sequence] = len(tokens), panels, foreign
            wanted |= True if foreign else panels
