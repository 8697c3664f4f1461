"""Finds a module's parameters in a checkpoint, and reads them one at a time."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from foretree.export.checkpoint.files import Checkpoint
from foretree.models.base import Cut, Stored
from foretree.runtime.errors import ForetreeError

FLOAT_TYPES = ("F32", "F16", "BF16")
WHOLE_TENSORS = 3  # that are kept in memory while they are cut

logger = logging.getLogger("foretree")


class Parameters:
    """By name, from one checkpoint or several."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._names: dict[int, str] = {}
        self._claimed: set[tuple[Checkpoint, str]] = set()

    def add(self, module: Stored, checkpoint: Checkpoint, prefix: str = "", aliases: Mapping[str, str] = {}) -> None:
        """Checks that each of the module's tensors is there, whole and of its shape. `aliases` are tied parameters."""
        cuts = dict(_cuts_of(module))
        # The parts of one stored tensor are read soon after each other.
        read_whole = functools.lru_cache(WHOLE_TENSORS)(checkpoint.tensor)
        for parameter, placeholder in module.named_parameters():
            self.shapes[prefix + parameter] = shape = tuple(placeholder.shape)
            names = module.stored_names(parameter)
            if parameter in aliases:
                names = names + module.stored_names(aliases[parameter])
            wholes = module.stored_names(cut.name) if (cut := cuts.get(parameter)) else []
            if cut and (checkpoint.first_of(wholes) or not checkpoint.first_of(names)):
                name = _stored(wholes + names, cut.shape, checkpoint)
                reader = _part_reader(read_whole, name, cut)
            else:
                reader = _reader(names, module.is_transposed(parameter), shape, checkpoint)
            self._readers[prefix + parameter] = reader
            self._claimed.update((checkpoint, name) for name in names + wholes)
            self._names[id(placeholder)] = prefix + parameter

    def report_unused(self, module: Stored, checkpoint: Checkpoint) -> None:
        """transformers leaves them out too, but they often mean that config.json is not the weights' own."""
        unclaimed = (name for name in checkpoint.entries if (checkpoint, name) not in self._claimed)
        if unused := sorted(name for name in unclaimed if not re.search(module.harmless, name)):
            listed = ", ".join(unused[:8]) + (", ..." if len(unused) > 8 else "")
            logger.warning("%d tensors of %s are not used: %s", len(unused), checkpoint.source, listed)

    def name_of(self, placeholder: object) -> str | None:
        return self._names.get(id(placeholder))

    def tensor(self, parameter: str) -> Tensor:
        """In its stored type."""
        return self._readers[parameter]()

    def value_of(self, placeholder: Tensor) -> Tensor:
        return self.tensor(self._names[id(placeholder)])


def _reader(names: list[str], transposed: bool, shape: tuple[int, ...], checkpoint: Checkpoint) -> Callable[[], Tensor]:
    if not names:
        return functools.partial(torch.zeros, shape)
    name = _stored(names, shape[::-1] if transposed else shape, checkpoint)
    return lambda: checkpoint.tensor(name).T.contiguous() if transposed else checkpoint.tensor(name)


def _part_reader(read: Callable[[str], Tensor], name: str, cut: Cut) -> Callable[[], Tensor]:
    return lambda: cut.take(read(name)).clone(memory_format=torch.contiguous_format)


def _cuts_of(module: Stored) -> Iterator[tuple[str, Cut]]:
    """A module's own word overrides those of the modules inside it."""
    for path, own in reversed(list(module.named_modules())):
        prefix = path and f"{path}."
        for parameter, cut in getattr(own, "cuts", dict)().items():
            yield prefix + parameter, cut._replace(name=prefix + cut.name)


def _stored(names: list[str], expected: tuple[int, ...], checkpoint: Checkpoint) -> str:
    """The first of these that the checkpoint has, which must be of that shape."""
    entries, source = checkpoint.entries, checkpoint.source
    if (name := checkpoint.first_of(names)) is None:
        raise ForetreeError(f"the checkpoint {source} lacks the tensor {names[0]}")
    _, dtype, found = entries[name]
    if dtype not in FLOAT_TYPES:
        raise ForetreeError(f"{name} of {source} is {dtype}; only fp32, fp16 and bf16 are supported")
    if found != expected:
        raise ForetreeError(f"{name} of {source} has shape {found}, but config.json implies {expected}")
    return name
