"""GPTQ, AWQ and compressed-tensors: matrices of levels that are packed into 32-bit words, read as floats.

In each, weight = (level - zero point) * scale, with one zero point and scale for each output and group of inputs.
"""

import functools
import math
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field
from torch import Tensor

from foretree.export.checkpoint.folder import MODEL_FILES, Folder, StoredWeights
from foretree.export.checkpoint.fp8 import Fp8Weights
from foretree.export.checkpoint.readers import FLOATS, Entry, Weights, is_stored_transposed, parse_settings
from foretree.runtime.errors import ForetreeError

# Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs is
WORDS, INDICES = ("I32",), ("I32", "I64")

Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Unset = Annotated[None, BeforeValidator(lambda value: value or None)]
GroupSize = Annotated[int, Field(ge=-1)]  # -1 or 0 for a whole row


class Layout(NamedTuple):
    inputs: int
    outputs: int
    bits: int
    group_size: int

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group_size) if self.group_size > 0 else 1

    def words(self, count: int) -> int:
        return -(-count * self.bits // 32)


class Levels(NamedTuple):
    levels: Tensor  # [inputs, outputs]
    zeros: Tensor  # [groups, outputs]
    scales: Tensor  # [groups, outputs]
    groups: Tensor | None  # [inputs]: under act-order, a group's inputs are not neighbours


class Packed:
    """The tensors that stand for one matrix, by the last part of their names."""

    def __init__(self, stored: StoredWeights, module: str) -> None:
        self._stored, self._module = stored, module

    def has(self, part: str) -> bool:
        return f"{self._module}.{part}" in self._stored.entries

    def entry(self, part: str) -> Entry:
        if not self.has(part):
            raise ForetreeError(f"the checkpoint {self._stored.source} lacks the tensor {self._module}.{part}")
        return self._stored.entries[f"{self._module}.{part}"]

    def sides(self, part: str) -> tuple[int, ...]:
        if len(shape := self.entry(part).shape) != 2 or not all(shape):
            raise self.error(part, f"has shape {shape}, which is not a matrix's")
        return shape

    def require(self, part: str, types: tuple[str, ...], *shape: int) -> None:
        _, dtype, found = self.entry(part)
        if dtype not in types or found != shape:
            raise self.error(part, f"is {dtype} {found}, but the quantization's settings imply {types[0]} {shape}")

    def read(self, part: str) -> Tensor:
        return self._stored.tensor(f"{self._module}.{part}")

    def error(self, part: str, complaint: str) -> ForetreeError:
        return ForetreeError(f"{self._module}.{part} of {self._stored.source} {complaint}")


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Each row is a stream of bits, the lowest first. Three bytes hold eight 3-bit levels."""
    span = bits // math.gcd(bits, 8)
    units = words.flatten().view(torch.uint8).view(len(words), -1, span)
    if span > 1:
        units = (units.int() << torch.arange(0, 8 * span, 8, dtype=torch.int32)).sum(2, True, dtype=torch.int32)
    levels = (units >> torch.arange(0, 8 * span, bits, dtype=units.dtype)) & ((1 << bits) - 1)
    return levels.flatten(1)[:, :count]


class Method(BaseModel, ABC):
    """A quantization_config. Its fields refuse what would not be read exactly."""

    title: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]  # the levels first, and any groups of the inputs last

    def file_names(self) -> list[str]:
        return MODEL_FILES

    @abstractmethod
    def layout(self, packed: Packed) -> Layout:
        """Checks every part's type and shape."""

    @abstractmethod
    def read(self, packed: Packed, layout: Layout) -> Levels: ...


class Gptq(Method):
    title = "GPTQ"
    parts = "qweight", "qzeros", "scales", "g_idx"

    bits: Literal[2, 3, 4, 8]
    group_size: GroupSize = -1
    desc_act: bool = False
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], Lower] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    dynamic: dict[str, Any] = {}  # other bits and groups for some matrices
    model_file_base_name: Annotated[str, Field(pattern=r"^[\w.-]*$")] = ""
    is_marlin_format: Unset = None
    rotation: Unset = None
    adapter: Unset = None

    def file_names(self) -> list[str]:
        stem = self.model_file_base_name or f"gptq_model-{self.bits}bit-{self.group_size}g"
        return list(dict.fromkeys([*MODEL_FILES, f"{stem}.safetensors", f"{stem}.bin"]))

    def layout(self, packed: Packed) -> Layout:
        (groups, outputs), bits, group_size = packed.sides("scales"), self.bits, self.group_size
        if self.dynamic and (own := packed.sides("qzeros")[1] * 32 // outputs) in (2, 3, 4, 8):
            bits = own  # type: ignore[assignment]
        inputs = packed.sides("qweight")[0] * 32 // bits
        layout = Layout(inputs, outputs, bits, -(-inputs // groups) if self.dynamic else group_size)
        if bits == 3 and (inputs % 32 or outputs % 32):
            raise packed.error("qweight", "does not hold whole runs of 32 levels of 3 bits")
        packed.require("qweight", WORDS, layout.words(inputs), outputs)
        packed.require("qzeros", WORDS, layout.groups, layout.words(outputs))
        packed.require("scales", FLOATS, layout.groups, outputs)
        if self.desc_act or self.dynamic or packed.has("g_idx"):
            packed.require("g_idx", INDICES, inputs)
        return layout

    def read(self, packed: Packed, layout: Layout) -> Levels:
        zeros = unpack(packed.read("qzeros"), layout.bits, layout.outputs).int()
        if self.checkpoint_format == "gptq":  # the first format stores each zero point less one
            zeros = (zeros + 1) % (1 << layout.bits)
        levels = unpack(packed.read("qweight").T, layout.bits, layout.inputs).T
        return Levels(levels, zeros, packed.read("scales"), packed.read("g_idx") if packed.has("g_idx") else None)


class Awq(Method):
    title = "AWQ"
    parts = "qweight", "qzeros", "scales"

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: Literal[True] = True
    version: Annotated[Literal["gemm"], Lower] = "gemm"
    format: Annotated[Literal["gemm"], Lower] = "gemm"

    def layout(self, packed: Packed) -> Layout:
        inputs, words = packed.sides("qweight")
        layout = Layout(inputs, 8 * words, self.bits, self.group_size)
        packed.require("qweight", WORDS, inputs, words)
        packed.require("qzeros", WORDS, layout.groups, words)
        packed.require("scales", FLOATS, layout.groups, layout.outputs)
        return layout

    def read(self, packed: Packed, layout: Layout) -> Levels:
        levels, zeros = (
            unpack(packed.read(part), 4, layout.outputs).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1)
            for part in ("qweight", "qzeros")
        )
        return Levels(levels, zeros, packed.read("scales"), None)


class _Rounding(BaseModel):
    num_bits: Literal[2, 4, 8]
    type: Literal["int"] = "int"
    symmetric: bool = True
    strategy: Literal["group", "channel"] | None = None
    group_size: GroupSize | None = None


class _Scheme(BaseModel):
    weights: _Rounding
    input_activations: Unset = None
    output_activations: Unset = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(Method):
    title = "compressed-tensors"
    parts = "weight_packed", "weight_zero_point", "weight_scale", "weight_shape", "weight_g_idx"

    format: Literal["pack-quantized"]
    config_groups: Annotated[dict[str, _Scheme], Field(min_length=1)]
    sparsity_config: _Sparsity = _Sparsity()
    transform_config: Unset = None
    kv_cache_scheme: Unset = None

    def layout(self, packed: Packed) -> Layout:
        packed.require("weight_shape", INDICES, 2)
        outputs, inputs = packed.read("weight_shape").tolist()
        found = packed.sides("weight_packed")[1], packed.sides("weight_scale")[1]
        options = [
            (Layout(inputs, outputs, own.num_bits, own.group_size or -1), own.symmetric)
            for own in (scheme.weights for scheme in self.config_groups.values())
        ]
        # The shapes tell which of the config's groups a matrix is in.
        fitting = [(own, symmetric) for own, symmetric in options if (own.words(inputs), own.groups) == found]
        layout = (fitting or options)[0][0]
        packed.require("weight_packed", WORDS, outputs, layout.words(inputs))
        packed.require("weight_scale", FLOATS, outputs, layout.groups)
        if packed.has("weight_zero_point") or not any(symmetric for _, symmetric in fitting):
            packed.require("weight_zero_point", WORDS, layout.words(outputs), layout.groups)
        if packed.has("weight_g_idx"):
            packed.require("weight_g_idx", INDICES, inputs)
        return layout

    def read(self, packed: Packed, layout: Layout) -> Levels:
        scales = packed.read("weight_scale").T
        zeros = torch.full(scales.shape, 1 << (layout.bits - 1))
        if packed.has("weight_zero_point"):
            zeros = unpack(packed.read("weight_zero_point").T, layout.bits, layout.outputs)
        levels = unpack(packed.read("weight_packed"), layout.bits, layout.inputs).T
        return Levels(levels, zeros, scales, packed.read("weight_g_idx") if packed.has("weight_g_idx") else None)


METHODS: dict[str, type[Method]] = {"gptq": Gptq, "awq": Awq, "compressed-tensors": CompressedTensors}


class PackedWeights:
    def __init__(self, stored: StoredWeights, method: Method) -> None:
        self.source, self.config = stored.source, stored.config
        self.quantization: str | None = method.title
        self._stored, self._method = stored, method
        self._matrices: dict[str, tuple[Packed, Layout]] = {}

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        parts = self._method.parts
        for stored, entry in self._stored.entries.items():
            module, _, part = stored.rpartition(".")
            if part not in parts:
                entries.setdefault(stored, entry)
            elif (name := f"{module}.weight") not in self._matrices:
                packed = Packed(self._stored, module)
                self._matrices[name] = packed, layout = packed, self._method.layout(packed)
                if packed.has("weight"):
                    raise packed.error("weight", f"is stored beside {parts[0]}, and only one can be right")
                shape = layout[:2] if is_stored_transposed(self.config, name) else layout[1::-1]
                entries[name] = Entry(entry.file, "F32", shape)
        if not self._matrices:
            raise ForetreeError(f"{self.source} has the settings of {self.quantization}, but no tensor {parts[0]}")
        return entries

    def tensor(self, name: str) -> Tensor:
        if name not in self.entries or name not in self._matrices:
            return self._stored.tensor(name)
        packed, layout = self._matrices[name]
        levels, zeros, scales, groups = self._method.read(packed, layout)
        if groups is None:
            groups = torch.arange(layout.inputs) // (layout.group_size if layout.groups > 1 else layout.inputs)
        elif groups.min() < 0 or groups.max() >= layout.groups:
            raise packed.error(self._method.parts[-1], f"names a group outside the {layout.groups} that there are")
        matrix = levels.float().sub_(zeros.float()[groups]).mul_(scales.float()[groups])
        return (matrix if is_stored_transposed(self.config, name) else matrix.T).contiguous()


def open_weights(folder: Folder) -> Weights:
    """Its config has no quantization_config, since what is read is not quantized."""
    config, where = folder.read_json("config.json"), "quantization_config"
    stated = config.pop(where, None)
    for file, name in SETTINGS_FILES.items():
        if not stated and folder.has(file):
            stated, where = {"quant_method": name} | folder.read_json(file), file
    if not stated:
        return StoredWeights(folder, config)
    where += f" of {folder.source}"
    named = stated.get("quant_method") if isinstance(stated, dict) else None
    if named == "fp8":
        return Fp8Weights(StoredWeights(folder, config))
    if not isinstance(named, str) or named.lower() not in METHODS:
        raise ForetreeError(
            f"{where}: quant_method {named!r} is not supported (supported: {', '.join(METHODS)}, fp8); "
            "export the unquantized checkpoint"
        )
    method = parse_settings(METHODS[named.lower()], stated, where)
    return PackedWeights(StoredWeights(folder, config, method.file_names()), method)
