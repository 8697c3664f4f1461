"""A graph with no cache, frozen at each count of picked rows."""

import bisect
from collections.abc import Mapping

from foretree.runtime.engines.base import Buffer, Engine, allocate_for


class FrozenGraph:
    def __init__(self, engine: Engine, name: str, sizes: Mapping[str, int], given: Mapping[str, Buffer]) -> None:
        manifest = engine.bundle.manifest
        self._widths = sorted({min(width, manifest.max_picks) for width in manifest.widths})
        frozen = [{**sizes, "picked": width} for width in self._widths]
        self.buffers: Mapping[str, Buffer] = allocate_for(engine, name, frozen[-1], given)
        self._graphs = [engine.bind(name, own, self.buffers) for own in frozen]

    def run(self, rows: int, *outputs: str) -> list[list]:  # type: ignore[type-arg]
        if "live_picks" in self.buffers:
            self.buffers["live_picks"].host[0] = rows
        self._graphs[bisect.bisect_left(self._widths, rows)]()
        return [self.buffers[name].host[:rows].tolist() for name in outputs]
