"""Writes a bundle's graphs, weights, tokenizer and manifest into a folder."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import Tensor

from foretree.export.calibrate import calibrate
from foretree.export.drafts import Draft
from foretree.export.graph_files import save_graph
from foretree.export.lower_cpu import lower_to_cpu
from foretree.export.lower_portable import lower_to_portable
from foretree.export.portable_weights import PRECISIONS
from foretree.export.progress import bar
from foretree.export.quantize import BITS
from foretree.export.source import Source
from foretree.export.text import read_text_settings
from foretree.export.trace import trace
from foretree.export.vocabularies import share_a_vocabulary, write_bridge, write_reduced_vocabulary
from foretree.export.weights import WeightFile, WeightSource
from foretree.graphs.choosing import top_graph, verify_graph
from foretree.graphs.decoding import commit_graph, draft_graph, target_graph
from foretree.graphs.heads import head_graphs
from foretree.graphs.signature import MAX_PICKS, WIDTHS, Signature
from foretree.runtime.checks import choice, list_of
from foretree.runtime.errors import ForetreeError
from foretree.runtime.manifest import LOWERINGS, MANIFEST, TOKENIZER, File, Graph, Manifest, cuda_lacks

FP16_ROOM = 55000  # a little under fp16's largest number, since other texts reach a little further
BRIDGE = "bridge.npz"


@dataclass(frozen=True)
class Form:
    """What a model is exported as."""

    quant: str
    backends: list[str]
    precisions: dict[str, str | None]  # of each lowering that the back ends need

    @classmethod
    def parse(cls, quant: str, backend: object, precision: str | None) -> "Form":
        choice("quant", quant, BITS)
        named = backend.split(",") if isinstance(backend, str) else list_of("backend", backend, "names")
        backends = list(dict.fromkeys(choice("backend", name, LOWERINGS) for name in named or [""]))
        if precision is not None:
            choice("precision", precision, PRECISIONS)
            if backends == ["cpu"]:
                raise ForetreeError("precision is for the back ends cuda, tensorrt and onnx; cpu computes in fp32")
        if "cuda" in backends and (lack := cuda_lacks(quant, precision)):
            raise ForetreeError(lack)
        return cls(
            quant, backends, {LOWERINGS[name]: None if name == "cpu" else precision or "fp16" for name in backends}
        )


def write_bundle(folder: Path, target: Source, draft: Draft | None, form: Form, progress: bool) -> Manifest:
    text, size = read_text_settings(target.checkpoint, target.tokenizer), target.sizes.vocabulary
    own = {"target": target_graph(target.model, target.head), "target_commit": commit_graph(target.sizes)}
    own |= {"verify": verify_graph(size), "top": top_graph(size)}
    own |= head_graphs(target.model, target.head) if target.head else {}
    roles = {"target": (target, own)}
    if draft and draft.facts.is_self:
        own["draft"] = draft_graph(target.model, size, skipping=True)
    elif draft and (other := draft.model):
        if not share_a_vocabulary(target.tokenizer, other.tokenizer):
            if draft.facts.kind == "pard":
                raise ForetreeError(f"{other.checkpoint.source} was made for a target with another tokenizer")
            end = min([*text.end_tokens, size - 1])
            write_bridge(folder / BRIDGE, target.tokenizer, size, other.tokenizer, other.sizes.vocabulary, end)
            size = other.sizes.vocabulary
        roles["draft"] = other, {"draft": draft_graph(other.model, size), "draft_commit": commit_graph(other.sizes)}
    elif draft and draft.to_target is not None:
        write_reduced_vocabulary(folder / BRIDGE, draft.to_target)
    for source, _ in roles.values():
        source.parameters  # noqa: B018 (a damaged draft fails before the target's long export)

    graphs: dict[str, dict[str, Graph]] = {lowering: {} for lowering in form.precisions}
    for role, (source, signatures) in roles.items():
        _write_graphs(folder, role, source, signatures, form, graphs, progress)
    (folder / TOKENIZER).write_text(target.tokenizer.to_str(), "utf-8")
    return write_manifest(
        folder,
        {
            "written_by": f"foretree {metadata.version('foretree')}",
            "quant": form.quant,
            "widths": WIDTHS,
            "max_picks": MAX_PICKS,
            "target": target.facts,
            "draft": draft and draft.facts,
            "bridge": BRIDGE if (folder / BRIDGE).exists() else None,
            "text": text,
            "backends": form.backends,
            "lowerings": {name: {"precision": form.precisions[name], "graphs": own} for name, own in graphs.items()},
        },
    )


def write_manifest(folder: Path, fields: dict[str, Any]) -> Manifest:
    """Lists the files that the fields do not list yet."""
    files = dict(fields.get("files", {}))
    for path in sorted(folder.rglob("*")):
        if path.is_file() and (name := path.relative_to(folder).as_posix()) not in [MANIFEST, *files]:
            files[name] = File.of(path)
    manifest = Manifest.model_validate(fields | {"files": files})
    (folder / MANIFEST).write_text(manifest.model_dump_json(), "utf-8")
    return manifest


def _write_graphs(
    folder: Path,
    role: str,
    source: Source,
    signatures: dict[str, Signature],
    form: Form,
    graphs: dict[str, dict[str, Graph]],
    progress: bool,
) -> None:
    """Traces each graph once, and lowers it for every back end. They share one file of weights."""
    traces = {}
    with bar(f"tracing {role}", len(signatures), progress) as shown:
        for name, signature in signatures.items():
            traces[name] = trace(signature)
            shown.update()
    total = sum(parameter.numel() for parameter in source.model.parameters() if parameter.ndim == 2)

    def advance(count: int) -> None:
        shown.update(min(count, total - shown.n))

    energies: dict[str, Tensor] = {}
    if form.quant != "none" or "fp16" in form.precisions.values():
        with bar(f"calibrating {role}", total, progress) as shown:
            energies, peak = calibrate(source, advance)
            advance(total)  # an untied embedding has no inputs to measure
        if "fp16" in form.precisions.values() and peak > FP16_ROOM:
            raise ForetreeError(
                f"{source.checkpoint.source} reaches values of {peak:.3g}, too large for fp16: "
                "export with --precision bf16 or fp32"
            )
    weights = WeightSource(source.parameters, energies, advance)
    for lowering, precision in form.precisions.items():
        (folder / lowering).mkdir(exist_ok=True)
        file = WeightFile(folder / lowering / f"{role}.weights")
        with bar(f"{lowering} {role}", total, progress) as shown:
            if precision:
                models = lower_to_portable(traces, weights, file, form.quant, precision)
            else:
                models = lower_to_cpu(traces, weights, file, form.quant)
        for name, model in models.items():
            graphs[lowering][name] = save_graph(folder, name, model, file, bool(precision), source.sizes.context)
