"""The graphs over a model and its KV cache: target, draft and commit."""

import torch
from torch import Tensor

from foretree.graphs.choosing import RANKS, choice_ports, rank
from foretree.graphs.signature import SPAN, UPDATED, VOCABULARY_BLOCK, Port, Signature, integers
from foretree.models.base import CausalModel, Dimensions, Rows
from foretree.models.operators import node

ROW_PORTS = {
    "tokens": integers("rows"),
    "positions": integers("rows"),
    "slots": integers("rows"),
    "sequences": integers("rows"),
    "lengths": integers("sequences"),
    "mask": Port(torch.bool, ("rows", SPAN)),
    "live": integers(1),
    "picks": integers("picked"),
    "live_picks": integers(1),
}


def cache_ports(sizes: Dimensions) -> dict[str, Port]:
    port = Port(torch.float32, (2, "sequences", sizes.key_heads, "capacity", sizes.head_size))
    return {f"cache.{layer}": port for layer in range(sizes.layers)}


def target_graph(model: CausalModel) -> Signature:
    """Rows in; logits for the picked rows out."""
    caches = cache_ports(model.dimensions)

    def compute(inputs: dict[str, Tensor]) -> list[Tensor]:
        rows = Rows(*(inputs[name] for name in Rows._fields))
        logits, updated = model(rows, [inputs[name] for name in caches], inputs.get("wanted"))
        return [logits, *updated]

    return Signature(ROW_PORTS | caches, ["logits", *(name + UPDATED for name in caches)], compute, model)


def draft_graph(model: CausalModel, noise_width: int) -> Signature:
    """As the target, and also each picked row's best tokens under the target's noise, with their chances."""
    target = target_graph(model)

    def compute(inputs: dict[str, Tensor]) -> list[Tensor]:
        outputs = target.compute(inputs)
        return [*rank(outputs[0], inputs, RANKS), *outputs]

    blocks = -(-model.dimensions.vocabulary // VOCABULARY_BLOCK)
    inputs = target.inputs | choice_ports(noise_width) | {"wanted": Port(torch.bool, (blocks,))}
    return Signature(inputs, ["guesses", "chances", *target.outputs], compute, model)


def commit_graph(sizes: Dimensions) -> Signature:
    """Moves an accepted path's keys and values into place. A move is (sequence, from, to)."""
    caches = cache_ports(sizes)

    def compute(inputs: dict[str, Tensor]) -> list[Tensor]:
        return [
            node("Commit", [cache, inputs["moves"], inputs["live_moves"]], [(cache.dtype, cache.shape)])[0]
            for cache in map(inputs.__getitem__, caches)
        ]

    inputs = {"moves": integers(SPAN, 3), "live_moves": integers(1)} | caches
    return Signature(inputs, [name + UPDATED for name in caches], compute)
