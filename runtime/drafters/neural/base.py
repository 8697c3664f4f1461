"""What the neural drafters share: how they are made, and reading guesses or logits from a pass's outputs."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.manifest import DraftSpec
from foretree.runtime.cache.hybrid import open_cache
from foretree.runtime.cache.kv_cache import KvCache
from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.drafters.neural.vocabulary import VocabularyMap
from foretree.runtime.engines.base import Buffers, Engine
from foretree.runtime.execution.runner import ModelRunner
from foretree.runtime.sampling.noise import Noise
from foretree.runtime.tree import Node

T = TypeVar("T")
R = TypeVar("R", bound=ModelRunner)
Read = Callable[[Buffers, int], list[T]]  # takes what is wanted from the leading rows of a pass's outputs


class DraftContext(NamedTuple):
    """What a neural drafter is made from."""

    engine: Engine
    spec: DraftSpec
    target: ModelRunner
    noise: Noise  # over the draft's vocabulary
    vocabulary: VocabularyMap

    def open_runner(self, kind: type[R], kv_cache: KvCache | None = None) -> R:
        """For the graph "draft", by default with a KV cache of its own."""
        if kv_cache is None:
            like = self.target.kv_cache
            kv_cache = open_cache(self.engine, "draft", len(like.sequences), min(like.context, self.spec.context))
        given = {"noise": self.noise.table}
        return kind(self.engine, "draft", self.spec, kv_cache, self.noise.sizes, given, self.target.latency)


class NeuralDrafter(Drafter):
    sees_noise = True
    trust = 5.0

    def __init__(self, vocabulary: VocabularyMap) -> None:
        self.vocabulary = vocabulary

    @abstractmethod
    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        """A node that it has nothing for is left out."""

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        found = self.run(nodes, self._read_guesses)
        return [found.get(node, []) for node in nodes]

    def logits(self, nodes: list[Node]) -> list[NDArray[np.float32] | None]:
        return list(map(self.run(nodes, self._read_logits).get, nodes))

    def _read_guesses(self, buffers: Buffers, count: int) -> list[Guesses]:
        tokens, chances = (buffers[name].host[:count].tolist() for name in ("guesses", "chances"))
        return list(map(self.vocabulary.guesses, tokens, chances))

    def _read_logits(self, buffers: Buffers, count: int) -> list[NDArray[np.float32]]:
        return [self.vocabulary.logits(buffers["logits"].fetch(row)) for row in range(count)]
