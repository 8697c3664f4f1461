"""A GGUF file's tensors, under the names and in the layouts of a Hugging Face checkpoint."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from foretree.export.checkpoint.folder import TYPE_NAMES
from foretree.export.checkpoint.gguf.configs import ROPE_TENSORS, Config
from foretree.export.checkpoint.gguf.families import Family
from foretree.export.checkpoint.gguf.file import GgufFile, Part
from foretree.export.checkpoint.readers import Entry

LAYER = re.compile(r"^blk\.(0|[1-9]\d{0,8})\.")


class Piece(NamedTuple):
    stored: str
    key: str  # in the family's tables
    part: Part | None


class Tensors:
    """Experts are read one at a time, so that no stack of them is ever held as floats."""

    def __init__(self, file: GgufFile, family: Family, config: Config) -> None:
        self._file, self._family, self._config = file, family, config
        self._pieces: dict[str, list[Piece]] = {}
        order = {key: at for at, key in enumerate(family.names)}
        found = [pair for stored in file.entries if stored not in ROPE_TENSORS for pair in self._pieces_of(stored)]
        for name, piece in sorted(found, key=lambda pair: order[pair[1].key]):
            self._pieces.setdefault(name, []).append(piece)
        self.entries = {name: self._entry(pieces) for name, pieces in self._pieces.items()}

    def tensor(self, name: str) -> Tensor:
        return self._assemble(self._pieces[name], self._file.tensor).contiguous()

    def _pieces_of(self, stored: str) -> Iterator[tuple[str, Piece]]:
        names, key, ending = self._family.names, LAYER.sub("blk.#.", stored), ""
        if key not in names and key.endswith((".weight", ".bias")):
            key, ending = key[: key.rindex(".")], key[key.rindex(".") :]
        if key not in names or "#" in stored:
            raise self._file.error(f"holds the tensor {stored!r}, which is not supported for {self._family.model_type}")
        name, layer = names[key] + ending, int(parsed[1]) if (parsed := LAYER.match(stored)) else 0
        if self._config.get("mtp_num_hidden_layers") and layer >= self._config["num_hidden_layers"]:
            name, layer = name.replace("model.", "mtp.", 1), layer - self._config["num_hidden_layers"]
        name = name.replace("#", str(layer))
        if "*" not in name:
            yield name, Piece(stored, key, None)
            return
        shape = self._file.entries[stored].shape
        count = shape[0] if parsed else self._config["num_hidden_layers"]
        if len(shape) != (3 if parsed else 2) or (not parsed and shape[1] % count):
            raise self._misfit(stored)
        for index in range(count):
            yield name.replace("*", str(index)), Piece(stored, key, Part(index, count))

    def _assemble(self, pieces: list[Piece], read: Callable[[str, Part | None], Tensor]) -> Tensor:
        tensors = [read(piece.stored, piece.part) for piece in pieces]
        tensor, undo = torch.cat(tensors) if tensors[1:] else tensors[0], self._family.undoing.get(pieces[0].key)
        return undo(tensor, self._config) if undo else tensor

    def _entry(self, pieces: list[Piece]) -> Entry:
        try:
            blank = self._assemble(pieces, self._file.blank)
        except (RuntimeError, IndexError, ValueError) as error:
            raise self._misfit(pieces[0].stored) from error
        return Entry(self._file.entries[pieces[0].stored].file, TYPE_NAMES[blank.dtype], tuple(blank.shape))

    def _misfit(self, stored: str) -> Exception:
        shape = self._file.entries[stored].shape
        return self._file.error(f"holds {stored} in shape {shape}, which does not fit its settings")
