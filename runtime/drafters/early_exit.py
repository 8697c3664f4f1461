"""Drafts with the target's first layers (LayerSkip), and keeps choosing how many (DEL).

The target's pass leaves its state at every exit. Now and then these go through the output matrix, which tells
what each exit would have guessed, for a fraction of the cost of trying it.
"""

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.drafters.network import Setting
from foretree.runtime.drafters.skipping import SkipDrafter, best_speedup
from foretree.runtime.drafters.stages import Stages
from foretree.runtime.sequence import Sequence
from foretree.runtime.tree import Node

PERIOD = 6  # rounds from one look at the exits to the next
MEMORY = 0.95


class EarlyExitDrafter(SkipDrafter):
    name = "exit"
    agreement: NDArray[np.float64]  # of each exit with the whole model, lately

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._stages = Stages(setting, 1)
        self._exit = self._rounds = 0
        if setting.engine.bundle.manifest.skip_sets:
            self.reset()

    def set_for(self, sequence: Sequence) -> int:
        return self._exit

    def observe(self, root: Node, emitted: list[int]) -> None:
        self._rounds += self.name in root.offers
        if self._rounds >= PERIOD and emitted:
            states = self._target.lanes[root.sequence.lane].states[root.position].reshape(len(self.agreement), -1)
            guesses = self._stages.run(0, [root] * len(states), list(states))["guesses"].host[: len(states), 0]
            self.agreement = MEMORY * self.agreement + (1 - MEMORY) * (guesses == emitted[0])
            self._choose()

    def reset(self) -> None:
        self.agreement = self._exported_agreement
        self._choose()

    def _choose(self) -> None:
        self._exit = int(np.argmax(list(map(best_speedup, self.agreement.tolist(), self._shares.tolist()))))
        self._rounds = 0
