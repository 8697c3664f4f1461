"""Gemma 4's assistant. It reads the target's KV cache and has none of its own, so it never has to catch up.

A row is a node's token with the state before it. It sees only the committed tokens, always from the root's position.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.kernels.layout import PANEL
from foretree.runtime.cache.kv_cache import STATES, Row
from foretree.runtime.drafters.neural.base import DraftContext, NeuralDrafter, Read, T
from foretree.runtime.drafters.neural.trimming import trimming_for
from foretree.runtime.execution.buckets import BucketedGraph
from foretree.runtime.execution.inputs import inputs_for
from foretree.runtime.tree import Node

NO_SLOT = -1  # its mask is empty


class AssistantDrafter(NeuralDrafter):
    name = "assistant"
    by_level = True

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context.vocabulary)
        engine, self._spec, self._noise, kv_cache = context.engine, context.spec, context.noise, context.target.kv_cache
        self._inputs = inputs_for(kv_cache, self._spec.window)
        self._layers = BucketedGraph(engine, "draft_layers", kv_cache.sizes, kv_cache.tensors)
        self._logits = BucketedGraph(engine, "draft_logits", self._noise.sizes, {"noise": self._noise.table})
        self._trimming = trimming_for(context, "draft_logits")
        if wanted := self._logits.buffers.get("wanted"):
            wanted.host[:] = True
        if not 0 <= self._spec.scored_clusters <= self._spec.clusters < self._logits.buffers[STATES].shape[1]:
            raise engine.bundle.damaged("its clusters do not match its graphs")
        # By the index of each sequence's cache, in this round: the state that a node's children read.
        self._states: dict[int, dict[Node | None, NDArray[np.float32]]] = {}

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        found: dict[Node, T] = {}
        for sequence in (node.sequence for node in nodes if node.parent is None):
            # The target gives states only for rows with logits, which a prompt's are not.
            known = len(sequence.tokens) > sequence.prompt_length
            self._states[sequence.cache.index] = {None: sequence.cache.states[-1]} if known else {}
        for depth in sorted({node.depth for node in nodes}):
            level = [
                own for own in nodes if own.depth == depth and own.parent in self._states[own.sequence.cache.index]
            ]
            if level:
                self._score(level, self._step(level))
                found.update(zip(level, read(self._logits.buffers, len(level)), strict=True))
        return found

    def _step(self, nodes: list[Node]) -> NDArray[np.float32]:
        """Returns each node's final state, and its clusters' scores."""
        buffers, count, caches = self._layers.buffers, len(nodes), [node.sequence.cache for node in nodes]
        buffers["tokens"].host[:count] = [node.token for node in nodes]
        buffers["positions"].host[:count] = [cache.length for cache in caches]
        buffers[STATES].host[:count] = [self._states[node.sequence.cache.index][node.parent] for node in nodes]
        self._inputs.write(buffers, [Row(cache, NO_SLOT, True) for cache in caches], self._layers.bucket_for(count))
        self._layers.run(count)
        following, rest = np.hsplit(buffers["next_states"].host[:count].copy(), [buffers[STATES].shape[1]])
        for node, state in zip(nodes, following, strict=True):
            self._states[node.sequence.cache.index][node] = state
        return rest

    def _score(self, nodes: list[Node], inputs: NDArray[np.float32]) -> None:
        buffers = self._logits.buffers
        if self._spec.clusters:
            self._choose_clusters(inputs[:, -self._spec.clusters :])
        elif self._trimming:
            self._trimming.mark(buffers["wanted"].host, {node.sequence: node.sequence.tokens for node in nodes})
        buffers[STATES].host[: len(nodes)] = inputs
        self._noise.prepare_choices(nodes, buffers)
        self._logits.run(len(nodes))

    def _choose_clusters(self, scores: NDArray[np.float32]) -> None:
        """Each row's best scores become 0, and the others minus infinity."""
        spec = self._spec
        best = np.argpartition(-scores, spec.scored_clusters - 1, axis=1)[:, : spec.scored_clusters]
        scores[:] = -np.inf
        np.put_along_axis(scores, best, 0, axis=1)
        if wanted := self._logits.buffers.get("wanted"):
            wanted.host[:], size = False, spec.vocabulary // spec.clusters
            steps = np.minimum(np.arange(0, size + PANEL - 1, PANEL), size - 1)  # to a token in each of its panels
            wanted.host[(best[:, :, None] * size + steps) // PANEL] = True
