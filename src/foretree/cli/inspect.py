"""List a bundle's graphs, shapes and memory."""

import argparse
import json
import re
from typing import Any

from foretree.cli.tables import print_table
from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.bundle.manifest import Lowering, Manifest, Tensor
from foretree.runtime.cache.kv_cache import bytes_per_sequence
from foretree.runtime.checks import path_of, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help="a bundle's folder")
    parser.add_argument("--context", type=int, metavar="N", help="for the memory figures (default: the bundle's)")
    parser.add_argument("--verify", action="store_true", help="check the hash of every file, and the manifest's")
    parser.add_argument("--json", action="store_true", help="print the manifest and the memory figures as JSON")


def run(args: argparse.Namespace) -> None:
    bundle = Bundle(path_of("bundle", args.bundle), verify=args.verify)
    manifest, most = bundle.manifest, bundle.manifest.target.context
    context = most if args.context is None else whole_number("context (for this bundle)", args.context, 1, most)
    memory = {name: _memory(manifest, lowering, context) for name, lowering in manifest.lowerings.items()}
    if args.json:
        print(json.dumps(manifest.model_dump(by_alias=True, exclude_unset=True) | {"memory": memory}, indent=1))
        return
    print(f"format {manifest.format}, from {manifest.written_by}: {manifest.quant} for {', '.join(manifest.backends)}")
    for role, spec in ("target", manifest.target), ("draft", manifest.draft):
        if spec is manifest.draft and spec and spec.is_self:
            verdict = "" if spec.pays else ", which does not pay, so auto leaves it off"
            print(f"draft: the target itself ({spec.kind}){verdict}")
        elif spec:
            print(
                f"{role}: {spec.source} ({spec.architecture}, {spec.parameters / 1e6:,.0f}M parameters, "
                f"layers {spec.layers}, vocabulary {spec.vocabulary}, context {spec.context})"
            )
    if manifest.revisions:
        print(f"hub commits: {', '.join(f'{role} {commit}' for role, commit in manifest.revisions.items())}")
    print(f"buckets: {', '.join(map(str, manifest.buckets))}; warm tables: {'yes' if manifest.drafter_state else 'no'}")
    for name, lowering in manifest.lowerings.items():
        print(f"\n{name} graphs" + (f", in {lowering.precision}" if lowering.precision else ""))
        lines = []
        for title, graph in lowering.graphs.items():
            ports = [
                [side, *port] for side, own in (("in", graph.inputs), ("out", graph.outputs)) for port in _ports(own)
            ]
            lines += [["" if at else title, *port] for at, port in enumerate(ports)]
        print_table(lines, left=5)
        own = memory[name]
        print(
            f"memory: weights {own['weights'] / 1e6:,.1f} MB, and for each sequence a KV cache of "
            f"{own['cache'] / 1e6:,.1f} MB at a context of {context}"
        )
    if args.verify:
        print(f"\nAll {len(manifest.files)} files match their hashes.")
        if not bundle.has_checksum:
            print("Its manifest has no checksum, so only the offsets of its weights could be checked.")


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
