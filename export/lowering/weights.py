"""Where a lowering reads weights, and the file of ONNX external data that it writes them to, one after another."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray
from torch import Tensor

from foretree.export.checkpoint.parameters import Parameters
from foretree.export.quantize.rounded import RoundedMatrices
from foretree.runtime.bundle.manifest import StoredTensor

ALIGNMENT = 64

logger = logging.getLogger("foretree")


@dataclass(frozen=True)
class WeightSource:
    parameters: Parameters
    input_mean_squares: dict[str, Tensor]  # of each matrix's inputs
    advance: Callable[[int], object]  # told of the parameters that are done
    rounded: RoundedMatrices | None = None  # those that are quantized already
    rough: bool = False  # whether the others are wanted quickly rather than well

    def measured(self, matrix: str) -> Tensor | None:
        """The mean squares of the inputs of a matrix that is about to be quantized."""
        if matrix not in self.input_mean_squares and not self.rough:
            logger.warning("calibration never reached %s, so it is quantized without it, and less accurately", matrix)
        return self.input_mean_squares.get(matrix)

    def norm_gain(self, name: str, offset: float) -> Tensor:
        return self.parameters.tensor(name).float() + offset


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.initializers: dict[str, onnx.TensorProto] = {}
        self._offsets: dict[str, int] = {}

    def add(self, name: str, array: NDArray[Any], data_type: int = 0, shape: Sequence[int] = ()) -> str:
        """Stores a tensor unless its name is there already, and returns the name.

        For a type that NumPy lacks, the array holds only the bytes.
        """
        if name in self.initializers:
            return name
        with self.path.open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            self._offsets[name] = offset = file.tell()
            file.write(array.ravel().data)
        data_type = data_type or onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        self.initializers[name] = tensor = onnx.TensorProto(name=name, dims=shape or array.shape, data_type=data_type)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": self.path.name, "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def listing(self, names: Iterable[str]) -> dict[str, StoredTensor]:
        return {
            name: StoredTensor.model_validate(
                {"dtype": type_name(tensor.data_type), "shape": list(tensor.dims), "offset": self._offsets[name]}
            )
            for name in names
            for tensor in [self.initializers[name]]
        }


def type_name(data_type: int) -> str:
    return str(onnx.helper.tensor_dtype_to_np_dtype(data_type).name)
