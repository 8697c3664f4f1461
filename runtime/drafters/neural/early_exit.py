"""Drafts with the target's first layers (LayerSkip), and keeps choosing how many (DEL).

The target's pass leaves its state at every exit. Now and then these go through the output matrix, which tells
what each exit would have guessed, for a fraction of the cost of trying it.
"""

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.drafters.neural.base import DraftContext
from foretree.runtime.drafters.neural.per_depth import PerDepthHead
from foretree.runtime.drafters.neural.skipping import SkipDrafter, best_speedup
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node

PERIOD = 6  # rounds from one look at the exits to the next
MEMORY = 0.95


class EarlyExitDrafter(SkipDrafter):
    name = "exit"
    agreement: NDArray[np.float64]  # of each exit with the whole model, lately

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._head = PerDepthHead(context, 1)
        self._exit = self._rounds = 0
        if context.engine.bundle.manifest.skip_sets:
            self.reset()

    def set_for(self, sequence: Sequence) -> int:
        return self._exit

    def observe(self, root: Node, emitted: list[int]) -> None:
        self._rounds += self.name in root.proposals
        if self._rounds >= PERIOD and emitted:
            states = root.sequence.cache.states[root.position].reshape(len(self.agreement), -1)
            guesses = self._head.run(0, [root] * len(states), list(states))["guesses"].host[: len(states), 0]
            self.agreement = MEMORY * self.agreement + (1 - MEMORY) * (guesses == emitted[0])
            self._choose()

    def reset(self) -> None:
        self.agreement = self._exported_agreement
        self._choose()

    def _choose(self) -> None:
        plain, wider = (self._target.latency.seconds(rows, [0]) for rows in (1, 4))
        exits = zip(self.agreement.tolist(), self._shares.tolist(), strict=True)
        self._exit = int(np.argmax([best_speedup(*own, max(0, wider / plain - 1) / 3) for own in exits]))
        self._rounds = 0
