"""A short way to write stock ONNX nodes."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """`builder.Add(x, 1.0)` adds a node and returns its output's name.

    An operand that is not a name becomes a constant: float32 from Python floats, int64 from Python ints.
    """

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.prefix = prefix
        self._names = (f"{prefix}/{index}" for index in itertools.count())

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self._single, op_type)

    def several(self, op_type: str, count: int, *operands: Any, **attributes: Any) -> list[str]:
        inputs = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        outputs = [next(self._names) for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))
        return outputs

    def name(self, value: str, name: str) -> str:
        """Renames a value that one of these nodes makes."""
        for names in [names for node in self.nodes for names in (node.input, node.output)]:
            names[:] = [name if old == value else old for old in names]
        return name

    def _single(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        return self.several(op_type, 1, *operands, **attributes)[0]

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        return self._single("Constant", value=numpy_helper.from_array(array))
