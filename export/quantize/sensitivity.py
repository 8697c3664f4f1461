"""Chooses the matrices that stay at int8: those whose rounding would cost the most for their size.

The cost is the KL divergence from the exact model, to second order. For errors that are independent, that is their
variance times the Fisher information, which is the squared gradient of the log-probability of sampled tokens.
A matrix's errors are taken as new for each token. That is too hopeful where inputs are much alike, as after attention.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from foretree.export.checkpoint.parameters import Parameters
from foretree.export.checkpoint.source import SourceModel
from foretree.export.quantize.calibrate import attended_by
from foretree.export.quantize.rounding import balance, column_mean_squares
from foretree.export.quantize.streaming import CHUNK, StreamedWeights, empty_caches, rows_of
from foretree.models.base import Projection

PASSES, TEXTS_PER_PASS = 4, 2  # a backward pass holds every layer's activations
PAYING = 1.5  # times the model's mean cost for a weight


def int8_matrices(source: SourceModel, texts: list[list[int]], share: float) -> set[str]:
    """By the names of their first parts. They hold at most this share of the weights."""
    return most_costly(*rounding_costs(source, texts), share) if share else set()


def most_costly(costs: Mapping[str, float], sizes: Mapping[str, int], share: float) -> set[str]:
    chosen, room, mean = set(), share * sum(sizes.values()), sum(costs.values()) / sum(sizes.values())
    for name in sorted(costs, key=lambda name: -costs[name] / sizes[name]):
        if sizes[name] <= room and costs[name] / sizes[name] > PAYING * mean:
            chosen.add(name)
            room -= sizes[name]
    return chosen


def rounding_costs(source: SourceModel, texts: list[list[int]]) -> tuple[Mapping[str, float], Mapping[str, int]]:
    """Of each matrix, up to a common factor; and their sizes."""
    run, random = _Differentiating(source.parameters), torch.Generator().manual_seed(0)
    for start in range(0, min(len(texts), PASSES * TEXTS_PER_PASS), TEXTS_PER_PASS):
        some = texts[start : start + TEXTS_PER_PASS]
        attended = attended_by(source, some)
        with torch.enable_grad():
            with run:
                logits = source.model(rows_of(some, attended), empty_caches(source.sizes, some, attended)).logits
            sampled = logits.detach().softmax(1).nan_to_num(1).multinomial(1, generator=random)
            logits.log_softmax(1).gather(1, sampled).sum().backward()
    return run.costs, run.sizes


class _Differentiating(StreamedWeights):
    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self.costs = defaultdict[str, float](float)
        self.sizes: dict[str, int] = {}

    def multiply(self, x: Tensor, parts: Sequence[Projection], stream: Tensor | None) -> Tensor:
        name = str(self.parameters.name_of(parts[0].weight))
        self.sizes[name] = sum(part.weight.numel() for part in parts)
        inputs, weights = x.detach(), self.stacked(parts)
        factors = balance(column_mean_squares(inputs), column_mean_squares(weights))
        # A rounding error's variance follows its row of balanced weights, and is multiplied by the balanced inputs.
        by_output = torch.cat([(rows * factors).square().mean(1) for rows in weights.split(CHUNK)])
        by_token = (inputs / factors).square().sum(1)

        def backward(gradient: Tensor) -> Tensor:
            self.costs[name] += float(by_token @ gradient.square() @ by_output)
            pairs = zip(gradient.split(CHUNK, 1), self.stacked(parts).split(CHUNK), strict=True)
            return sum((own @ rows.float() for own, rows in pairs), torch.zeros(()))

        product: Tensor = _Product.apply(x.requires_grad_(), weights, backward)  # type: ignore[no-untyped-call]
        return product


class _Product(torch.autograd.Function):
    """Keeps no weights for its backward pass, which reads them again."""

    @staticmethod
    def forward(context: Any, x: Tensor, weights: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
        context.compute_gradient = backward
        return torch.cat([x @ rows.float().T for rows in weights.split(CHUNK)], 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.compute_gradient(gradient), None, None
