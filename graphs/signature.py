"""The form in which a graph is handed to the tracer, and the sizes that all graphs share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The row counts that a pass is frozen at. The widest is the prefill chunk.
WIDTHS = (1, 4, 8, 16, 32, 128)
SPAN = WIDTHS[-1]  # slots past a sequence's length that a mask covers
MAX_PICKS = 32  # rows of one pass that can want logits, and so the size of the largest tree
VOCABULARY_BLOCK = 32  # tokens whose logits a trimmed head computes or skips together
UPDATED = ".updated"  # an output named for an input and this is the same buffer


class Port(NamedTuple):
    """An input. An axis given by name stays symbolic in the trace, and is fixed when the bundle is loaded."""

    dtype: torch.dtype
    shape: tuple[int | str, ...]


@dataclass(frozen=True, eq=False)
class Signature:
    inputs: dict[str, Port]
    outputs: list[str]
    compute: Callable[[dict[str, Tensor]], Sequence[Tensor]]
    model: nn.Module | None = None  # holds the weights that `compute` uses


def integers(*shape: int | str) -> Port:
    return Port(torch.int32, shape)
