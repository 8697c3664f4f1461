"""DFlash and DSpark: one pass scores every depth, and a whole tree grows from it (DDTree)."""

import itertools
import math
import time
from collections.abc import Mapping
from typing import Any

from foretree.runtime.bundle.constants import MAX_TREE
from foretree.runtime.drafters.neural.base import DraftContext, NeuralDrafter, Read, T
from foretree.runtime.drafters.neural.block_runner import Block, BlockRunner
from foretree.runtime.engines.base import Buffers
from foretree.runtime.errors import EngineError
from foretree.runtime.execution.buckets import BucketedGraph
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node

STEP_SECONDS_RATE = 0.2


class BlockDrafter(NeuralDrafter):
    def __init__(self, context: DraftContext) -> None:
        super().__init__(context.vocabulary)
        self._spec, self._noise, self._runner = context.spec, context.noise, BlockRunner(context)
        self._idle_rows = int(not context.spec.anchor_predicts)
        self.max_length = min(context.spec.block - self._idle_rows, MAX_TREE)  # depths that a block can score
        self.length = self.max_length  # the policy sets it for each round

    def block_seconds(self, length: int, sequences: list[Sequence]) -> float:
        """What scoring this many depths for each would cost."""
        return self._runner.seconds(length + self._idle_rows, [len(each.tokens) for each in sequences])

    def step_seconds(self, nodes: list[Node]) -> float:
        roots = [node.sequence for node in nodes if node.parent is None]
        return self.block_seconds(self.length, roots) if roots else 0.0

    def lag_seconds(self, sequence: Sequence) -> float:
        return self._runner.lag_seconds(sequence)

    def catch_up(self, sequence: Sequence) -> None:
        self._runner.catch_up(sequence)

    def reset(self) -> None:
        self._runner.kv_cache.clear()
        self.length = self.max_length

    def _blocks(self, nodes: list[Node]) -> dict[Sequence, Block]:
        """A fixed tree gets the whole block, as the head was trained with it."""
        wanted = {}
        for sequence in (node.sequence for node in nodes):
            shape, chosen = sequence.options.tree, Block(self.length + self._idle_rows, self.length)
            wanted[sequence] = chosen if shape is None else Block(self._spec.block, len(shape))
        return self._runner.fit(wanted)

    def _checked(self, buffers: Buffers, count: int) -> Buffers:
        kv_cache = self._runner.kv_cache
        if kv_cache.layout.keeps_nan and math.isnan(buffers["chances"].host[:count].sum()):
            kv_cache.scrub()
            raise EngineError(f"the logits of {self._spec.source} are NaN")
        return buffers


class DFlashDrafter(BlockDrafter):
    """All nodes of one depth get the same guesses."""

    name = "dflash"

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._by_depth: dict[int, list[Any]] = {}  # by the index of each sequence's cache, in this round

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        roots, buffers = [node for node in nodes if node.parent is None], self._runner.model.buffers
        self._by_depth |= {root.sequence.cache.index: [] for root in roots}
        if blocks := self._blocks(roots):
            places = [(each, len(each.tokens) + at) for each, block in blocks.items() for at in range(block.guesses)]
            self._noise.prepare_positions(places, buffers)
            self._runner.run(blocks)
            outcomes = read(self._checked(buffers, len(places)), len(places))
            for (sequence, _), outcome in zip(places, outcomes, strict=True):
                self._by_depth[sequence.cache.index].append(outcome)
        known = {node: self._by_depth[node.sequence.cache.index] for node in nodes}
        return {node: own[node.depth] for node, own in known.items() if node.depth < len(own)}


class DSparkDrafter(BlockDrafter):
    """A node's guesses come from its depth's logits and the Markov term of its own token."""

    name = "dspark"

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        block = self._runner.model.buffers
        given = {"noise": context.noise.table, "states": block["logits"]}
        given |= {"wanted": block["wanted"]} if "wanted" in block else {}
        self._markov = BucketedGraph(context.engine, "draft_markov", context.noise.sizes, given)
        self._rows: dict[int, range] = {}  # of the last pass's logits, by the index of each sequence's cache
        self._markov_seconds = 0.0

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        if self._needs_pass(nodes):
            self._rows, blocks = {node.sequence.cache.index: range(0) for node in nodes}, self._blocks(nodes)
            ends = itertools.accumulate(block.guesses for block in blocks.values())
            for (sequence, block), end in zip(blocks.items(), ends, strict=True):
                self._rows[sequence.cache.index] = range(end - block.guesses, end)
            if blocks:
                self._runner.run(blocks)
        if not (asked := self._within_blocks(nodes)):
            return {}
        start, buffers, count = time.perf_counter(), self._markov.buffers, len(asked)
        buffers["tokens"].host[:count] = [node.token for node in asked]
        buffers["picks"].host[:count] = [self._rows[node.sequence.cache.index][node.depth] for node in asked]
        self._noise.prepare_choices(asked, buffers)
        self._markov.run(count)
        self._markov_seconds += STEP_SECONDS_RATE * (time.perf_counter() - start - self._markov_seconds)
        return dict(zip(asked, read(self._checked(buffers, count), count), strict=True))

    def step_seconds(self, nodes: list[Node]) -> float:
        if not self._needs_pass(nodes):
            return self._markov_seconds if self._within_blocks(nodes) else 0.0
        roots = [node.sequence for node in nodes if node.parent is None]
        others = {node.sequence for node in nodes}.difference(roots)
        return self.block_seconds(self.length, [*roots, *others]) + self._markov_seconds

    def _needs_pass(self, nodes: list[Node]) -> bool:
        """For a new round, or because a pass for other sequences has overwritten the logits."""
        return any(node.parent is None or node.sequence.cache.index not in self._rows for node in nodes)

    def _within_blocks(self, nodes: list[Node]) -> list[Node]:
        return [node for node in nodes if node.depth < len(self._rows[node.sequence.cache.index])]
