"""The metadata and tensors of a GGUF file, or of all the parts of a split one, under llama.cpp's names."""

import re
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import gguf
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from foretree.export.checkpoint.readers import Entry
from foretree.runtime.errors import ForetreeError

T = TypeVar("T")

PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
LONGEST_LIST = 1 << 21  # several times any vocabulary's merges
Type = gguf.GGMLQuantizationType
FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


class Part(NamedTuple):
    """A matrix of a stack, or a band of a matrix's columns."""

    number: int
    total: int


def parts_of(name: str) -> list[str]:
    """As llama-gguf-split names them."""
    if not (parsed := PART.fullmatch(name)) or not (count := int(parsed["count"])):
        return [name]
    return [f"{parsed['stem']}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)]


class _BoundedReader(gguf.GGUFReader):
    """The package reads past a file's end without a word, and a damaged length can then keep it busy for ever."""

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: object = None) -> NDArray[Any]:
        if self.byte_order != "I":
            raise ValueError("it is big-endian, which is not supported")
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends too soon")
        return np.frombuffer(self.data, dtype, int(count), offset)  # also much faster than slicing a memmap

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if int(raw_type) == gguf.GGUFValueType.ARRAY and self._get(orig_offs + 4, np.uint64)[0] > LONGEST_LIST:
            raise ValueError("a list in its metadata is too long")
        return super()._get_field_parts(orig_offs, int(raw_type))


class GgufFile:
    def __init__(self, path: Path, source: str) -> None:
        self.source = source
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}  # with GGML's names for the types
        self._tensors: dict[str, gguf.ReaderTensor] = {}
        self._asked: set[str] = set()
        paths = [path.with_name(name) for name in parts_of(path.name)]
        for part in paths:
            self._add(part, source if len(paths) == 1 else f"{part.name} of {source}")
        if (count := self.get("split.count", int, 0)) > 1 and count != len(paths):
            raise self.error(f"is one of {count} parts, which must be named like NAME-00001-of-{count:05}.gguf")
        if count > 1 and (stated := self.get("split.tensors.count", int)) != len(self.entries):
            raise self.error(f"should have {stated} tensors, but its parts hold {len(self.entries)}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """With no default, it is required."""
        self._asked.add(key)
        if (value := self.metadata.get(key, default)) is None:
            raise self.error(f"has no {key}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.error(f"has {key} = {value!r:.60}, which is not of type {kind.__name__}")
        return value

    def get_list(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values: list[T] = self.get(key, list)
        if any(type(value) is not kind for value in values) or length not in (None, len(values)):
            raise self.error(f"has a {key} that is not a list of {length or 'only'} {kind.__name__}")
        return values

    def not_asked_for(self) -> dict[str, Any]:
        return {key: value for key, value in self.metadata.items() if key not in self._asked}

    def tensor(self, name: str, part: Part | None = None) -> torch.Tensor:
        """Floats keep their type, and levels become fp32."""
        stored = self._tensors[name]
        data, kind, columns = stored.data.view(np.uint8), stored.tensor_type, slice(None)
        if part and data.ndim == 3:
            data = data[part.number]
        elif part:
            (block, size), width = gguf.GGML_QUANT_SIZES[kind], self.entries[name].shape[1] // part.total
            first, skipped = divmod(part.number * width, block)
            data = data[:, first * size : -(-(part.number + 1) * width // block) * size]
            columns = slice(skipped, skipped + width)
        if kind in FLOAT_TYPES:
            return torch.from_numpy(data.copy()).view(FLOAT_TYPES[kind])
        with np.errstate(all="ignore"):  # the caller reports NaN
            return torch.from_numpy(gguf.dequantize(np.ascontiguousarray(data), kind))[..., columns]

    def blank(self, name: str, part: Part | None = None) -> torch.Tensor:
        """The type and shape of `tensor`, with no values."""
        shape = self.entries[name].shape
        if part:
            shape = shape[1:] if len(shape) == 3 else (shape[0], shape[1] // part.total)
        return torch.empty(shape, dtype=FLOAT_TYPES.get(self._tensors[name].tensor_type, torch.float32), device="meta")

    def error(self, complaint: str) -> ForetreeError:
        return ForetreeError(f"{self.source} {complaint}")

    def _add(self, path: Path, title: str) -> None:
        if not path.is_file():
            raise self.error(f"lacks the file {path.name}")
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ForetreeError(f"{title} is neither a checkpoint's folder nor a GGUF file")
        try:
            with np.errstate(all="raise"):
                reader = _BoundedReader(path)
            self.metadata = {key: _contents(field) for key, field in reader.fields.items()} | self.metadata
        except (ValueError, KeyError, IndexError, ArithmeticError, RecursionError) as error:
            raise ForetreeError(
                f"{title} is cut short, damaged, or too new for the package gguf: {error!s:.200}"
            ) from error
        for tensor in reader.tensors:
            if tensor.name in self._tensors:
                raise self.error(f"holds {tensor.name} in two of its parts")
            if not tensor.n_elements:
                raise self.error(f"holds {tensor.name}, which is empty")
            if not _can_read(tensor.tensor_type):
                raise self.error(f"holds {tensor.name} as {tensor.tensor_type.name}, which is not supported")
            self._tensors[tensor.name] = tensor
            self.entries[tensor.name] = Entry(path, tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]))


def _contents(field: gguf.ReaderField) -> Any:
    if field.types == [gguf.GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 0.6, not 0.60000002
    if field.types == [gguf.GGUFValueType.ARRAY]:
        return []
    return field.contents()


def _can_read(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True
