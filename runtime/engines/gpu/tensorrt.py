"""The back end "tensorrt": one TensorRT engine for each graph, with a profile and a CUDA graph for each bucket."""

import platform
from collections.abc import Callable
from typing import Any

from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.engines.base import Binding
from foretree.runtime.engines.gpu.device import DeviceEngine
from foretree.runtime.engines.gpu.plan_cache import CacheEntry
from foretree.runtime.engines.gpu.plans import PlanBuilder, load_tensorrt

RECIPE = 1  # raise it when PlanBuilder.build changes, so that cached plans are rebuilt


class TensorRtEngine(DeviceEngine):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, threads: int) -> None:
        self._builder = PlanBuilder(load_tensorrt())
        super().__init__(bundle)

    def _launchers(self) -> dict[Binding, Callable[[], object]]:
        builder, launchers = self._builder, {}
        runtime = builder.trt.Runtime(builder.logger)
        self.held += [builder.logger, runtime]
        by_graph: dict[str, list[Binding]] = {}
        for binding in self.bindings:
            by_graph.setdefault(binding.graph, []).append(binding)
        engines = {name: self._engine(runtime, name, own) for name, own in by_graph.items()}
        # Runs never overlap, so all share one scratch area.
        size = max(256, *(engine.device_memory_size_v2 for engine in engines.values()))
        scratch = self.gpu.allocate(size), size
        for name, bindings in by_graph.items():
            kernels = self._entry("kernels", name, bindings)
            setting, compiled = self._context_setting(engines[name], kernels)
            for profile, binding in enumerate(bindings):
                context = builder.require(engines[name].create_execution_context(setting), f"start {name}")
                self.held.append(context)
                launchers[binding] = self._captured(context, profile, binding, scratch)
            if compiled is not None:
                kernels.write(memoryview(compiled.serialize()))
        return launchers

    def _entry(self, kind: str, name: str, bindings: list[Binding]) -> CacheEntry:
        graph, files, trt = self.graphs[name], self.bundle.manifest.files, self._builder.trt
        sources = [files[part.file].sha256 for part in (graph, graph.weights) if part]
        return CacheEntry(
            "tensorrt",
            [
                kind,
                sources,
                [dict(binding.sizes) for binding in bindings],
                trt.__name__,
                self.gpu.description.partition(",")[0],
            ],
            [RECIPE, trt.__version__, self.gpu.description, platform.system(), platform.machine()],
        )

    def _engine(self, runtime: Any, name: str, bindings: list[Binding]) -> Any:
        entry = self._entry("plan", name, bindings)
        if (plan := entry.read()) is None or (engine := runtime.deserialize_cuda_engine(plan)) is None:
            plan = self._builder.build(self.bundle.folder / self.graphs[name].file, bindings)
            engine = self._builder.require(runtime.deserialize_cuda_engine(plan), f"load its plan for {name}")
            entry.write(plan)
        self.held.append(engine)
        return engine

    def _context_setting(self, engine: Any, kernels: CacheEntry) -> tuple[Any, Any]:
        """The argument of create_execution_context; and, for tensorrt-rtx, its cache of kernels compiled here."""
        trt = self._builder.trt
        if not self._builder.rtx:
            return trt.ExecutionContextAllocationStrategy.USER_MANAGED, None
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # Lazily, the capture would hold its generic kernels for good.
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        compiled = config.create_runtime_cache()
        if (stored := kernels.read()) is not None:
            compiled.deserialize(stored)  # it stays empty if they do not fit
        self._builder.require(config.set_runtime_cache(compiled), "keep its kernels")
        self.held += [compiled, config]
        return config, compiled

    def _captured(self, context: Any, profile: int, binding: Binding, scratch: tuple[int, int]) -> Callable[[], object]:
        require, stream = self._builder.require, self.gpu.stream
        require(context.set_optimization_profile_async(profile, stream), f"select a bucket of {binding.graph}")
        context.set_device_memory(*scratch)
        for name, port in binding.inputs.items():
            require(context.set_input_shape(name, port.shape), f"set the shape of {name}")
        # An updated cache gets its input's address, as TensorRT requires.
        for name, port in (binding.inputs | binding.outputs).items():
            require(context.set_tensor_address(name, port.address), f"bind {name}")

        def enqueue() -> None:
            require(context.execute_async_v3(stream), f"run {binding.graph}")

        enqueue()  # the first run after a change of shape does work that cannot be captured
        self.gpu.wait()
        return self.gpu.capture(enqueue)
