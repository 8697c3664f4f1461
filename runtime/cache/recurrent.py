"""The state of recurrent layers, for each sequence.

A pass never changes a state by its own rows. It stashes what each would change, and the accepted ones are folded in
afterwards: by our kernels at the start of the next pass, so that a round reads and writes the state once.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.archives import Arrays, checked
from foretree.runtime.bundle.constants import MAX_PICKS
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
        self._rows: dict[tuple[int, int], int] = {}  # of the last pass, by sequence and slot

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

    def has_stash(self, sequence: int, slots: Sequence[int]) -> bool:
        """Stock operators keep only that of the last pass."""
        return self._defers or all((sequence, slot) in self._rows for slot in slots)

    def run(self, graph: Callable[[], object], rows: Iterable[tuple[int, int]] = ()) -> None:
        """A graph over these pending slots, by sequence. Ours begin by folding in the slots that wait."""
        if not self._defers:
            self._rows = {}
            graph()
            self._rows = {place: row for row, place in enumerate(rows)}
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
        path, accepted, tails = (self.buffers.get(name) for name in ("path", "accepted", "tails"))
        rows = [self._rows[sequence, slot] for slot in slots]
        for start in range(0, len(rows), MAX_PICKS):
            some = rows[start : start + MAX_PICKS]
            if tails:  # places among all sequences' tails, and then the rows
                places = np.arange(tails.host.size).reshape(tails.host.shape)
                places[sequence] = [*places[sequence], *(places.size + row for row in some)][len(some) :]
                tails.host[:] = places
            if path and accepted:
                path.host[:], accepted.host[:] = 0, False
                path.host[sequence, : len(some)], accepted.host[sequence, : len(some)] = some, True
            self._fold()
