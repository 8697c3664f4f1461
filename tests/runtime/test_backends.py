"""Choosing a back end, and saying why not."""

import sys

import pytest

import foretree
from foretree import kernels
from foretree.cli import main
from foretree.runtime.engines.gpu.plan_cache import CacheEntry
from support import PROMPT, lack_of

without_gpu = pytest.mark.skipif(not (lack_of("cuda") and lack_of("tensorrt")), reason="there is a GPU")


@pytest.fixture
def everything(bundles):
    return bundles("none", "tensorrt,cpu", "fp32")


@without_gpu
def test_auto_says_why_it_passed_over_a_back_end(everything, capsys):
    with foretree.load(everything) as model:
        assert (model.backend, list(model.passed_over)) == ("cpu", ["tensorrt", "cuda"])
    assert main(["generate", str(everything), "hello", "--max-tokens", "2"]) == 0
    assert "running on cpu, not tensorrt" in capsys.readouterr().err


def test_auto_tries_nothing_above_what_was_exported(bundles):
    with foretree.load(bundles("none", "onnx", "fp32")) as model:
        assert (model.backend, model.passed_over) == ("onnx", {})


@without_gpu
def test_without_kernels_the_portable_graphs_give_the_same_text(everything, bundle, monkeypatch):
    options = {"max_tokens": 30, "temperature": 1, "seed": -4}
    with foretree.load(everything) as model:
        expected = model.generate(PROMPT, **options).tokens
    monkeypatch.setattr(kernels, "library_path", lambda: None)
    with foretree.load(everything) as model:
        assert (model.backend, model.generate(PROMPT, **options).tokens) == ("onnx", expected)
    with pytest.raises(foretree.ForetreeError, match=r"no compiled kernels.*--backend onnx"):
        foretree.load(bundle)


@without_gpu
@pytest.mark.parametrize(
    ("backend_name", "absent", "complaint"),
    [
        ("cuda", [], "onnxruntime-gpu is missing.*pip install|no NVIDIA driver"),
        ("tensorrt", ["tensorrt", "tensorrt_rtx"], "tensorrt-rtx is installed: pip install"),
        ("tensorrt", ["cuda.bindings.driver"], "cuda-python is missing: pip install cuda-python"),
        ("tensorrt", [], "no NVIDIA driver: install|sees no GPU"),
    ],
)
def test_what_is_missing_is_named(everything, monkeypatch, backend_name, absent, complaint):
    if backend_name == "tensorrt":
        pytest.importorskip("tensorrt_rtx")
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(foretree.ForetreeError, match=complaint):
        foretree.load(everything, backend=backend_name)


@pytest.mark.parametrize(
    ("backend_name", "version", "needed"), [("onnx", "1.24.4", "1.25"), ("cuda", "1.29.0", "1.30")]
)
def test_an_onnx_runtime_that_is_too_old(everything, monkeypatch, backend_name, version, needed):
    monkeypatch.setattr("onnxruntime.__version__", version)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(foretree.ForetreeError, match=f"needs ONNX Runtime {needed} or later, not {version}"):
        foretree.load(everything, backend=backend_name)
    foretree.load(everything, backend="cpu").close()


def test_a_back_end_that_the_bundle_lacks(bundles):
    with pytest.raises(foretree.ForetreeError, match="--backend cuda"):
        foretree.load(bundles("int4"), backend="cuda")
    with pytest.raises(foretree.ForetreeError, match="bf16 on a CPU"):
        foretree.load(bundles("none", "onnx", "bf16"))


def test_a_stale_or_damaged_cache_entry_is_not_trusted():
    entry = CacheEntry("tensorrt", ["graph"], ["10.15"])
    assert entry.read() is None
    entry.write(memoryview(b"plan"))
    assert entry.read() == b"plan"
    upgraded = CacheEntry("tensorrt", ["graph"], ["11.0"])
    assert (upgraded.path, upgraded.read()) == (entry.path, None)
    whole = entry.path.read_bytes()
    for damaged in b"", whole[:-1], b"x" + whole[1:]:
        entry.path.write_bytes(damaged)
        assert entry.read() is None


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    entry = CacheEntry("tensorrt", 1, 1)
    entry.write(memoryview(b"plan"))
    assert entry.read() is None
