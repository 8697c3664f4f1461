"""List a bundle's graphs, shapes and memory."""

import argparse
import json
import math
import re
from typing import Any

import numpy as np

from foretree.cli.tables import print_table
from foretree.runtime.bundle import Bundle
from foretree.runtime.checks import path_of, whole_number
from foretree.runtime.feeds import CACHE_BLOCK
from foretree.runtime.manifest import UPDATED, Lowering, Manifest, Tensor, portable_capacity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help="a bundle's folder")
    parser.add_argument("--context", type=int, metavar="N", help="for the memory figures (default: the bundle's)")
    parser.add_argument("--verify", action="store_true", help="check the hash of every file")
    parser.add_argument("--json", action="store_true", help="print the manifest and the memory figures as JSON")


def run(args: argparse.Namespace) -> None:
    bundle = Bundle(path_of("bundle", args.bundle), hash_all=args.verify)
    manifest, most = bundle.manifest, bundle.manifest.target.context
    context = most if args.context is None else whole_number("context (for this bundle)", args.context, 1, most)
    memory = {name: _memory(manifest, lowering, context) for name, lowering in manifest.lowerings.items()}
    if args.json:
        print(json.dumps(manifest.model_dump() | {"memory": memory}, indent=1))
        return
    print(f"format {manifest.format}, from {manifest.written_by}: {manifest.quant} for {', '.join(manifest.backends)}")
    for role, facts in ("target", manifest.target), ("draft", manifest.draft):
        if facts is manifest.draft and facts and facts.is_self:
            print(
                f"draft: the target itself ({facts.kind})"
                + ", which does not pay, so auto leaves it off" * (not facts.pays)
            )
        elif facts:
            print(
                f"{role}: {facts.source} ({facts.architecture}, {facts.parameters / 1e6:,.0f}M parameters, "
                f"layers {facts.layers}, vocabulary {facts.vocabulary}, context {facts.context})"
            )
    print(f"widths: {', '.join(map(str, manifest.widths))}; warm tables: {'yes' if manifest.drafter_state else 'no'}")
    for name, lowering in manifest.lowerings.items():
        print(f"\n{name} graphs" + (f", in {lowering.precision}" if lowering.precision else ""))
        lines = []
        for title, graph in lowering.graphs.items():
            ports = [
                [side, *port] for side, own in (("in", graph.inputs), ("out", graph.outputs)) for port in _ports(own)
            ]
            lines += [[title * (at == 0), *port] for at, port in enumerate(ports)]
        print_table(lines, left=5)
        own = memory[name]
        print(
            f"memory: weights {own['weights'] / 1e6:,.1f} MB, and for each sequence a KV cache of "
            f"{own['cache'] / 1e6:,.1f} MB at a context of {context}"
        )
    if args.verify:
        print(f"\nAll {len(manifest.files)} files match their hashes.")


def _ports(tensors: dict[str, Tensor]) -> list[list[str]]:
    """The layers' caches are listed as one."""
    alike = {re.sub(r"^cache\.\d+", "cache.N", name): tensor for name, tensor in tensors.items()}
    return [[name, tensor.dtype, f"[{', '.join(map(str, tensor.shape))}]"] for name, tensor in alike.items()]


def _memory(manifest: Manifest, lowering: Lowering, context: int) -> dict[str, Any]:
    cache, span = 0, max(manifest.widths)
    for role, facts in ("target", manifest.target), ("draft", manifest.draft):
        if facts and f"{role}_commit" in lowering.graphs:
            held = min(context, facts.context)
            sizes = {"blocks": -(-(held + span) // CACHE_BLOCK), "capacity": portable_capacity(held, span)}
            for name, tensor in lowering.graphs[role].outputs.items():
                if name.endswith(UPDATED):
                    count = math.prod(sizes.get(axis, 1) if isinstance(axis, str) else axis for axis in tensor.shape)
                    cache += count * np.dtype(tensor.dtype.replace("bfloat", "float")).itemsize
    if states := lowering.graphs["target"].outputs.get("states"):
        cache += 4 * int(states.shape[1]) * (context + span)
    files = {graph.weights.file for graph in lowering.graphs.values() if graph.weights}
    weights = sum(manifest.files[name].size for name in files)
    return {"weights": weights, "cache": cache, "context": context}
