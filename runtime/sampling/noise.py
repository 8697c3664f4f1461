"""The Gumbel noise of the positions that a round can reach, computed once for each."""

from collections.abc import Sequence as List

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.constants import MAX_TREE
from foretree.runtime.engines.base import Buffers, Engine
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.sampling.gumbel import fill_noise
from foretree.runtime.tree import Node

RING = MAX_TREE + 1  # rows for each sequence


class Noise:
    def __init__(self, engine: Engine, sequences: int, vocabulary: int) -> None:
        self.sizes = {"noise_rows": sequences * RING}
        self.table = engine.allocate([sequences * RING, vocabulary], "float32", shared=False)
        self._host = self.table.host if self.table.on_host else np.zeros(self.table.shape, np.float32)
        self._held: dict[int, tuple[int, int]] = {}

    def at(self, sequence: Sequence, position: int) -> NDArray[np.float32]:
        """The noise that decides the token at this position."""
        return self._host[self._row_for(sequence, position)]  # type: ignore[no-any-return]

    def prepare_choices(self, nodes: List[Node], buffers: Buffers) -> None:
        """Fills the inputs with which a graph chooses the token after each node."""
        self.prepare_positions([(node.sequence, node.position + 1) for node in nodes], buffers)

    def prepare_positions(self, places: List[tuple[Sequence, int]], buffers: Buffers) -> None:
        """The same, for the tokens at these positions."""
        buffers["noise_rows"].host[: len(places)] = [self._row_for(*place) for place in places]
        buffers["temperatures"].host[: len(places)] = [sequence.options.temperature for sequence, _ in places]

    def _row_for(self, sequence: Sequence, position: int) -> int:
        if sequence.options.temperature == 0:
            return 0
        row, key = sequence.cache.index * RING + position % RING, (sequence.options.seed, position)
        if self._held.get(row) != key:
            self._held.pop(row, None)
            self._fill(self._host[row], sequence, position)
            if not self.table.on_host:
                self.table.store(row, self._host[row])
            self._held[row] = key
        return row

    def _fill(self, row: NDArray[np.float32], sequence: Sequence, position: int) -> None:
        fill_noise(row, sequence.options.seed, position)


class TranslatedNoise(Noise):
    """For a draft with its own vocabulary: each token gets the noise of the target's token that it stands for."""

    def __init__(self, engine: Engine, sequences: int, source: Noise, to_target: NDArray[np.int32]) -> None:
        super().__init__(engine, sequences, len(to_target))
        self._source, self._to_target = source, to_target

    def _fill(self, row: NDArray[np.float32], sequence: Sequence, position: int) -> None:
        row[:] = self._source.at(sequence, position)[self._to_target]
