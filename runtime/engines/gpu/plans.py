"""Builds TensorRT's serialized engines ("plans"), for `tensorrt` or `tensorrt-rtx`."""

import importlib
from pathlib import Path
from typing import Any

from foretree.runtime.engines.base import Binding
from foretree.runtime.errors import ForetreeError

PACKAGES = {"tensorrt": (10, 15), "tensorrt_rtx": (1, 7)}  # in order of preference, with their oldest versions


def load_tensorrt() -> Any:
    problem = "neither of the packages tensorrt and tensorrt-rtx is installed"
    for name, oldest in PACKAGES.items():
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if getattr(error, "name", None) != name:
                problem = f"{name} does not load ({error})"
            continue
        if tuple(map(int, module.__version__.split(".")[:2])) >= oldest:
            return module
        problem = f"{name} {module.__version__} is older than {oldest[0]}.{oldest[1]}"
    raise ForetreeError(f"{problem}: pip install -U tensorrt, or tensorrt-rtx for a GeForce or RTX card")


def _with_literal_axis(model: bytes, axis: str, size: int) -> bytes:
    """Sets a named axis in a serialized ONNX graph, without the onnx package.

    The name's field is overwritten by the size's, as a varint padded to the same length, so nothing around it moves.
    """
    digits = [size >> 7 * at & 127 | 128 for at in range(len(axis))]
    dimension = bytes([0x0A, len(axis) + 2])
    return model.replace(dimension + bytes([0x12, len(axis)]) + axis.encode(), dimension + bytes([0x08, *digits, 0]))


class PlanBuilder:
    def __init__(self, trt: Any, capability: str = "CURRENT") -> None:
        """tensorrt-rtx can also build with no GPU, for a named compute capability such as "SM89"."""
        self.trt = trt
        self._capability = capability
        self.rtx = trt.__name__ == "tensorrt_rtx"
        self.messages: list[str] = []  # warnings and errors
        messages = self.messages

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.WARNING):
                    messages.append(message)

        self.logger = Logger()

    def require(self, outcome: Any, step: str) -> Any:
        """TensorRT reports failure by None or False, and tells only its logger why."""
        if outcome is None or outcome is False:
            raise ForetreeError(f"TensorRT could not {step}: {' '.join(self.messages[-2:]) or 'it gave no reason'}")
        return outcome

    def build(self, path: Path, bindings: list[Binding]) -> memoryview:
        """One plan, with one copy of the weights and a profile for each bucket."""
        trt = self.trt
        builder = trt.Builder(self.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self.logger)
        model = path.read_bytes()
        for axis in bindings[0].sizes.keys() & {"capacity", "sequences"}:  # the parser wants a cache's shape literal
            model = _with_literal_axis(model, axis, bindings[0].sizes[axis])
        parsed = parser.parse(model, str(path))
        self.messages += [str(parser.get_error(index)) for index in range(parser.num_errors)]
        self.require(parsed, f"read {path.name}")
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.type == trt.LayerType.ATTENTION_OUTPUT:
                layer.__class__ = trt.IAttentionOutputLayer
                layer.attention.decomposable = True  # where no fused kernel fits, such as in fp32
        config = builder.create_builder_config()
        if self.rtx:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or a run could not be captured
            config.num_compute_capabilities = 1
            self.require(
                config.set_compute_capability(getattr(trt.ComputeCapability, self._capability), 0), "target this GPU"
            )
        else:
            config.clear_flag(trt.BuilderFlag.TF32)
        for binding in bindings:
            profile = builder.create_optimization_profile()
            for name, (_, shape, _) in binding.inputs.items():
                profile.set_shape(name, shape, shape, shape)
            self.require(config.add_optimization_profile(profile) >= 0, f"take a profile for {path.name}")
        return memoryview(self.require(builder.build_serialized_network(network, config), f"build {path.name}"))
