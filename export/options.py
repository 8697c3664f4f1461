"""What a model is exported as, checked before any work begins."""

from dataclasses import dataclass

from foretree.export.lowering.portable_weights import PRECISIONS
from foretree.export.quantize.efforts import EFFORTS, Effort
from foretree.export.quantize.rounding import BITS
from foretree.runtime.bundle.manifest import LOWERINGS, cuda_lacks
from foretree.runtime.checks import choice, list_of
from foretree.runtime.errors import ForetreeError


@dataclass(frozen=True)
class ExportOptions:
    quant: str
    backends: list[str]
    precisions: dict[str, str | None]  # of each lowering that the back ends need
    kv_cache: str  # the type of our kernels' cache
    effort: Effort | None

    @classmethod
    def parse(
        cls, quant: str, backend: object, precision: str | None, kv_cache: str | None = None, effort: str = "fast"
    ) -> "ExportOptions":
        choice("quant", quant, BITS)
        named = backend.split(",") if isinstance(backend, str) else list_of("backend", backend, "names")
        backends = list(dict.fromkeys(choice("backend", name, LOWERINGS) for name in named or [""]))
        if precision is not None:
            choice("precision", precision, PRECISIONS)
            if backends == ["cpu"]:
                raise ForetreeError("precision is for the back ends cuda, tensorrt and onnx; cpu computes in fp32")
        if "cuda" in backends and (lack := cuda_lacks(quant, precision)):
            raise ForetreeError(lack)
        if kv_cache is not None:
            choice("kv_cache", kv_cache, ["fp16", "int8"])
            if "cpu" not in backends:
                raise ForetreeError("kv_cache is for the back end cpu; the others keep their cache in `precision`")
        if choice("effort", effort, EFFORTS) == "best" and quant != "int4":
            raise ForetreeError(f"effort 'best' is for int4; with quant {quant!r} there is nothing for it to gain")
        precisions = {LOWERINGS[name]: None if name == "cpu" else precision or "fp16" for name in backends}
        kv_cache = kv_cache or ("fp32" if quant == "none" else "fp16")
        work = EFFORTS[effort] if quant == "int4" else None
        if work and backends != ["cpu"]:  # a portable graph has one kind of weights
            work = work._replace(int8_share=0)
        return cls(quant, backends, precisions, kv_cache, work)
