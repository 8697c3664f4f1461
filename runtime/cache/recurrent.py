"""The state of recurrent layers, for each sequence.

A pass never changes a state by its own rows. It stashes what each would change, and the accepted ones are folded in
afterwards: by our kernels at the start of the next pass, so that a round reads and writes the state once.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.archives import Arrays, checked
from foretree.runtime.engines.base import Engine, allocate_for

UNKNOWN = -1


class RecurrentState:
    def __init__(self, engine: Engine, role: str, sizes: Mapping[str, int]) -> None:
        graph, sequences = f"{role}_fold", sizes["sequences"]
        self.buffers = allocate_for(engine, graph, sizes)
        self._fold = engine.bind(graph, sizes, self.buffers)
        self._defers = not engine.portable
        kinds = engine.graphs[graph].caches
        self._tensors = {name: self.buffers[name] for name, kind in kinds.items() if kind == "recurrent"}
        self._sizes = {name: tensor.size // sequences for name, tensor in self._tensors.items()}
        self.size = sum(self._sizes.values())  # in bytes, of one sequence's
        # How many tokens each state stands for, with the slots that wait. It is unknown while the state changes, so
        # that an interrupt or a failed pass cannot leave a wrong one in use.
        self.lengths = [0] * sequences

    def accept(self, sequence: int, slots: Sequence[int]) -> None:
        """Pending slots of the last passes, along one path."""
        length, self.lengths[sequence] = self.lengths[sequence], UNKNOWN
        if length == UNKNOWN:
            return
        if self._defers:
            waiting = int((counts := self.buffers["replay_counts"].host)[sequence])
            self.buffers["replay"].host[sequence, waiting : waiting + len(slots)] = slots
            counts[sequence] = waiting + len(slots)
        else:
            self._fold_now(sequence, slots)
        self.lengths[sequence] = length + len(slots)

    def run(self, graph: Callable[[], object]) -> None:
        """A graph that begins by folding in the slots that wait."""
        if not self._defers:
            graph()
            return
        counts, lengths = self.buffers["replay_counts"].host, self.lengths
        self.lengths = [UNKNOWN if count else length for count, length in zip(counts.tolist(), lengths, strict=True)]
        graph()
        counts[:] = 0
        self.lengths = lengths

    def read(self, sequence: int) -> dict[str, NDArray[Any]]:
        if self._defers and self.buffers["replay_counts"].host[sequence]:
            self.run(self._fold)
        arrays = {name: np.empty(size, np.uint8) for name, size in self._sizes.items()}
        for name, data in arrays.items():
            self._tensors[name].read(sequence * len(data), data)
        return arrays

    def write(self, sequence: int, length: int, arrays: Arrays | None) -> None:
        """What `read` gave; or, with no arrays, the state before any token."""
        self.lengths[sequence] = UNKNOWN
        if self._defers:
            self.buffers["replay_counts"].host[sequence] = 0
        for name, size in self._sizes.items():
            self._tensors[name].write(sequence * size, np.zeros(size, np.uint8) if arrays is None else arrays[name])
        self.lengths[sequence] = length

    def checked(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        """From a file. Raises ValueError or KeyError if they do not fit."""
        return {name: checked(arrays[name], np.uint8, size) for name, size in self._sizes.items()}

    def _fold_now(self, sequence: int, slots: Sequence[int]) -> None:
        sources, accepted, tail = (self.buffers[name].host for name in ("sources", "accepted", "tail_sources"))
        for start in range(0, len(slots), len(sources)):
            some = slots[start : start + len(sources)]
            sources[:], accepted[:], tail[:] = 0, False, np.arange(len(tail)) + len(some)
            sources[: len(some)], accepted[sequence, : len(some)] = some, True
            self._fold()
