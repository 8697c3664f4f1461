"""Which back ends to try for a bundle."""

from collections.abc import Callable

from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.bundle.manifest import LOWERINGS, Manifest, cuda_lacks
from foretree.runtime.engines.base import Engine
from foretree.runtime.engines.cpu import CpuEngine
from foretree.runtime.engines.gpu.cuda import CudaEngine
from foretree.runtime.engines.gpu.tensorrt import TensorRtEngine
from foretree.runtime.engines.stock import StockEngine
from foretree.runtime.errors import ForetreeError

# Best first.
ENGINES: dict[str, Callable[[Bundle, int], Engine]] = {
    "tensorrt": TensorRtEngine,
    "cuda": CudaEngine,
    "cpu": CpuEngine,
    "onnx": StockEngine,
}


def candidates(manifest: Manifest) -> list[str]:
    """What "auto" tries: the back ends that the export named, and the lesser ones that run the same graphs."""
    names = list(ENGINES)
    best = min(map(names.index, manifest.backends))
    return [name for name in names[best:] if LOWERINGS[name] in manifest.lowerings]


def open_engine(name: str, bundle: Bundle, threads: int) -> Engine:
    manifest = bundle.manifest
    if (lowering := manifest.lowerings.get(LOWERINGS[name])) is None:
        raise ForetreeError(f"the bundle holds no graphs for it: export again with --backend {name}")
    if name == "cuda" and (lack := cuda_lacks(manifest.quant, lowering.precision)):
        raise ForetreeError(lack)
    return ENGINES[name](bundle, threads)
