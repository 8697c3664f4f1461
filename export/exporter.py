"""The export, step by step."""

import dataclasses
import os
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, cast

from torch import Tensor
from tqdm import tqdm

from foretree.export.calibrate import calibrate
from foretree.export.checkpoint import Checkpoint
from foretree.export.destination import require_replaceable, staged
from foretree.export.graph_files import save_graph
from foretree.export.lower_cpu import lower_to_cpu
from foretree.export.lower_portable import lower_to_portable
from foretree.export.portable_weights import PRECISIONS
from foretree.export.quantize import BITS
from foretree.export.text import read_text_settings, read_tokenizer
from foretree.export.trace import trace
from foretree.export.vocabularies import share_a_vocabulary, write_bridge
from foretree.export.warming import default_tokens, warm_tables
from foretree.export.weights import WeightFile, WeightSource
from foretree.graphs.choosing import top_graph, verify_graph
from foretree.graphs.decoding import commit_graph, draft_graph, target_graph
from foretree.graphs.signature import MAX_PICKS, WIDTHS, Signature
from foretree.models import build_model
from foretree.models.settings import UnsupportedModelError
from foretree.runtime.checks import choice, list_of, path_of, whole_number
from foretree.runtime.errors import ForetreeError
from foretree.runtime.manifest import (
    LOWERINGS,
    MANIFEST,
    MAX_CONTEXT,
    TOKENIZER,
    BackendName,
    File,
    Graph,
    Lowering,
    Manifest,
    ModelFacts,
    Precision,
    Quant,
    cuda_lacks,
)
from foretree.runtime.model import load

FP16_ROOM = 55000  # a little under fp16's largest number, since other texts reach a little further
BRIDGE, DRAFTER_STATE = "bridge.npz", "drafters.npz"


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    draft: str | os.PathLike[str] | None = None,
    quant: str = "int4",
    context: int | None = None,
    backend: str | Iterable[str] = "cpu",
    precision: str | None = None,
    warm: int | None = None,
    progress: bool = True,
) -> Path:
    """Export a checkpoint (a hub name or a folder) as a bundle in the folder `output`, and return its path.

    `draft` is a smaller model, best with the same tokenizer. `quant` is "int4", "int8" or "none".
    `context` defaults to what the model declares, up to 8,192 tokens.
    `backend` is "cpu", "cuda", "tensorrt" or "onnx", or several. All but "cpu" share one set of portable graphs,
    which compute in `precision`: "fp16" (the default), "bf16" or "fp32".
    `warm` is how many tokens the model writes to fill the drafters' tables; by default up to 16,384,
    and none beside a small draft model.
    """
    choice("quant", quant, BITS)
    backends, precisions = _backends(backend, precision, quant)
    if context is not None:
        context = whole_number("context", context, 2, MAX_CONTEXT)
    if warm is not None:
        warm = whole_number("warm", warm, 0, 1 << 24)
    try:
        destination = path_of("output", output).resolve()
        require_replaceable(destination)
        target = _Source(model, context, progress)
        if context is not None and context > target.sizes.context:
            raise ForetreeError(
                f"context {context} is more than the {target.sizes.context} tokens that {model} declares"
            )
        tokenizer = target.tokenizer
        text = read_text_settings(target.checkpoint, tokenizer)
        sources = {"target": target}
        if draft is not None:
            sources["draft"] = _Source(draft, target.sizes.context, progress)
        for source in sources.values():
            source.checkpoint.open_weights(source.model)
        bridged = draft is not None and not share_a_vocabulary(tokenizer, sources["draft"].tokenizer)

        with staged(destination) as folder:
            writer = _GraphWriter(folder, quant, precisions, progress)
            for role, source in sources.items():
                writer.write(role, source, _signatures(role, source, (source if bridged else target).sizes.vocabulary))
            if bridged:
                other, size = sources["draft"], target.sizes.vocabulary
                end = min([*text.end_tokens, size - 1])
                write_bridge(folder / BRIDGE, tokenizer, size, other.tokenizer, other.sizes.vocabulary, end)
            (folder / TOKENIZER).write_text(tokenizer.to_str(), "utf-8")
            files = sorted(path for path in folder.rglob("*") if path.is_file())
            manifest = Manifest(
                written_by=f"foretree {metadata.version('foretree')}",
                quant=cast(Quant, quant),
                widths=list(WIDTHS),
                max_picks=MAX_PICKS,
                target=target.facts,
                draft=sources["draft"].facts if draft is not None else None,
                bridge=BRIDGE if bridged else None,
                text=text,
                backends=cast(list[BackendName], backends),
                lowerings={
                    name: Lowering(precision=cast(Precision | None, precisions[name]), graphs=own)
                    for name, own in writer.graphs.items()
                },
                files={path.relative_to(folder).as_posix(): File.of(path) for path in files},
            )
            (folder / MANIFEST).write_text(manifest.model_dump_json(), "utf-8")
            if tokens := default_tokens(manifest) if warm is None else warm:
                _add_warm_tables(folder, manifest, tokens, progress)
    except OSError as error:
        raise ForetreeError(f"cannot export to {output}: {error}") from error
    if "tensorrt" in backends:
        _build_engines(destination, progress)
    return destination


def _backends(backend: object, precision: str | None, quant: str) -> tuple[list[str], dict[str, str | None]]:
    """The back ends' names, and the precision of each lowering that they need."""
    named = backend.split(",") if isinstance(backend, str) else list_of("backend", backend, "names")
    backends = list(dict.fromkeys(choice("backend", name, LOWERINGS) for name in named or [""]))
    if precision is not None:
        choice("precision", precision, PRECISIONS)
        if backends == ["cpu"]:
            raise ForetreeError("precision is for the back ends cuda, tensorrt and onnx; cpu computes in fp32")
    if "cuda" in backends and (lack := cuda_lacks(quant, precision)):
        raise ForetreeError(lack)
    return backends, {LOWERINGS[name]: None if name == "cpu" else precision or "fp16" for name in backends}


def _add_warm_tables(folder: Path, manifest: Manifest, tokens: int, progress: bool) -> None:
    with _bar("warming tables", tokens, progress) as bar:
        warm_tables(folder, manifest, tokens, folder / DRAFTER_STATE, bar.update)
    files = manifest.files | {DRAFTER_STATE: File.of(folder / DRAFTER_STATE)}
    manifest = manifest.model_copy(update={"drafter_state": DRAFTER_STATE, "files": files})
    (folder / MANIFEST).write_text(manifest.model_dump_json(), "utf-8")


def _build_engines(bundle: Path, progress: bool) -> None:
    """Loading puts them in the user's cache."""
    if progress:
        print("Building TensorRT engines, which can take minutes.", file=sys.stderr)
    try:
        load(bundle, backend="tensorrt").close()
    except ForetreeError as error:
        if progress:
            print(f"They will be built at the first load instead ({error}).", file=sys.stderr)


class _Source:
    def __init__(self, name: str | os.PathLike[str], context: int | None, progress: bool) -> None:
        path_of("a model", name)
        self.checkpoint = Checkpoint(name, progress)
        try:
            self.model = build_model(self.checkpoint.config, context)
        except UnsupportedModelError as error:
            raise ForetreeError(f"{self.checkpoint.source}: {error}") from error
        self.sizes = self.model.dimensions
        self.tokenizer = read_tokenizer(self.checkpoint)
        self.facts = ModelFacts(
            source=self.checkpoint.name,
            architecture=self.checkpoint.config["model_type"],
            parameters=sum(parameter.numel() for parameter in self.model.parameters()),
            **dataclasses.asdict(self.sizes),
        )


def _signatures(role: str, source: _Source, vocabulary: int) -> dict[str, Signature]:
    signatures = {f"{role}_commit": commit_graph(source.sizes)}
    if role == "target":
        return signatures | {
            "verify": verify_graph(vocabulary),
            "top": top_graph(vocabulary),
            role: target_graph(source.model),
        }
    return signatures | {role: draft_graph(source.model, vocabulary)}


class _GraphWriter:
    """Traces each graph once, and lowers it for every back end."""

    def __init__(self, folder: Path, quant: str, precisions: dict[str, str | None], progress: bool) -> None:
        self.graphs: dict[str, dict[str, Graph]] = {lowering: {} for lowering in precisions}
        self._folder, self._quant, self._precisions = folder, quant, precisions
        self._progress = progress

    def write(self, role: str, source: _Source, signatures: dict[str, Signature]) -> None:
        traces = {}
        with _bar(f"tracing {role}", len(signatures), self._progress) as bar:
            for name, signature in signatures.items():
                traces[name] = trace(signature)
                bar.update()
        matrix_weights = sum(parameter.numel() for parameter in source.model.parameters() if parameter.ndim == 2)
        energies: dict[str, Tensor] = {}
        if self._quant != "none" or "fp16" in self._precisions.values():
            with _bar(f"calibrating {role}", matrix_weights, self._progress) as bar:
                energies, peak = calibrate(source.model, source.checkpoint, source.tokenizer, bar.update)
                bar.update(matrix_weights - bar.n)  # an untied embedding has no inputs to measure
            if "fp16" in self._precisions.values() and peak > FP16_ROOM:
                raise ForetreeError(
                    f"{source.checkpoint.source} reaches values of {peak:.3g}, too large for fp16: "
                    "export with --precision bf16 or fp32"
                )

        for lowering, precision in self._precisions.items():
            (self._folder / lowering).mkdir(exist_ok=True)
            with _bar(f"{lowering} {role}", matrix_weights, self._progress) as bar:
                weights = WeightSource(
                    source.checkpoint, energies, lambda count: bar.update(min(count, matrix_weights - bar.n))
                )
                for name, traced in traces.items():
                    file = WeightFile(self._folder / lowering / f"{name}.weights")
                    if precision:
                        model = lower_to_portable(traced, weights, file, self._quant, precision)
                    else:
                        model = lower_to_cpu(traced, weights, file, self._quant)
                    self.graphs[lowering][name] = save_graph(
                        self._folder, model, file, bool(precision), source.sizes.context
                    )


def _bar(title: str, total: int, shown: bool) -> "tqdm[Any]":
    layout = "{desc:<20}{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(desc=title, total=total, bar_format=layout, disable=not shown)
