"""FP8 checkpoints: 8-bit floats, with one scale for a matrix or one for each of its blocks."""

import functools

from torch import Tensor

from foretree.export.checkpoint.folder import StoredWeights
from foretree.export.checkpoint.readers import FLOATS, Entry
from foretree.runtime.errors import ForetreeError

SCALES = "_scale_inv"  # follows a matrix's name; despite which, the matrix is multiplied by it


class Fp8Weights:
    """Activations are not rounded to FP8, so their scales are left out."""

    def __init__(self, stored: StoredWeights) -> None:
        self.source, self.config, self._stored = stored.source, stored.config, stored
        self.quantization: str | None = "FP8"

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        stored = self._stored.entries
        own = {name: entry for name, entry in stored.items() if not name.endswith((SCALES, "activation_scale"))}
        for name in own:
            if own[name].dtype == "F8_E4M3":
                self._grid(name)
                own[name] = own[name]._replace(dtype="F32")
            elif name + SCALES in stored:
                raise ForetreeError(f"{name} of {self.source} has scales, but is {own[name].dtype} and not FP8")
        return own

    def tensor(self, name: str) -> Tensor:
        if name + SCALES not in self._stored.entries:
            return self._stored.tensor(name)
        matrix, (rows, columns) = self._stored.tensor(name).float(), self._grid(name)
        blocks = matrix.view(rows, len(matrix) // rows, columns, -1)
        return (blocks * self._stored.tensor(name + SCALES).float().view(rows, 1, columns, 1)).view(matrix.shape)

    def _grid(self, name: str) -> tuple[int, ...]:
        """How many blocks the matrix has, down and across."""
        if (scales := self._stored.entries.get(name + SCALES)) is None:
            raise ForetreeError(f"the checkpoint {self.source} lacks the tensor {name + SCALES}")
        shape, grid = self._stored.entries[name].shape, (1, 1) if scales.shape in [(), (1,)] else scales.shape
        fits = len(shape) == len(grid) == 2 and all(grid) and not (shape[0] % grid[0] or shape[1] % grid[1])
        if not fits or scales.dtype not in FLOATS:
            raise ForetreeError(f"{name} of {self.source} is {shape}, which {scales.dtype} scales of {grid} do not fit")
        return grid
