"""The structure that docs/architecture.md describes: who imports whom, what is private, and constants stated once."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from foretree.kernels import layout
from foretree.runtime.bundle import constants, manifest

ROOT = Path(__file__).parents[1]
HEAVY = ("torch", "transformers", "onnx", "onnx_ir", "onnxscript", "huggingface_hub", "safetensors")
CONSTANTS = "foretree.kernels.layout", "foretree.runtime.bundle.constants"
ALLOWED = {
    "models": ["torch", *CONSTANTS],
    "graphs": ["torch", "foretree.models", *CONSTANTS],
    "kernels": [],
    "export": [
        *(set(HEAVY) - {"transformers"}),
        "foretree.graphs",
        "foretree.models",
        "foretree.kernels",
        "foretree.runtime",
        "foretree.version",
    ],
    "runtime": ["foretree.kernels"],
    "train": ["torch", "safetensors", "foretree.export", "foretree.models", "foretree.runtime"],
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    guarded = {name for path in paths for name in imports_of(path) if within(name, ["foretree", *HEAVY])}
    assert paths
    assert [name for name in guarded if not within(name, [f"foretree.{folder}", *ALLOWED[folder]])] == []


def modules():
    """By name."""
    for path in [path for folder in [*ALLOWED, "src/foretree"] for path in (ROOT / folder).rglob("*.py")]:
        name = path.relative_to(ROOT).with_suffix("").as_posix().removeprefix("src/foretree/").replace("/", ".")
        yield f"foretree.{name}".removesuffix(".__init__"), path


def test_there_is_no_import_cycle():
    """Imports inside functions and for type checkers count too."""
    paths = dict(modules())
    graph = {
        name: {imported if imported in paths else imported.rpartition(".")[0] for imported in imports_of(path)}
        & paths.keys()
        for name, path in paths.items()
    }
    assert "foretree.runtime.loop" in graph["foretree.runtime.scheduler"]
    graphlib.TopologicalSorter(graph).prepare()


def foreign_private_names(source):
    """Underscored attributes that a file uses on another object, and does not define."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {
        "_replace",
        "_fields",
        "_attn_implementation",
    }
    return sorted({node.attr for node in attributes if ast.unparse(node.value) != "super()"} - own)


def test_no_file_uses_the_private_fields_of_anothers_class():
    """So only kv_cache.py changes what is cached, and `internals_of` is the one way into a Model."""
    assert foreign_private_names("model._scheduler.close(); self._own") == ["_scheduler"]
    paths = [*dict(modules()).values(), *ROOT.glob("bench/*.py"), *ROOT.glob("examples/*.py")]
    found = {path.name: names for path in paths if (names := foreign_private_names(path.read_text("utf-8")))}
    assert found == {}


def test_the_loop_reads_no_clock():
    assert not any(within(name, ["time"]) for name in imports_of(ROOT / "runtime" / "loop.py"))


def test_python_and_the_kernels_agree_on_their_constants():
    stated = dict(re.findall(r"constexpr int (k\w+) = (\d+);", (ROOT / "kernels" / "kernels.h").read_text()))
    ours = {"kMaxTaps": layout.MAX_TAPS, "kMaxExperts": layout.MAX_EXPERTS, "kPanel": layout.PANEL}
    ours |= {"kBlock": layout.BLOCK, "kMaxHead": layout.MAX_HEAD_DIM, "kScaleRows": layout.SCALE_ROWS}
    ours |= {"kBiasMargin": layout.BIAS_MARGIN}
    assert {name: int(stated[name]) for name in ours} == ours


def test_both_runtimes_agree_on_their_constants():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "native").rglob("*.h"))
    stated = dict(re.findall(r"\b(k[A-Z]\w+) = (\d+)[,;]", source))
    ours = {"kMaxRows": constants.MAX_ROWS, "kMaxPicks": constants.MAX_PICKS, "kFormat": manifest.FORMAT}
    assert {name: int(stated[name]) for name in ours} == ours
    assert [name for name in manifest.FEATURES if f'"{name}"' not in source] == []


def test_running_imports_nothing_heavy_and_keeps_telemetry_off(bundle, tmp_path):
    script = f"""
import sys, foretree.cli
foretree.cli.main(["generate", {str(bundle)!r}, "hello", "--max-tokens", "3"])
assert not sys.modules.keys() & {set(HEAVY)!r}
"""
    # With telemetry on, ONNX Runtime keeps a device id and a queue of events under the home folder.
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, cwd=tmp_path)
    assert list(tmp_path.rglob("*")) == []


@pytest.mark.slow
def test_the_gpu_tests_and_benchmark_need_no_package_of_the_server_or_of_grammars(tmp_path):
    absent = ["fastapi", "starlette", "uvicorn", "prometheus_client", "openai", "jsonschema", "llguidance"]
    start = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); "
    tests = start + "runpy.run_module('pytest', run_name='__main__')"
    done = subprocess.run([sys.executable, "-Pc", tests, "-qm", "gpu", "--collect-only"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0 and done.stdout.count(b"::test_") > 100
    benchmark = start + f"runpy.run_path({str(ROOT / 'bench' / 'gpu.py')!r}, run_name='__main__')"
    flags = "--backend", "onnx", "--size", "tiny", "--skip-tests"
    assert b"speculation" in subprocess.check_output([sys.executable, "-c", benchmark, *flags], cwd=tmp_path)
