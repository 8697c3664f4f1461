"""A graph that writes no cache, bound at each bucket of picked rows. All its rows are picked."""

import bisect
from collections.abc import Mapping
from typing import Any

from foretree.runtime.engines.base import Buffers, Engine, allocate_for


class BucketedGraph:
    def __init__(self, engine: Engine, name: str, sizes: Mapping[str, int], given: Buffers) -> None:
        manifest = engine.bundle.manifest
        self._buckets = sorted({min(rows, manifest.max_picks) for rows in manifest.buckets})
        shapes = [{**sizes, "rows": rows, "picked": rows} for rows in self._buckets]
        self.buffers: Buffers = allocate_for(engine, name, shapes[-1], given)
        self._graphs = [engine.bind(name, shape, self.buffers) for shape in shapes]

    def bucket_for(self, rows: int) -> int:
        return self._buckets[bisect.bisect_left(self._buckets, rows)]

    def run(self, rows: int, *outputs: str) -> list[list[Any]]:
        """Returns the leading rows of these outputs."""
        if "live_picks" in self.buffers:
            self.buffers["live_picks"].host[0] = rows
        self._graphs[bisect.bisect_left(self._buckets, rows)]()
        return [self.buffers[name].host[:rows].tolist() for name in outputs]
