"""Runs a block drafter's passes, and keeps its KV cache in step with each sequence.

The cache holds every token but the last, with keys and values made from the target's states. A block's are dropped.
"""

import collections.abc
from collections.abc import Collection, Mapping
from typing import NamedTuple

from foretree.runtime.bundle.constants import MAX_PICKS
from foretree.runtime.cache.kv_cache import STATES, Row, SequenceCache
from foretree.runtime.drafters.neural.base import DraftContext
from foretree.runtime.drafters.neural.trimming import trimming_for
from foretree.runtime.engines.base import Buffers
from foretree.runtime.execution.inputs import KernelInputs, PortableInputs
from foretree.runtime.execution.runner import ModelRunner
from foretree.runtime.request.sequence import Sequence


class Block(NamedTuple):
    rows: int
    guesses: int  # depths that get logits


class _CausalInputs(KernelInputs):
    """Beside a pass's other inputs, the mask of the layers in which a row sees no later one."""

    def __init__(self, others: KernelInputs | PortableInputs, window: int) -> None:
        self._others, self._window = others, window

    def write(self, buffers: Buffers, rows: collections.abc.Sequence[Row], bucket: int) -> None:
        self._others.write(buffers, rows, bucket)
        covers_cache = isinstance(self._others, PortableInputs)
        for mask, (cache, slot, _) in zip(buffers["window_mask"].host, rows, strict=False):
            end, mask[:] = covers_cache * cache.length + slot + 1, False
            mask[covers_cache * max(0, end - self._window) : end] = True


class _BlockModel(ModelRunner):
    def add_causal_mask(self) -> None:
        self._inputs: KernelInputs | PortableInputs = _CausalInputs(self._inputs, self.spec.window)


class BlockRunner:
    def __init__(self, context: DraftContext) -> None:
        engine, spec = context.engine, context.spec
        self._spec, self._targets = spec, context.target.kv_cache.sequences
        self._trimming = trimming_for(context, "draft")
        state_size = self._targets[0].states.shape[1]

        def with_weights(count: float) -> DraftContext:
            """For a latency model's first guess."""
            return context._replace(spec=spec.model_copy(update={"parameters": max(1, int(count))}))

        skipped = (1 - self._trimming.share) * spec.vocabulary * state_size if self._trimming else 0
        self.model = model = with_weights(spec.parameters - skipped).open_runner(_BlockModel)
        if spec.window:
            model.add_causal_mask()
        self.kv_cache = model.kv_cache
        reading = with_weights(2 * spec.layers * spec.kv_heads * spec.head_dim * state_size).spec
        self._reader = ModelRunner(
            engine, "draft_context", reading, model.kv_cache, {}, model.buffers, context.target.latency
        )

    def fit(self, wanted: Mapping[Sequence, Block]) -> dict[Sequence, Block]:
        """As much of these as one pass and the context hold."""
        model, fitting = self.model, {}
        for sequence, block in wanted.items():
            rows = min(block.rows, model.max_rows // len(wanted), self.kv_cache.context - len(sequence.tokens) + 1)
            guesses = min(block.guesses, model.max_picks // len(wanted), rows - (not self._spec.anchor_predicts))
            if guesses > 0:
                fitting[sequence] = Block(rows, guesses)
        return fitting

    def run(self, blocks: Mapping[Sequence, Block]) -> None:
        """One pass. Its logits come out by sequence, and then by depth."""
        while self._read_chunk(blocks):
            pass
        rows, first = list[Row](), int(not self._spec.anchor_predicts)
        for sequence, block in blocks.items():
            self.kv_cache.begin(cache := self._cache(sequence))
            slots = self.kv_cache.open_block(cache, [sequence.tokens[-1], *[self._spec.mask_token] * (block.rows - 1)])
            rows += [Row(cache, slot, first <= slot < first + block.guesses) for slot in slots]
        if self._trimming:
            self._trimming.mark(self.model.buffers["wanted"].host, {each: each.tokens for each in blocks})
        self.model.run(rows)

    def seconds(self, rows: int, lengths: list[int]) -> float:
        """Of a pass with this many rows for each sequence, and of reading the last round's tokens first."""
        model, count = self.model, len(lengths)
        return model.latency.seconds(min(rows * count, model.max_rows), lengths) + self._reading_seconds(count)

    def lag_seconds(self, sequence: Sequence) -> float:
        """It reads a prompt only after the target, whose states it needs. What one round can write is no lag."""
        if not sequence.stats.rounds or sequence.cache.length < len(sequence.tokens) - 1:
            return 0.0
        if (unread := len(sequence.tokens) - 1 - self._cache(sequence).length) <= MAX_PICKS:
            return 0.0
        return self._reading_seconds(most := self._reader.max_rows) * unread / most

    def catch_up(self, sequence: Sequence) -> None:
        self._read_chunk([sequence])

    def _reading_seconds(self, rows: int) -> float:
        return self._reader.latency.seconds(rows, [0])

    def _read_chunk(self, sequences: Collection[Sequence]) -> bool:
        """One pass over tokens that their caches lack. Returns whether any are left."""
        reader, rows, paths, left = self._reader, list[Row](), dict[SequenceCache, list[int]](), 0
        for sequence in sequences:
            cache, last = self._cache(sequence), len(sequence.tokens) - 1
            end = min(last, cache.length + reader.max_rows - len(rows))
            paths[cache] = slots = self.kv_cache.begin(cache, sequence.tokens[cache.length : end])
            reader.buffers[STATES].host[len(rows) :][: len(slots)] = sequence.cache.states[cache.length : end]
            rows += [Row(cache, slot, False) for slot in slots]
            left += last - end
        if rows:
            reader.run(rows)
            self.kv_cache.commit(paths)
        return left > 0

    def _cache(self, sequence: Sequence) -> SequenceCache:
        cache = self.kv_cache.sequences[sequence.cache.index]
        if cache.owner is not sequence:
            self.kv_cache.acquire(sequence.source.key_for(sequence.tokens[:-1]), sequence, [cache])
        return cache
