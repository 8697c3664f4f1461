"""Describe a bundle: its model, size, memory and abilities, and how it would run here."""

import argparse
import json
import re
from collections.abc import Iterator
from typing import Any

from foretree.cli.loading import add_bundle_arguments, find_bundle
from foretree.cli.tables import print_table
from foretree.runtime.bundle.archives import read_archive
from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.bundle.manifest import (
    LOWERINGS,
    MANIFEST,
    TEXT_TABLES,
    TOKENIZER,
    Lowering,
    Manifest,
    ModelSpec,
    Tensor,
)
from foretree.runtime.cache.kv_cache import bytes_per_sequence
from foretree.runtime.chat.template import describe_template
from foretree.runtime.checks import whole_number
from foretree.runtime.engines.cores import default_threads
from foretree.runtime.engines.cpu import instruction_set
from foretree.runtime.errors import ForetreeError
from foretree.runtime.system import cpu_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_arguments(parser)
    parser.add_argument("--context", type=int, metavar="N", help="for the memory figures (default: the bundle's)")
    parser.add_argument("--ports", action="store_true", help="also list the buckets, and each graph's ports")
    parser.add_argument("--verify", action="store_true", help="check the hash of every file, and the manifest's")
    parser.add_argument("--json", action="store_true", help="print the manifest and the memory figures as JSON")


def run(args: argparse.Namespace) -> None:
    bundle = Bundle(find_bundle(args), verify=args.verify)
    manifest, most = bundle.manifest, bundle.manifest.target.context
    context = most if args.context is None else whole_number("context (for this bundle)", args.context, 1, most)
    memory = {name: _memory(manifest, lowering, context) for name, lowering in manifest.lowerings.items()}
    if args.json:
        print(json.dumps(manifest.model_dump(by_alias=True, exclude_unset=True) | {"memory": memory}, indent=1))
        return
    for label, fact in _summary(bundle, memory):
        print(f"{label + ':':<12} {fact}")
    if args.ports:
        _print_graphs(manifest)
    if args.verify:
        print(f"\nAll {len(manifest.files)} files match their hashes.")
        if not bundle.has_checksum:
            print("Its manifest has no checksum, so only the offsets of its weights could be checked.")


def _summary(bundle: Bundle, memory: dict[str, dict[str, Any]]) -> Iterator[tuple[str, str]]:
    manifest, draft = bundle.manifest, bundle.manifest.draft
    yield "model", _model(manifest.target)
    if manifest.lossy:
        yield "lossy", f"{manifest.lossy}: layers were left out at export, so its text is not the checkpoint's"
    if encoder := manifest.target.encoder:
        yield "encoder", f"of {encoder.reads}, with {manifest.target.encoder_parameters / 1e6:,.0f}M of the parameters"
    if draft and draft.is_self:
        verdict = "" if draft.pays else ", which does not pay, so auto leaves it off"
        yield "draft", f"the target itself ({draft.kind}){verdict}"
    else:
        yield "draft", _model(draft) if draft else "no model or head; only the drafters that need no weights"
    size = sum(file.size for file in manifest.files.values()) + (bundle.folder / MANIFEST).stat().st_size
    yield "size", f"{_megabytes(size)} on disk, " + ("not quantized" if manifest.quant == "none" else manifest.quant)
    for name, own in memory.items():
        users = ", ".join(backend for backend in manifest.backends if LOWERINGS[backend] == name)
        where = f"on {users or name}, " if len(memory) > 1 else ""
        cache = f"{_megabytes(own['cache'])} of cache for each sequence of {own['context']:,} tokens"
        yield "memory", f"{where}{_megabytes(own['weights'])} of weights, and {cache}"
    yield "sampling", _sampling(manifest.text.defaults)
    if abilities := describe_template(manifest.text, (bundle.folder / TOKENIZER).read_text("utf-8")):
        yield from (("tools", abilities.tools), ("reasoning", abilities.reasoning))
    else:
        yield "tools", "none: the model has no chat template, so it only continues text"
    yield "native", native_support(bundle)
    threads = default_threads()
    yield "this CPU", f"{cpu_name()}, {threads} thread{'s' * (threads > 1)}"
    yield "kernels", _kernels(manifest)
    if manifest.revisions:
        yield "hub commits", ", ".join(f"{role} {commit}" for role, commit in manifest.revisions.items())
    origin = f"format {manifest.format}, from {manifest.written_by}, for {', '.join(manifest.backends)}"
    yield "bundle", f"{bundle.folder} ({origin}, {'with' if manifest.drafter_state else 'no'} warm tables)"


def native_support(bundle: Bundle) -> str:
    manifest = bundle.manifest
    if manifest.target.encoder or "cpu" not in manifest.lowerings:
        return "cannot run it: " + ("it has an encoder" if manifest.target.encoder else "it was not exported for cpu")
    if TEXT_TABLES not in manifest.files:
        return "runs it after `foretree upgrade`"
    with read_archive(bundle.folder / TEXT_TABLES, "text tables", manifest.files[TOKENIZER].sha256) as arrays:
        description = json.loads(arrays["description"].tobytes())
        if lack := description.get("tokenizer_lacks"):
            return f"cannot run it: it lacks {lack}"
        return f"runs it, but not its chats: it lacks {lack}" if (lack := description.get("chat_lacks")) else "runs it"


def _model(spec: ModelSpec) -> str:
    return (
        f"{spec.source} ({spec.architecture}, {spec.parameters / 1e6:,.0f}M parameters, "
        f"layers {spec.layers}, vocabulary {spec.vocabulary}, context {spec.context})"
    )


def _sampling(defaults: dict[str, int | float]) -> str:
    settings = [f"{name} {value:g}" for name, value in defaults.items()]
    return ", ".join(settings if defaults.get("temperature") else ["greedy", *settings])


def _kernels(manifest: Manifest) -> str:
    try:
        name = instruction_set()
    except ForetreeError as error:
        return f"none: {error}"
    return name if "cpu" in manifest.lowerings else f"{name}, unused: the bundle was not exported for cpu"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _print_graphs(manifest: Manifest) -> None:
    print(f"\nbuckets: {', '.join(map(str, manifest.buckets))}")
    for name, lowering in manifest.lowerings.items():
        print(f"\n{name} graphs" + (f", in {lowering.precision}" if lowering.precision else ""))
        lines = []
        for title, graph in lowering.graphs.items():
            ports = [
                [side, *port] for side, own in (("in", graph.inputs), ("out", graph.outputs)) for port in _ports(own)
            ]
            lines += [["" if at else title, *port] for at, port in enumerate(ports)]
        print_table(lines, left=5)


def _ports(tensors: dict[str, Tensor]) -> list[list[str]]:
    """The layers' caches are listed as one."""
    alike = {re.sub(r"^cache\.\d+", "cache.N", name): tensor for name, tensor in tensors.items()}
    return [[name, tensor.dtype, f"[{', '.join(map(str, tensor.shape))}]"] for name, tensor in alike.items()]


def _memory(manifest: Manifest, lowering: Lowering, context: int) -> dict[str, Any]:
    cache = 0
    for role, spec in ("target", manifest.target), ("draft", manifest.draft):
        if spec and f"{role}_commit" in lowering.graphs:
            portable = lowering.precision is not None
            cache += bytes_per_sequence(lowering.graphs[role], portable, min(context, spec.context), manifest.max_rows)
    files = {graph.weights.file for graph in lowering.graphs.values() if graph.weights}
    weights = sum(manifest.files[name].size for name in files)
    return {"weights": weights, "cache": cache, "context": context}
