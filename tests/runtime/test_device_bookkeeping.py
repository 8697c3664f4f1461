"""The GPU engines' arena and copies, over host memory that stands in for a device. This is not a run on a GPU."""

import ctypes
import threading

import numpy as np
import pytest

import foretree
from foretree.runtime.engines import choice
from foretree.runtime.engines.gpu import device
from foretree.runtime.engines.ort import bound_run, onnxruntime
from foretree.runtime.model import internals_of
from support import PROMPT, VOCABULARY, outcome


class HostAsGpu:
    def __init__(self):
        self.blocks, self.threads, self.downloaded, self.closed = [], set(), 0, False

    def allocate_pinned(self, size):
        self.blocks.append(np.full(size + 256, 0xFF, np.uint8))  # NaN, wherever it is not cleared
        return self.blocks[-1][-self.blocks[-1].ctypes.data % 256 :][:size]

    def allocate(self, size):
        return self.allocate_pinned(size).ctypes.data

    def zero(self, address, size):
        ctypes.memset(address, 0, size)

    def upload(self, address, host_address, size):
        ctypes.memmove(address, host_address, size)

    def download(self, address, host_address, size):
        ctypes.memmove(host_address, address, size)
        self.downloaded += size

    def wait(self):
        self.threads.add(threading.get_ident())

    def close(self):
        self.closed = True


class ArenaEngine(device.DeviceEngine):
    name = "cuda"

    def _launchers(self):
        opened = {name: onnxruntime.InferenceSession(self.bundle.folder / g.file) for name, g in self.graphs.items()}
        launchers = {binding: bound_run(opened[binding.graph], binding, "cpu") for binding in self.bindings}
        for launch in launchers.values():
            launch()
        return launchers


@pytest.fixture
def pair(bundles, monkeypatch):
    monkeypatch.setattr(device, "Gpu", HostAsGpu)
    monkeypatch.setitem(choice.ENGINES, "cuda", lambda bundle, threads: ArenaEngine(bundle))
    bundle = bundles("none", "onnx", "fp32")
    with (
        foretree.load(bundle, backend="cuda", max_sequences=2) as arena,
        foretree.load(bundle, max_sequences=2) as host,
    ):
        gpu = internals_of(arena).engine.gpu
        yield arena, host
    assert gpu.closed


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 9, "logprobs": 1}], ids=str)
def test_the_text_is_that_of_host_buffers(pair, options):
    arena, host = (model.generate(PROMPT, max_tokens=50, seed=1, tree=(2, 2), **options) for model in pair)
    assert outcome(arena) == outcome(host)
    engine = internals_of(pair[0]).engine
    assert len(engine.gpu.threads - {threading.get_ident()}) == len(engine.gpu.threads) == 1
    assert all(port.buffer.address % 256 == 0 for binding in engine.bindings for port in binding.inputs.values())


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_round_copies_back_no_logits(pair, temperature):
    rounds = pair[0].generate(PROMPT, max_tokens=50, temperature=temperature, ignore_eos=True, tree=(2, 2)).stats.rounds
    assert (
        0 < internals_of(pair[0]).engine.gpu.downloaded / rounds < 4 * VOCABULARY
    )  # less than one row of logits, for seven rows
