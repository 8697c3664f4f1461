import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Under `python -m pytest`, transformers would take our folder kernels/ for the package of that name.
sys.path[:] = [path for path in sys.path if not Path(path, "kernels", "layout.py").exists()]

import functools
import importlib.util
import io
import logging
import shutil
import tarfile

import pytest
import transformers

import encoders
import foretree
import heads
import shipped
import support
from foretree.cli import main
from foretree.export import export
from foretree.export.lowering.trace import trace

transformers.logging.disable_progress_bar()


def pytest_ignore_collect(collection_path, config):
    """A machine for `pytest -m gpu` need not have the packages of the server or of grammars."""
    needs = {"server": ["fastapi", "openai", "jsonschema"], "test_grammar.py": ["llguidance", "jsonschema"]}
    needs["chat"] = needs["clients"] = [*needs["test_grammar.py"], "openai"]
    needs["speech"], needs["pictures"] = [*needs["server"], "av"], [*needs["server"], "PIL"]
    needs["test_senses.py"] = ["av", "PIL"]
    needs["test_grammar_limits.py"] = needs["test_grammar.py"]
    lacking = not all(map(importlib.util.find_spec, needs.get(collection_path.name, [])))
    return True if lacking and "gpu" in config.option.markexpr else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("download"):
            item.add_marker("slow")
    items.sort(key=lambda item: item.path.parent.name == "native")  # last, since CI makes their builds meanwhile


@pytest.fixture(scope="session", autouse=True)
def traces_are_shared():
    """Tracing is most of a tiny export, and does not depend on the weights."""
    known = {}

    def shared(signature):
        if signature.model is None:
            return trace(signature)
        compute = signature.compute
        given = getattr(compute, "args", None) or [cell.cell_contents for cell in compute.__closure__]
        key = (
            repr([signature.inputs, signature.outputs, [each for each in given if isinstance(each, int)]]),
            repr(
                [
                    [type(own), *(item for item in vars(own).items() if item[0][0] != "_")]
                    for own in signature.model.modules()
                ]
            ),
            *((name, own.shape) for name, own in signature.model.named_parameters()),
            *(own.numpy().tobytes() for own in signature.model.buffers()),
        )
        if key not in known:
            known[key] = trace(signature)
        return known[key]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("foretree.export.writer.trace", shared)
        yield


@pytest.fixture(autouse=True)
def no_built_in_drafter_fails(caplog):
    """It would only be logged. A test that expects one clears the log."""
    yield
    errors = [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert [message for message in errors if message.startswith("drafter ")] == []


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)


@pytest.fixture(scope="session")
def reference():
    return support.tiny_model()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, reference):
    return support.save(reference, tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def own_checkpoint(tmp_path, checkpoint):
    return shutil.copytree(checkpoint, tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def draft_checkpoint(tmp_path_factory, reference):
    return support.save(support.blurred(reference), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def bundles(tmp_path_factory, checkpoint, draft_checkpoint):
    """Exports the tiny pair at a quantization, once."""
    folder = tmp_path_factory.mktemp("bundles")

    def bundle(quant, backend="cpu", precision=None):
        if not (path := folder / f"{quant}-{backend}-{precision}").exists():
            settings = {"quant": quant, "backend": backend, "precision": precision, "effort": "fast"}
            export(checkpoint, path, draft=draft_checkpoint, progress=False, **settings)
        return path

    return bundle


@pytest.fixture
def backend(request, monkeypatch, tmp_path_factory, private_cache):
    """Our kernels, unless the test is marked with one of support's lists of back ends."""
    name = getattr(request, "param", "cpu")
    if name in ("cuda", "tensorrt"):
        if lack := support.lack_of(name):
            pytest.skip(lack)
        monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path_factory.getbasetemp() / "engines")
    monkeypatch.setattr(support.Logprobs, "tolerance", 0 if name == "cpu" else support.MARGINS["fp32"])
    return name


@pytest.fixture
def bundle(bundles, backend):
    return bundles("int4") if backend == "cpu" else bundles("none", backend, "fp32")


@pytest.fixture
def own_bundle(tmp_path, bundle):
    return shutil.copytree(bundle, tmp_path / "bundle")


@pytest.fixture
def model(bundle, backend):
    with foretree.load(bundle, threads=2, backend=backend) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def smollm_portable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    settings = {"backend": "onnx", "context": 256, "warm": 0, "effort": "fast", "progress": False}
    return export("HuggingFaceTB/SmolLM2-135M-Instruct", folder, **settings)


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A family's tiny checkpoint, and its bundle for our kernels and stock operators."""

    @functools.cache
    def exported(family, quant):
        folder = tmp_path_factory.mktemp(family)
        checkpoint = support.save(support.tiny_model(family=family, **support.FAMILIES[family]), folder / "checkpoint")
        settings = {"quant": quant, "backend": "cpu,onnx", "precision": "fp32" if quant == "none" else "fp16"}
        return checkpoint, export(checkpoint, folder / "bundle", progress=False, **settings)

    return exported


@pytest.fixture(scope="session")
def shipping(tmp_path_factory):
    """A bundle with the random drafter that ships with its family: "mtp" or "assistant"."""

    @functools.cache
    def exported(kind, quant):
        target, draft = shipped.save_both(kind, folder := tmp_path_factory.mktemp(kind))
        settings = {"quant": quant, "backend": "cpu,onnx", "precision": "fp32" if quant == "none" else "fp16"}
        return export(target, folder / "bundle", draft=draft, progress=False, **settings)

    return exported


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """What release 02fe071 wrote."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).parent / "release" / "02fe071.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def t5():
    return encoders.tiny_t5(**encoders.FLAN)


@pytest.fixture(scope="session")
def t5_checkpoint(tmp_path_factory, t5):
    return encoders.save_t5(t5, tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="session")
def t5_bundle(tmp_path_factory, t5, t5_checkpoint):
    """With a draft, for our kernels and stock operators."""
    folder = tmp_path_factory.mktemp("t5")
    draft = encoders.save_t5(encoders.blurred_t5(t5, **encoders.FLAN), folder / "draft")
    settings = {"quant": "none", "backend": "cpu,onnx", "precision": "fp32", "context": 256, "progress": False}
    return export(t5_checkpoint, folder / "bundle", draft=draft, **settings)


@pytest.fixture(scope="session")
def sensing(tmp_path_factory):
    """Whisper or SmolVLM at int8, for our kernels and stock operators."""

    @functools.cache
    def exported(family):
        checkpoint = encoders.save_sensing(family, (folder := tmp_path_factory.mktemp(family)) / "checkpoint")
        return export(checkpoint, folder / "bundle", quant="int8", backend="cpu,onnx", progress=False)

    return exported


@pytest.fixture(scope="session")
def deep_checkpoint(tmp_path_factory):
    return support.save(heads.deep_model(), tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="session")
def headed(tmp_path_factory, deep_checkpoint):
    """A bundle with a random head of some kind, or with a draft that begins with "self:"."""

    @functools.cache
    def exported(kind, quant):
        folder = tmp_path_factory.mktemp("headed")
        if kind.startswith("self:"):
            return export(deep_checkpoint, folder / "bundle", draft=kind, quant=quant, progress=False)
        settings = {"quant": quant, "backend": "cpu,onnx", "precision": "fp32" if quant == "none" else "fp16"}
        head = heads.save_head(kind, folder / "head")
        return export(deep_checkpoint, folder / "bundle", draft=head, progress=False, **settings)

    return exported
