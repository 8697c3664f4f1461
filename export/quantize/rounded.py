"""Matrices that are quantized already, before any back end has packed them."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from foretree.export.quantize.rounding import rotate


class Rounded(NamedTuple):
    levels: Tensor  # [outputs, inputs padded to whole groups]
    scales: Tensor  # [outputs, groups]
    factors: Tensor  # that balanced the inputs
    bits: int = 4

    @property
    def group(self) -> int:
        return self.levels.shape[1] // self.scales.shape[1]

    def weights(self, rows: slice) -> Tensor:
        """As the checkpoint would hold them."""
        rotated = self.levels[rows].unflatten(1, (-1, self.group)) * (self.scales[rows, :, None].float() * self.group)
        return rotate(rotated.flatten(1), self.group)[:, : len(self.factors)] / self.factors


class RoundedMatrices:
    """By the name of a matrix's first part. They wait on the disk, since together they take a byte for each weight."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._paths = folder, dict[str, Path]()

    def add(self, name: str, matrix: Rounded) -> None:
        self._paths[name] = self._folder / f"{len(self._paths)}.pt"
        with self._paths[name].open("wb") as file:  # so that a full disk is an OSError
            torch.save(tuple(matrix), file)

    def get(self, name: str) -> Rounded | None:
        return Rounded(*torch.load(self._paths[name])) if name in self._paths else None
