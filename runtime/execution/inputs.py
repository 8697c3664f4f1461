"""Writes the rows of a pass into a graph's inputs: slots and the tree attention mask. docs/bundle.md has both forms."""

from collections.abc import Sequence

from foretree.runtime.cache.kv_cache import KvCache, Row
from foretree.runtime.cache.layouts import FlatLayout
from foretree.runtime.engines.base import Buffers


class KernelInputs:
    """For our kernels: each row names its sequence and slot, and its mask covers the pending slots only."""

    def __init__(self, kv_cache: KvCache) -> None:
        self._caches = kv_cache.sequences

    def write(self, buffers: Buffers, rows: Sequence[Row], bucket: int) -> None:
        count, lengths = len(rows), [cache.length for cache in self._caches]
        buffers["slots"].host[:count] = [lengths[cache.index] + slot for cache, slot, _ in rows]
        buffers["sequences"].host[:count] = [row.cache.index for row in rows]
        buffers["lengths"].host[:] = lengths
        mask = buffers["mask"].host
        for at, (cache, slot, _) in enumerate(rows):
            mask[at] = cache.pending.masks[slot]
        buffers["live"].host[0] = count


class PortableInputs:
    """For stock operators: rows are gathered by sequence, and a mask covers the whole cache."""

    def __init__(self, layout: FlatLayout, window: int) -> None:
        self._spare_slot, self._window = layout.spare_slot, window

    def write(self, buffers: Buffers, rows: Sequence[Row], bucket: int) -> None:
        order, starts, places = (buffers[name].host for name in ("order", "starts", "places"))
        mask = buffers["mask" if "mask" in buffers else "window_mask"].host
        order[:bucket], starts[:], places[:bucket], mask[:bucket] = 0, self._spare_slot, 0, False
        counts = [0] * len(starts)
        for at, (cache, slot, _) in enumerate(rows):
            length, earlier, seen = cache.length, counts[cache.index], cache.pending.masks[slot]
            if not earlier:  # a sequence's rows take consecutive slots
                starts[cache.index] = length + slot
            order[earlier, cache.index], places[at] = at, earlier * len(counts) + cache.index
            mask[at, :length], mask[at, length : length + len(seen)] = True, seen
            counts[cache.index] += 1
        if "window_mask" in buffers:
            (windowed := buffers["window_mask"].host)[:bucket] = mask[:bucket]
            for row in windowed[: len(rows)]:
                row[row.nonzero()[0][: -self._window]] = False


def inputs_for(kv_cache: KvCache, window: int) -> KernelInputs | PortableInputs:
    layout = kv_cache.layout
    return PortableInputs(layout, window) if isinstance(layout, FlatLayout) else KernelInputs(kv_cache)
