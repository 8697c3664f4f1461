"""The form in which a graph is handed to the tracer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn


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
    least_bits: int = 4  # of those


def integers(*shape: int | str) -> Port:
    return Port(torch.int32, shape)
