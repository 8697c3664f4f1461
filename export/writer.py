"""Writes a bundle's graphs, weights, tokenizer and manifest into a folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from foretree.export.checkpoint.drafts import Draft
from foretree.export.checkpoint.source import SourceModel
from foretree.export.checkpoint.text import read_text_settings
from foretree.export.checkpoint.vocabularies import share_a_vocabulary, write_reduced_vocabulary, write_vocabulary_map
from foretree.export.lowering.cpu import lower_to_cpu
from foretree.export.lowering.graph_files import save_graph
from foretree.export.lowering.portable import lower_to_portable
from foretree.export.lowering.portable_weights import PRECISIONS
from foretree.export.lowering.trace import trace
from foretree.export.lowering.weights import WeightFile, WeightSource
from foretree.export.progress import bar
from foretree.export.quantize.calibrate import calibrate
from foretree.export.quantize.rounding import BITS
from foretree.graphs.choosing import top_graph, verify_graph
from foretree.graphs.decoding import commit_graph, draft_graph, target_graph
from foretree.graphs.heads import head_graphs
from foretree.graphs.signature import Signature
from foretree.runtime.bundle.constants import BUCKETS, MAX_PICKS
from foretree.runtime.bundle.manifest import (
    CHECKSUM,
    FORMAT,
    LOWERINGS,
    MANIFEST,
    NAMED_TEMPLATES,
    TOKENIZER,
    File,
    Graph,
    Manifest,
    checksum_of,
    cuda_lacks,
)
from foretree.runtime.checks import choice, list_of
from foretree.runtime.errors import ForetreeError
from foretree.version import __version__

FP16_ROOM = 55000  # a little under fp16's largest number, since other texts reach a little further
VOCABULARY_MAP = "bridge.npz"


@dataclass(frozen=True)
class ExportOptions:
    """What a model is exported as."""

    quant: str
    backends: list[str]
    precisions: dict[str, str | None]  # of each lowering that the back ends need

    @classmethod
    def parse(cls, quant: str, backend: object, precision: str | None) -> "ExportOptions":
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


def write_bundle(
    folder: Path, target: SourceModel, draft: Draft | None, options: ExportOptions, progress: bool
) -> Manifest:
    text, size = read_text_settings(target.checkpoint, target.tokenizer), target.sizes.vocabulary
    own = {"target": target_graph(target.model, target.head), "target_commit": commit_graph(target.sizes)}
    own |= {"verify": verify_graph(size), "top": top_graph(size)}
    own |= head_graphs(target.model, target.head) if target.head else {}
    roles = {"target": (target, own)}
    if draft and draft.spec.is_self:
        own["draft"] = draft_graph(target.model, size, skipping=True)
    elif draft and (other := draft.model):
        if not share_a_vocabulary(target.tokenizer, other.tokenizer):
            if draft.spec.kind == "pard":
                raise ForetreeError(f"{other.checkpoint.source} was made for a target with another tokenizer")
            end = min([*text.end_tokens, size - 1])
            write_vocabulary_map(
                folder / VOCABULARY_MAP, target.tokenizer, size, other.tokenizer, other.sizes.vocabulary, end
            )
            size = other.sizes.vocabulary
        roles["draft"] = other, {"draft": draft_graph(other.model, size), "draft_commit": commit_graph(other.sizes)}
    elif draft and draft.to_target is not None:
        write_reduced_vocabulary(folder / VOCABULARY_MAP, draft.to_target)

    graphs: dict[str, dict[str, Graph]] = {lowering: {} for lowering in options.precisions}
    for role, (source, signatures) in roles.items():
        _write_graphs(folder, role, source, signatures, options, graphs, progress)
    (folder / TOKENIZER).write_text(target.tokenizer.to_str(), "utf-8")
    requires = [NAMED_TEMPLATES] if text.named_templates else []
    revisions = {"target": target.checkpoint.revision, "draft": draft and draft.revision}
    return write_manifest(
        folder,
        {
            "format": FORMAT if requires else 1,  # so that release 0.1 still reads all that it can run
            "requires": requires,
            "revisions": {role: commit for role, commit in revisions.items() if commit},
            "written_by": f"foretree {__version__}",
            "quant": options.quant,
            "buckets": BUCKETS,
            "max_picks": MAX_PICKS,
            "target": target.spec,
            "draft": draft and draft.spec,
            "vocabulary_map": VOCABULARY_MAP if (folder / VOCABULARY_MAP).exists() else None,
            "text": text,
            "backends": options.backends,
            "lowerings": {name: {"precision": options.precisions[name], "graphs": own} for name, own in graphs.items()},
        },
    )


def write_manifest(folder: Path, fields: dict[str, Any]) -> Manifest:
    """Lists the files that the fields do not list yet."""
    files = dict(fields.get("files", {}))
    for path in sorted(folder.rglob("*")):
        if path.is_file() and (name := path.relative_to(folder).as_posix()) not in [MANIFEST, *files]:
            files[name] = File.of(path)
    manifest = Manifest.model_validate(fields | {"files": files})
    document = manifest.model_dump(mode="json", by_alias=True)
    (folder / MANIFEST).write_text(json.dumps(document | {CHECKSUM: checksum_of(document)}), "utf-8")
    return manifest


def _write_graphs(
    folder: Path,
    role: str,
    source: SourceModel,
    signatures: dict[str, Signature],
    options: ExportOptions,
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

    input_mean_squares: dict[str, Tensor] = {}
    if options.quant != "none" or "fp16" in options.precisions.values():
        with bar(f"calibrating {role}", total, progress) as shown:
            input_mean_squares, peak = calibrate(source, advance)
            advance(total)  # an untied embedding has no inputs to measure
        if "fp16" in options.precisions.values() and peak > FP16_ROOM:
            raise ForetreeError(
                f"{source.checkpoint.source} reaches values of {peak:.3g}, too large for fp16: "
                "export with --precision bf16 or fp32"
            )
    weights = WeightSource(source.parameters, input_mean_squares, advance)
    for lowering, precision in options.precisions.items():
        (folder / lowering).mkdir(exist_ok=True)
        file = WeightFile(folder / lowering / f"{role}.weights")
        with bar(f"{lowering} {role}", total, progress) as shown:
            if precision:
                models = lower_to_portable(traces, weights, file, options.quant, precision)
            else:
                models = lower_to_cpu(traces, weights, file, options.quant)
        for name, model in models.items():
            graphs[lowering][name] = save_graph(folder, name, model, file, bool(precision), source.sizes.context)
