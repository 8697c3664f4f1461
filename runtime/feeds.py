"""Writes passes and commits into the inputs of a graph. docs/bundle.md describes both forms."""

from collections.abc import Iterator, Mapping, Sequence

from foretree.runtime.engines.base import Buffer
from foretree.runtime.lanes import Lane, Row
from foretree.runtime.manifest import portable_capacity

CACHE_BLOCK = 32

Buffers = Mapping[str, Buffer]
Paths = Mapping[Lane, Sequence[int]]


class KernelFeed:
    """For our kernels, which read only the live rows and slots."""

    def __init__(self, lanes: list[Lane], context: int, span: int, window: int) -> None:
        self._lanes, self._span = lanes, span
        self.sizes = {"blocks": -(-(context + span) // CACHE_BLOCK)}

    def write_rows(self, buffers: Buffers, rows: Sequence[Row], width: int) -> None:
        count = len(rows)
        buffers["slots"].host[:count] = [len(lane.tokens) + slot for lane, slot, _ in rows]
        buffers["sequences"].host[:count] = [row.lane.index for row in rows]
        buffers["lengths"].host[:] = [len(lane.tokens) for lane in self._lanes]
        mask = buffers["mask"].host
        for at, (lane, slot, _) in enumerate(rows):
            mask[at] = lane.masks[slot]
        buffers["live"].host[0] = count

    def stretches(self, cache: Buffer, lane: Lane, start: int, end: int) -> tuple[list[int], int]:
        """Where these slots lie in a cache: offsets, and the bytes at each."""
        blocks, first = self.sizes["blocks"], start // CACHE_BLOCK
        block = cache.size // (len(self._lanes) * blocks)
        return [(lane.index * blocks + first) * block], (-(-end // CACHE_BLOCK) - first) * block

    def write_commits(self, buffers: Buffers, paths: Paths) -> Iterator[None]:
        """Yields whenever the commit graph should run."""
        moves = [
            (lane.index, len(lane.tokens) + slot, len(lane.tokens) + place)
            for lane, slots in paths.items()
            for place, slot in enumerate(slots)
            if slot != place
        ]
        for start in range(0, len(moves), self._span):
            some = moves[start : start + self._span]
            buffers["moves"].host[: len(some)] = some
            buffers["live_moves"].host[0] = len(some)
            yield


class PortableFeed:
    """For stock operators, which write a whole width of slots to every sequence's cache.

    Padding lands past a sequence's own rows, where nothing is kept; an absent sequence takes it in its last slots.
    """

    def __init__(self, lanes: list[Lane], context: int, span: int, window: int) -> None:
        self._lanes, self._span = lanes, span
        self.sizes = {"capacity": portable_capacity(context, span)}
        self._parked = self.sizes["capacity"] - span
        self._window = window

    def write_rows(self, buffers: Buffers, rows: Sequence[Row], width: int) -> None:
        order, starts, places = (buffers[name].host for name in ("order", "starts", "places"))
        mask = buffers["mask" if "mask" in buffers else "window_mask"].host
        order[:width], starts[:], places[:width], mask[:width] = 0, self._parked, 0, False
        counts = [0] * len(self._lanes)
        for at, (lane, slot, _) in enumerate(rows):
            length, earlier = len(lane.tokens), counts[lane.index]
            if not earlier:  # a lane's rows take consecutive slots
                starts[lane.index] = length + slot
            order[earlier, lane.index], places[at] = at, earlier * len(counts) + lane.index
            mask[at, :length], mask[at, length : length + self._span] = True, lane.masks[slot]
            counts[lane.index] += 1
        if "window_mask" in buffers:
            (windowed := buffers["window_mask"].host)[:width] = mask[:width]
            for row in windowed[: len(rows)]:
                row[row.nonzero()[0][: -self._window]] = False

    def stretches(self, cache: Buffer, lane: Lane, start: int, end: int) -> tuple[list[int], int]:
        _, heads, capacity, size = cache.shape
        slot = size * cache.host_dtype.itemsize
        return [((lane.index * heads + head) * capacity + start) * slot for head in range(heads)], (end - start) * slot

    def write_commits(self, buffers: Buffers, paths: Paths) -> Iterator[None]:
        sources, starts = buffers["sources"].host, buffers["starts"].host
        for lane, slots in paths.items():
            if moved := [len(lane.tokens) + slot for place, slot in enumerate(slots) if slot != place]:
                sources[:], starts[:] = 0, self._parked
                sources[: len(moved)], starts[lane.index] = moved, len(lane.tokens) + len(slots) - len(moved)
                yield
