"""How many depths a block drafter scores: each costs a row of its pass, and earns the tokens accepted at that depth."""

import itertools
from collections.abc import Sequence

from foretree.runtime.bundle.constants import MAX_TREE
from foretree.runtime.policy import constants
from foretree.runtime.tree import Node


class BlockLength:
    def __init__(self) -> None:
        self.later_gain = 0.0  # tokens that the chosen block should earn a sequence beyond its first depth
        self._earned, self._rounds = [0.0] * MAX_TREE, [0.0] * MAX_TREE  # by depth

    def choose(self, costs: Sequence[float]) -> int:
        """`costs` are in tokens for each sequence, of the lengths from 1 up."""
        gain, gains = constants.HOPED_ACCURACY / constants.HOPED_DEPTH_RATIO, []
        # With little evidence, a depth is hoped to earn nearly what the last one does. So a longer block gets retried.
        for earned, rounds in zip(self._earned[: len(costs)], self._rounds, strict=False):
            hope = constants.HOPED_DEPTH_RATIO * max(0.0, gain)
            gains.append(gain := (earned + constants.HOPE_BLOCKS * hope) / (rounds + constants.HOPE_BLOCKS))
        totals = list(itertools.accumulate(gains))
        best = max(range(len(costs)), key=lambda at: totals[at] - costs[at])
        self.later_gain = totals[best] - totals[0]
        return best + 1

    def fade(self) -> None:
        """Once for each round that is planned."""
        self._earned = [earned * constants.BLOCK_MEMORY for earned in self._earned]
        self._rounds = [rounds * constants.BLOCK_MEMORY for rounds in self._rounds]

    def learn(self, name: str, length: int, root: Node, emitted: list[int], row_price: float) -> None:
        """A depth earns the drafter's share of each token that is accepted there, less that of the target's rows."""
        accepted = {node for node, _ in root.follow(emitted)}
        for node in root.rows():
            if name in (support := node.support()):
                share = support[name] / sum(support.values())
                self._earned[node.depth - 1] += share * ((node in accepted) - row_price)
        for depth in range(length):
            self._rounds[depth] += 1
