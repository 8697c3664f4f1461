"""PEFT trains a layer's experts as two stacks. A checkpoint may name those otherwise, or store each expert apart."""

import dataclasses
import itertools
from collections.abc import Container

from torch import Tensor

from foretree.export.checkpoint.lora.adapter import STACKS, Change, Slice

GRANITE = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
# An expert's own matrices that make up its rows of a stack, as most families name them and as LFM2 does.
PARTS = {"gate_up_proj": [["gate_proj", "up_proj"], ["w1", "w3"]], "down_proj": [["down_proj"], ["w2"]]}


def as_stored(name: str, change: Change, stored: Container[str]) -> dict[str, Change]:
    """The change to the trained model's parameter `name`, as changes to the stored tensors that it was loaded from."""
    if name in stored:
        return {name: change}
    for ending, theirs in GRANITE.items():
        if name.endswith(ending) and (renamed := name.removesuffix(ending) + theirs) in stored:
            return {renamed: change}
    module, _, stack = name.rpartition(".")
    if stack in STACKS and change.tensors.keys() <= {"A", "B"}:
        for parts in PARTS[stack]:
            if count := next(at for at in itertools.count() if f"{module}.{at}.{parts[0]}.weight" not in stored):
                return {
                    f"{module}.{expert}.{part}.weight": dataclasses.replace(
                        change, slice=Slice(expert, count, at, len(parts))
                    )
                    for expert in range(count)
                    for at, part in enumerate(parts)
                }
    return {name: change}


def stacked_shape(shape: tuple[int, ...], change: Change) -> tuple[int, ...]:
    """Of what was trained, from that of a stored tensor."""
    if change.slice is None:
        return shape
    return change.slice.experts, change.slice.parts * shape[0], *shape[1:]


def factors_of(b: Tensor, a: Tensor, rank: int, own: Slice | None) -> tuple[Tensor, Tensor]:
    """[experts, outputs, rank] and [experts, rank, inputs], or a slice of them. Only B interleaves the experts."""
    b, a = b.unflatten(1, (rank, -1)).permute(2, 0, 1), a.unflatten(0, (-1, rank))
    return (b, a) if own is None else (b[own.expert].chunk(own.parts)[own.part], a[own.expert])
