"""Runs a model in torch with only one matrix in memory at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from foretree.export.checkpoint.parameters import Parameters
from foretree.export.quantize.encoded import Attended
from foretree.models.base import Dimensions, Projection, Rows
from foretree.models.operators import project

CHUNK = 2048  # matrix rows that are widened to fp32 at a time


def rows_of(texts: list[list[int]], attended: Attended | None = None) -> Rows:
    """One pass over all of these, each as a sequence of its own."""
    steps = torch.cat([torch.arange(len(text)) for text in texts])
    sequences = torch.repeat_interleave(torch.tensor(list(map(len, texts))))
    causal, live = steps[:, None] >= torch.arange(max(map(len, texts))), torch.tensor([len(steps)])
    tokens, lengths = (
        torch.tensor([token for text in texts for token in text]),
        torch.zeros(len(texts), dtype=torch.int64),
    )
    picks, frames = torch.arange(len(steps)), attended.lengths if attended else None
    return Rows(tokens, steps, steps, sequences, lengths, causal, live, picks, live, frames)


def empty_caches(sizes: Dimensions, texts: list[list[int]], attended: Attended | None = None) -> list[Tensor]:
    """One serves all layers of a kind, since each overwrites what it reads."""
    axes = {"sequences": len(texts), "capacity": max(map(len, texts))}
    shapes = {cache: [axes.get(str(axis)) or int(axis) for axis in cache.shape] for cache in sizes.caches.values()}
    if sizes.by_layer and not all(sizes.by_layer):  # but a layer that shares a cache reads it later
        return [torch.zeros(shapes[cache]) for cache in sizes.caches.values()]
    written = attended.caches if attended else {}
    zeros = {cache: torch.zeros(shapes[cache]) for name, cache in sizes.caches.items() if name not in written}
    return [written[name] if name in written else zeros[cache] for name, cache in sizes.caches.items()]


class StreamedWeights(TorchFunctionMode, ABC):
    """Replaces each placeholder by the checkpoint's tensor for as long as one call needs it."""

    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        self.parameters = parameters
        self.peak = 0.0  # the largest value that a norm was given

    @abstractmethod
    def multiply(self, x: Tensor, parts: Sequence[Projection], stream: Tensor | None) -> Tensor:
        """In place of `project`, without the biases."""

    def stacked(self, parts: Sequence[Projection]) -> Tensor:
        """Their weights, one above the other, in the stored type."""
        weights = [self.parameters.value_of(part.weight) for part in parts]
        return weights[0] if len(weights) == 1 else torch.cat(weights)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is functional.embedding:
            return self.parameters.value_of(args[1])[args[0]].float()
        if function in (functional.rms_norm, functional.layer_norm):
            self.peak = max(self.peak, float(args[0].detach().abs().max()))
        if function is project:
            product, biases = self.multiply(*args), [part.bias for part in args[1] if part.bias is not None]
            return product.add_(torch.cat(list(map(self._widened, biases)))) if biases else product
        return function(
            *map(self._widened, args), **{key: self._widened(value) for key, value in (kwargs or {}).items()}
        )

    def _widened(self, value: Any) -> Any:
        return self.parameters.value_of(value).float() if self.parameters.name_of(value) else value
