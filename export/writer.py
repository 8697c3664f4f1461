"""Writes a bundle's graphs, weights, tokenizer and manifest into a folder."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from foretree.export.checkpoint.drafts import Draft
from foretree.export.checkpoint.pictures import read_picture_settings
from foretree.export.checkpoint.source import SourceModel
from foretree.export.checkpoint.speech import read_speech_settings
from foretree.export.checkpoint.text import read_text_settings
from foretree.export.checkpoint.vocabularies import share_a_vocabulary, write_reduced_vocabulary, write_vocabulary_map
from foretree.export.lowering.cpu import lower_to_cpu
from foretree.export.lowering.features import features_of
from foretree.export.lowering.graph_files import save_graph
from foretree.export.lowering.portable import lower_to_portable
from foretree.export.lowering.trace import Trace, trace
from foretree.export.lowering.variants import variants_of
from foretree.export.lowering.weights import WeightFile, WeightSource
from foretree.export.options import ExportOptions
from foretree.export.progress import bar
from foretree.export.quantize.calibrate import built_in_text, calibrate
from foretree.export.quantize.sequential import round_model
from foretree.export.text_tables.archive import write_text_tables
from foretree.export.tuning.own_text import TEXT_TOKENS, can_write, write_own_texts
from foretree.graphs.choosing import top_graph, verify_graph
from foretree.graphs.decoding import cache_graphs, draft_graph, target_graph
from foretree.graphs.encoding import encoding_graphs
from foretree.graphs.heads import head_graphs
from foretree.graphs.signature import Signature
from foretree.runtime.bundle.constants import BUCKETS, MAX_PICKS
from foretree.runtime.bundle.manifest import (
    CHECKSUM,
    DRAFT_FEATURES,
    FORMAT,
    INT8_CACHE,
    LOSSY,
    MANIFEST,
    NAMED_TEMPLATES,
    TOKENIZER,
    File,
    Graph,
    Manifest,
    Text,
    checksum_of,
)
from foretree.runtime.bundle.pictures import Pictures
from foretree.runtime.bundle.speech import Speech
from foretree.runtime.errors import ForetreeError
from foretree.version import __version__

FP16_ROOM = 55000  # a little under fp16's largest number, since other texts reach a little further
VOCABULARY_MAP = "bridge.npz"

Graphs = dict[str, dict[str, Graph]]  # by lowering, and by name


class _Settings(NamedTuple):
    """How the target's input is made. They are read first, so that a fault in them shows at once."""

    text: Text
    speech: Speech | None
    pictures: Pictures | None

    @classmethod
    def read(cls, target: SourceModel) -> "_Settings":
        given = target.checkpoint, target.tokenizer
        return cls(
            read_text_settings(*given),
            read_speech_settings(*given) if target.reads == "sound" else None,
            read_picture_settings(*given) if target.reads == "pictures" else None,
        )


def write_bundle(
    folder: Path, target: SourceModel, draft: Draft | None, options: ExportOptions, progress: bool
) -> Manifest:
    settings, size = _Settings.read(target), target.sizes.vocabulary
    own = {"target": target_graph(target.model, target.head)} | cache_graphs("target", target.sizes)
    own |= {"verify": verify_graph(size), "top": top_graph(size)} | encoding_graphs("target", target.model)
    own |= head_graphs(target.model, target.head) if target.head else {}
    roles = {"target": (target, own)}
    if draft and draft.spec.is_self:
        own["draft"] = draft_graph(target.model, size, skipping=True)
    elif draft and (other := draft.model):
        if not share_a_vocabulary(target.tokenizer, other.tokenizer):
            if draft.spec.kind == "pard":
                raise ForetreeError(f"{other.checkpoint.source} was made for a target with another tokenizer")
            end = min([*settings.text.end_tokens, size - 1])
            write_vocabulary_map(
                folder / VOCABULARY_MAP, target.tokenizer, size, other.tokenizer, other.sizes.vocabulary, end
            )
            size = other.sizes.vocabulary
        graphs = {"draft": draft_graph(other.model, size)} | cache_graphs("draft", other.sizes)
        roles["draft"] = other, graphs | encoding_graphs("draft", other.model, not draft.shares_encoder)
    elif draft and draft.to_target is not None:
        write_reduced_vocabulary(folder / VOCABULARY_MAP, draft.to_target)

    writer = _GraphWriter(folder, target, settings, options, progress)
    for role, (source, signatures) in roles.items():
        writer.write(role, source, signatures)
    if "cpu" in writer.graphs and not target.reads:
        write_text_tables(folder, target.tokenizer.to_str(), settings.text)
    return _finish(folder, target, draft, settings, options, writer.graphs, writer.features)


def _finish(
    folder: Path,
    target: SourceModel,
    draft: Draft | None,
    settings: _Settings,
    options: ExportOptions,
    graphs: Graphs,
    features: set[str],
) -> Manifest:
    (folder / TOKENIZER).write_bytes(target.tokenizer.to_str().encode())
    requires = [NAMED_TEMPLATES] * bool(settings.text.named_templates) + [INT8_CACHE] * (options.kv_cache == "int8")
    requires += [draft.spec.kind] if draft and draft.spec.kind in DRAFT_FEATURES else []
    requires += sorted(features) + [LOSSY] * bool(target.lossy)
    revisions = {"target": target.checkpoint.revision, "draft": draft and draft.revision}
    return write_manifest(
        folder,
        {
            "format": FORMAT if requires else 1,  # so that release 0.1 still reads all that it can run
            "requires": requires,
            "revisions": {role: commit for role, commit in revisions.items() if commit},
            "written_by": f"foretree {__version__}",
            "quant": options.quant,
            "lossy": target.lossy,
            "buckets": BUCKETS,
            "max_picks": MAX_PICKS,
            "target": target.spec,
            "draft": draft and draft.spec,
            "vocabulary_map": VOCABULARY_MAP if (folder / VOCABULARY_MAP).exists() else None,
            "text": settings.text,
            "speech": settings.speech,
            "pictures": settings.pictures,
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


class _GraphWriter:
    """Traces each graph once, and lowers it for every back end. A role's graphs share one file of weights."""

    def __init__(
        self, folder: Path, target: SourceModel, settings: _Settings, options: ExportOptions, progress: bool
    ) -> None:
        self.graphs: Graphs = {lowering: {} for lowering in options.precisions}
        self.features: set[str] = set()  # that those require of a reader
        self._folder, self._target, self._options, self._progress = folder, target, options, progress
        self._settings = settings
        self._own_texts: list[list[int]] = []  # the target's, which a draft is also to read

    def write(self, role: str, source: SourceModel, signatures: dict[str, Signature]) -> None:
        traces, options = {}, self._options
        with bar(f"tracing {role}", len(signatures), self._progress) as shown:
            for name, signature in signatures.items():
                traces[name] = trace(signature)
                self.features |= features_of(traces[name])
                shown.update()
        weights = WeightSource(source.parameters, self._calibrate(role, source), lambda _: None)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            if effort := options.effort:
                continues = source is self._target and not source.is_encoder_decoder
                if continues and can_write(source.spec["parameters"], source.sizes.context):
                    self._own_texts = self._let_write(Path(scratch, "rough"), traces, weights, effort.tokens)
                with self._weights_bar(f"rounding {role}", source) as advance:
                    positive = any(options.precisions.values())
                    rounded = round_model(source, self._texts_for(source), effort, positive, Path(scratch), advance)
                weights = dataclasses.replace(weights, rounded=rounded)
            for lowering, graphs in self.graphs.items():
                with self._weights_bar(f"{lowering} {role}", source) as advance:
                    shown_weights = dataclasses.replace(weights, advance=advance)
                    graphs |= _lower(self._folder, lowering, role, traces, shown_weights, source, options)

    def _calibrate(self, role: str, source: SourceModel) -> dict[str, Tensor]:
        """For the matrices that go to their nearest levels, and for the range of fp16."""
        options, in_fp16 = self._options, "fp16" in self._options.precisions.values()
        all_get_feedback = options.effort and options.backends == ["cpu"] and not (source.head or source.reads)
        if all_get_feedback or (options.quant == "none" and not in_fp16):
            return {}
        with self._weights_bar(f"calibrating {role}", source) as advance:
            input_mean_squares, peak = calibrate(source, advance)
        if in_fp16 and peak > FP16_ROOM:
            raise ForetreeError(
                f"{source.checkpoint.source} reaches values of {peak:.3g}, too large for fp16: "
                "export with --precision bf16 or fp32"
            )
        return input_mean_squares

    def _let_write(self, folder: Path, traces: dict[str, Trace], weights: WeightSource, tokens: int) -> list[list[int]]:
        """From a roughly rounded bundle, since our kernels write several times as fast as torch."""
        options, target = ExportOptions.parse("int4", "cpu", None), self._target
        with self._weights_bar("rough target", target) as advance:
            rough = dataclasses.replace(weights, advance=advance, rough=True)
            graphs = _lower(folder, "cpu", "target", traces, rough, target, options)
            _finish(folder, target, None, self._settings, options, {"cpu": graphs}, self.features)
        with bar("writing text", tokens, self._progress) as shown:
            return write_own_texts(folder, tokens, shown.update)

    def _texts_for(self, source: SourceModel) -> list[list[int]]:
        texts, theirs, sizes = self._own_texts, self._target.tokenizer, source.sizes
        if texts and source is not self._target and not share_a_vocabulary(theirs, source.tokenizer):
            texts = [source.tokenizer.encode(theirs.decode(text)).ids for text in texts]
        texts = [[token for token in text if token < sizes.vocabulary] for text in texts]
        given, length = built_in_text(source), min(TEXT_TOKENS, sizes.context)
        texts += [given[start : start + length] for start in range(0, len(given), length)]
        return [text[:length] for text in texts if text]

    @contextmanager
    def _weights_bar(self, title: str, source: SourceModel) -> Iterator[Callable[[int], object]]:
        total = sum(parameter.numel() for parameter in source.model.parameters() if parameter.ndim == 2)
        with bar(title, total, self._progress) as shown:
            yield lambda count: shown.update(min(count, total - shown.n))
            shown.update(total - shown.n)  # an untied embedding has no inputs to measure


def _lower(
    bundle: Path,
    lowering: str,
    role: str,
    traces: dict[str, Trace],
    weights: WeightSource,
    source: SourceModel,
    options: ExportOptions,
) -> dict[str, Graph]:
    (bundle / lowering).mkdir(parents=True, exist_ok=True)
    file, context = WeightFile(bundle / lowering / f"{role}.weights"), source.sizes.context
    if precision := options.precisions[lowering]:
        models = lower_to_portable(traces, weights, file, options.quant, precision)
    else:
        models = lower_to_cpu(traces, weights, file, options.quant, options.kv_cache)
        models |= variants_of(models[role], source.model) if role == "target" else {}
    return {name: save_graph(bundle, name, model, file, bool(precision), context) for name, model in models.items()}
