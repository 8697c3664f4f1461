"""Finds a module's parameters in a checkpoint, and reads them one at a time."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from foretree.export.checkpoint import Checkpoint
from foretree.models.base import Stored
from foretree.runtime.errors import ForetreeError

FLOAT_TYPES = ("F32", "F16", "BF16")


class Parameters:
    """By name, from one checkpoint or several."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._names: dict[int, str] = {}

    def add(self, module: Stored, checkpoint: Checkpoint, prefix: str = "") -> None:
        """Checks that each of the module's tensors is there, whole and of its shape."""
        for parameter, placeholder in module.named_parameters():
            self.shapes[prefix + parameter] = shape = tuple(placeholder.shape)
            self._readers[prefix + parameter] = _reader(module, parameter, shape, checkpoint)
            self._names[id(placeholder)] = prefix + parameter

    def name_of(self, placeholder: object) -> str | None:
        return self._names.get(id(placeholder))

    def tensor(self, parameter: str) -> Tensor:
        """In its stored type."""
        return self._readers[parameter]()

    def value_of(self, placeholder: Tensor) -> Tensor:
        return self.tensor(self._names[id(placeholder)])


def _reader(module: Stored, parameter: str, shape: tuple[int, ...], checkpoint: Checkpoint) -> Callable[[], Tensor]:
    if not (names := module.stored_names(parameter)):
        return functools.partial(torch.zeros, shape)
    entries, source, transposed = checkpoint.entries, checkpoint.source, module.is_transposed(parameter)
    if (name := next((name for name in names if name in entries), None)) is None:
        raise ForetreeError(f"the checkpoint {source} lacks the tensor {names[0]}")
    (_, dtype, found), expected = entries[name], shape[::-1] if transposed else shape
    if dtype not in FLOAT_TYPES:
        raise ForetreeError(f"{name} of {source} is {dtype}; only fp32, fp16 and bf16 are supported")
    if found != expected:
        raise ForetreeError(f"{name} of {source} has shape {found}, but config.json implies {expected}")
    return lambda: checkpoint.tensor(name).T.contiguous() if transposed else checkpoint.tensor(name)
