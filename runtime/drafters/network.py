"""What the drafters that run a graph share: the draft model, the heads, and the target with sublayers left out."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.costs import PassCosts
from foretree.runtime.decoder import Decoder
from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.drafters.bridge import Bridge
from foretree.runtime.engines.base import Buffer, Engine
from foretree.runtime.feeds import Buffers
from foretree.runtime.manifest import DraftFacts
from foretree.runtime.noise import Noise
from foretree.runtime.tree import Node

T = TypeVar("T")
Read = Callable[[Buffers, int], list[T]]  # takes what is wanted from the leading rows of a pass's outputs


class Setting(NamedTuple):
    """What such a drafter is made from."""

    engine: Engine
    facts: DraftFacts
    target: Decoder
    noise: Noise  # over the draft's vocabulary
    bridge: Bridge

    def for_decoder(self) -> tuple[Engine, str, DraftFacts, dict[str, int], int, dict[str, Buffer], PassCosts]:
        """The arguments of a Decoder for the graph "draft"."""
        target, noise = self.target, self.noise
        sizes = noise.sizes | {"sequences": len(target.lanes)}
        return self.engine, "draft", self.facts, sizes, target.context, {"noise": noise.table}, target.costs


class NetworkDrafter(Drafter):
    sees_noise = True
    trust = 5.0

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    @abstractmethod
    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        """A node that it has nothing for is left out."""

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        found = self.run(nodes, self._read_guesses)
        return [found.get(node, []) for node in nodes]

    def logits(self, nodes: list[Node]) -> list[NDArray[np.float32] | None]:
        return list(map(self.run(nodes, self._read_logits).get, nodes))

    def _read_guesses(self, buffers: Buffers, count: int) -> list[Guesses]:
        return list(
            map(self._bridge.guesses, *(buffers[name].host[:count].tolist() for name in ("guesses", "chances")))
        )

    def _read_logits(self, buffers: Buffers, count: int) -> list[NDArray[np.float32]]:
        return [self._bridge.logits(buffers["logits"].fetch(row)) for row in range(count)]
