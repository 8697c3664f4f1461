"""Measures how large each input of each matrix is, on a short built-in text, so that the quantizer can favour it."""

from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from foretree.export.checkpoint.parameters import Parameters
from foretree.export.checkpoint.source import SourceModel
from foretree.models.base import Dimensions, Rows
from foretree.models.heads.base import LayerHead, StagedHead

MAX_TOKENS = 1024
CHUNK = 2048  # matrix rows that are widened to fp32 at a time


def calibrate(source: SourceModel, advance: Callable[[int], object]) -> tuple[dict[str, Tensor], float]:
    """For each matrix, by name, the mean square of each input; and the largest value that a norm is given.

    `advance` is told of the parameters read.
    """
    model, head, sizes = source.model, source.head, source.sizes
    text = resources.files("foretree.export.quantize").joinpath("calibration.txt").read_text("utf-8")
    tokens = [token for token in source.tokenizer.encode(text).ids if token < sizes.vocabulary] or [0]
    count = min(len(tokens), MAX_TOKENS, sizes.context)
    steps, live = torch.arange(count), torch.tensor([count])
    causal = torch.ones(count, count, dtype=torch.bool).tril()
    rows = Rows(torch.tensor(tokens[:count]), steps, steps, steps * 0, live * 0, causal, live, steps, live)
    run = _StreamedWeights(source.parameters, advance)
    with torch.inference_mode(), run:
        tapped = model(rows, _caches(sizes, count), None, head.taps if head else ()).states
        if isinstance(head, LayerHead):
            following = rows._replace(tokens=rows.tokens.roll(-1))
            head(model, following, head.read(tapped, live), _caches(head.dimensions, count))
        elif isinstance(head, StagedHead) and any(True for _ in head.parameters()):
            state = head.read(tapped, live)
            for index in range(head.stages):
                following_state = head.stage(model, index, rows.tokens.roll(-1 - index), state, live)[1]
                state = following_state if head.recurrent else state
    return run.input_mean_squares, run.peak


def _caches(sizes: Dimensions, count: int) -> list[Tensor]:
    """One serves all, since each layer overwrites the whole of it."""
    return [torch.zeros(2, 1, sizes.kv_heads, count, sizes.head_dim)] * sizes.layers


class _StreamedWeights(TorchFunctionMode):
    """Replaces each placeholder by the checkpoint's tensor for as long as one call needs it."""

    def __init__(self, parameters: Parameters, advance: Callable[[int], object]) -> None:
        super().__init__()
        self.input_mean_squares: dict[str, Tensor] = {}
        self.peak = 0.0
        self._parameters, self._load = parameters, parameters.value_of
        self._advance = advance

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is functional.embedding:
            return self._load(args[1])[args[0]].float()
        if function in (functional.rms_norm, functional.layer_norm):
            self.peak = max(self.peak, float(args[0].abs().max()))
        if function is functional.linear:
            x, weight, bias = args[0], self._load(args[1]), self._widened(args[2])
            # A matrix that a head shares is quantized for the target, which used it first.
            self.input_mean_squares.setdefault(str(self._parameters.name_of(args[1])), x.square().mean(0))
            self._advance(weight.numel())
            product = torch.empty(len(x), len(weight))
            for start in range(0, len(weight), CHUNK):
                product[:, start : start + CHUNK] = x @ weight[start : start + CHUNK].float().T
            return product if bias is None else product.add_(bias)
        return function(
            *map(self._widened, args), **{key: self._widened(value) for key, value in (kwargs or {}).items()}
        )

    def _widened(self, value: Any) -> Any:
        return self._load(value).float() if self._parameters.name_of(value) else value
