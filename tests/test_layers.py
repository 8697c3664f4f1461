"""Each folder imports only what docs/architecture.md allows."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HEAVY = ("torch", "transformers", "onnx", "onnx_ir", "onnxscript", "huggingface_hub", "safetensors")
ALLOWED = {
    "models": ["torch"],
    "graphs": ["torch", "foretree.models"],
    "kernels": [],
    "export": [
        *(set(HEAVY) - {"transformers"}),
        "foretree.graphs",
        "foretree.models",
        "foretree.kernels",
        "foretree.runtime",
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
