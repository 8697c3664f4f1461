"""Measures how large each input of each matrix is, on a short built-in text, so that the quantizer can favour it."""

from collections.abc import Callable, Sequence
from importlib import resources

import torch
from torch import Tensor

from foretree.export.checkpoint.parameters import Parameters
from foretree.export.checkpoint.source import SourceModel
from foretree.export.quantize.encoded import Attended, encode
from foretree.export.quantize.streaming import CHUNK, StreamedWeights, empty_caches, rows_of
from foretree.models.base import Projection

MAX_TOKENS = 1024


def built_in_text(source: SourceModel) -> list[int]:
    text = resources.files("foretree.export.quantize").joinpath("calibration.txt").read_text("utf-8")
    tokens = [token for token in source.tokenizer.encode(text).ids if token < source.sizes.vocabulary] or [0]
    return tokens[: min(MAX_TOKENS, source.sizes.context)]


def calibrate(source: SourceModel, advance: Callable[[int], object]) -> tuple[dict[str, Tensor], float]:
    """For each matrix, by name, the mean square of each input; and the largest value that a norm is given.

    `advance` is told of the parameters read.
    """
    model, head, texts = source.model, source.head, [built_in_text(source)]
    with torch.inference_mode(), _Measuring(source.parameters, advance) as run:
        if not (attended := Attended.of(model, texts)) and model.encoder:
            encode(model.encoder, texts[0])
        rows, empty = rows_of(texts, attended), empty_caches(source.sizes, texts, attended)
        _, caches, tapped = model(rows, empty, None, head.taps if head else ())
        if head and any(True for _ in head.parameters()):
            head.exercise(model, rows, head.read(tapped, rows.live), empty_caches(head.dimensions, texts) or caches)
    return run.input_mean_squares, run.peak


def attended_by(source: SourceModel, texts: list[list[int]]) -> Attended | None:
    """With the exact weights, for a pass that rounds only those of the decoder."""
    with torch.no_grad(), _Measuring(source.parameters, lambda _: None):
        return Attended.of(source.model, texts)


class _Measuring(StreamedWeights):
    def __init__(self, parameters: Parameters, advance: Callable[[int], object]) -> None:
        super().__init__(parameters)
        self.input_mean_squares: dict[str, Tensor] = {}
        self._advance = advance

    def multiply(self, x: Tensor, parts: Sequence[Projection], stream: Tensor | None) -> Tensor:
        product, column = torch.empty(len(x), sum(len(part.weight) for part in parts)), 0
        for part in parts:
            # A matrix that a head shares is quantized for the target, which used it first.
            self.input_mean_squares.setdefault(str(self.parameters.name_of(part.weight)), x.square().mean(0))
            for chunk in self.parameters.value_of(part.weight).split(CHUNK):
                product[:, column : column + len(chunk)] = x @ chunk.float().T
                column += len(chunk)
            self._advance(part.weight.numel())
        return product
