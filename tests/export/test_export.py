import json
import shutil
import signal
import subprocess
import sys
import time

import onnx
import pytest
import safetensors.torch
import torch

import foretree
from foretree import ForetreeError
from foretree.export import export
from foretree.export.quantize.rounding import quantize
from foretree.kernels.layout import DOMAIN
from foretree.runtime.bundle.manifest import read_manifest
from support import CONTEXT, PROMPT, edit_json, save, tiny_model


def assert_refused(tmp_path, complaint, model, **options):
    before = set(tmp_path.rglob("*"))
    with pytest.raises(ForetreeError, match=complaint):
        export(model, tmp_path / "bundle", progress=False, **options)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE scaling 'dynamic'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "no factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_size": "64"}, "hidden_size must be of type int"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 100}, r"gate_proj.weight .* \(136, 64\).* \(100, 64\)"),
    ],
    ids=str,
)
def test_unsupported_configs_are_named(tmp_path, own_checkpoint, changes, complaint):
    edit_json(own_checkpoint / "config.json", **changes)
    assert_refused(tmp_path, complaint, own_checkpoint)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_missing_or_cut_file(tmp_path, own_checkpoint, name, kept):
    path = own_checkpoint / name
    whole = path.read_bytes()
    path.unlink()
    if kept is not None:
        path.write_bytes(whole[: int(len(whole) * kept)])
    assert_refused(tmp_path, name.removesuffix(".json"), own_checkpoint)


def test_a_missing_shard_or_checkpoint(tmp_path, reference):
    folder = save(reference, tmp_path / "sharded", max_shard_size="100KB")
    (shard := sorted(folder.glob("model-*"))[1]).unlink()
    assert_refused(tmp_path, f"lacks the file {shard.name}", folder)
    assert_refused(tmp_path, "no checkpoint at", tmp_path / "absent")
    assert_refused(tmp_path, "no checkpoint at", "./absent")


@pytest.mark.parametrize(
    ("harm", "complaint"), [(lambda weight: weight / 0, "NaN or infinity"), (torch.Tensor.int, "I32")]
)
def test_bad_weights(tmp_path, own_checkpoint, harm, complaint):
    tensors = safetensors.torch.load((own_checkpoint / "model.safetensors").read_bytes())
    tensors["lm_head.weight"] = harm(tensors["lm_head.weight"])
    safetensors.torch.save_file(tensors, own_checkpoint / "model.safetensors")
    assert_refused(tmp_path, f"lm_head.weight .*{complaint}", own_checkpoint)


@pytest.mark.parametrize(
    ("name", "value"), [("quant", "int3"), ("context", 0), ("context", CONTEXT + 1), ("backend", "tpu"), ("warm", -1)]
)
def test_bad_arguments(tmp_path, checkpoint, name, value):
    assert_refused(tmp_path, f"{name}.*{value}", checkpoint, **{name: value})


def test_a_destination_that_is_no_bundle_is_left_alone(tmp_path, checkpoint, own_bundle):
    (own_bundle / "notes.txt").write_text("mine")
    assert_refused(tmp_path, "holds notes.txt", checkpoint)
    (own_bundle / "manifest.json").write_text('{"name": "a web app"}')
    assert_refused(tmp_path, "not a bundle", checkpoint)
    shutil.rmtree(own_bundle)
    own_bundle.write_text("a file")
    assert_refused(tmp_path, "not a bundle", checkpoint)
    with pytest.raises(ForetreeError, match="cannot export"):
        export(checkpoint, own_bundle / "below a file")


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=repr)
def test_a_failed_export_keeps_the_old_bundle(tmp_path, checkpoint, own_bundle, monkeypatch, failure):
    def fail(path):
        raise failure

    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    monkeypatch.setattr("foretree.runtime.bundle.manifest.File.of", fail)
    with pytest.raises((KeyboardInterrupt, ForetreeError)):
        export(checkpoint, own_bundle, progress=False)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_an_export_that_is_killed(tmp_path, checkpoint, ending):
    command = [sys.executable, "-m", "foretree", "export", checkpoint, "-o", tmp_path / "bundle", "--quiet"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not any(tmp_path.glob("*/new/*")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(ending)
        complaint = process.stderr.read()
    if ending == signal.SIGTERM:
        assert (complaint, list(tmp_path.iterdir())) == ("foretree: interrupted\n", [])
    else:
        assert not (tmp_path / "bundle").exists()
        export(checkpoint, tmp_path / "bundle", progress=False)
        assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


CTRL_C_INSIDE_TORCH = """
import functools, signal, sys, torch
from foretree.cli import main

# safetensors reads through this, from torch's C++, which replaces any error with its own.
read = torch.UntypedStorage.__getitem__
scope = {"__name__": "torch.storage", "read": read, "send": functools.partial(signal.raise_signal, signal.SIGINT)}
torch.UntypedStorage.__getitem__ = eval("lambda self, at: (at == 0 and send(), read(self, at))[1]", scope)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_an_export_that_is_interrupted_inside_torch(tmp_path, checkpoint):
    command = [sys.executable, "-c", CTRL_C_INSIDE_TORCH, "export", checkpoint, "-o", "bundle", "--quiet"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (130, "foretree: interrupted\n", [])


def test_files_as_people_save_them_and_replacing_a_bundle(own_checkpoint, own_bundle, bundle, draft_checkpoint, capsys):
    for path in [*own_checkpoint.glob("*.json"), own_checkpoint / "chat_template.jinja"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    export(own_checkpoint, own_bundle, draft=draft_checkpoint, effort="fast")
    ours, clean = read_manifest(own_bundle), read_manifest(bundle)
    assert (ours.files, ours.text) == (clean.files, clean.text)
    assert "cpu draft           100%" in capsys.readouterr().err


@pytest.mark.slow
def test_a_huge_context_a_tied_head_and_generation_defaults(tmp_path):
    folder = save(tiny_model(max_position_embeddings=10**7, tie_word_embeddings=True), tmp_path / "checkpoint")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=3.0, top_k=50, eos_token_id=[0, 1])
    manifest = read_manifest(bundle := export(folder, tmp_path / "bundle", progress=False))
    assert (manifest.target.context, manifest.text.end_tokens) == (8192, [0, 1])
    stored = manifest.lowerings["cpu"].graphs["target"].weights.tensors
    assert sum(name.endswith(".values") for name in stored) == 2 * 4 + 1
    with foretree.load(bundle) as model:
        stated = model.generate(PROMPT, max_tokens=20, seed=1, temperature=3.0, top_k=50).tokens
        assert model.generate(PROMPT, max_tokens=20, seed=1).tokens == stated
        assert model.generate(PROMPT, max_tokens=20, seed=1, top_k=0).tokens != stated
        with pytest.raises(ForetreeError, match="no draft model"):
            model.generate(PROMPT, drafter="model")


def test_model_graphs_hold_only_our_operators_and_no_paths(bundles, checkpoint):
    for quant in "int4", "none":
        for name in "target", "draft":
            graph = onnx.load(bundles(quant) / "cpu" / f"{name}.onnx", load_external_data=False).graph
            assert {node.domain for node in graph.node} == {DOMAIN}
            assert len(graph.node) <= 5 * 2 + 3
        for path in bundles(quant).rglob("*.*"):
            assert str(checkpoint.parent).encode() not in path.read_bytes()
            assert b'.py"' not in path.read_bytes()
    assert json.loads((bundles("int4") / "manifest.json").read_text())["format"] == 1


def test_int4_beats_rounding_to_the_largest_weight():
    weights = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    weights[0] = 0
    levels, scales = quantize(weights, 128, 4)
    step = weights.abs().amax(1, keepdim=True).clamp(min=1e-9) / 7
    assert (levels * scales - weights).norm() < 0.85 * ((weights / step).round() * step - weights).norm()


@pytest.mark.slow
def test_a_model_that_would_overflow_fp16_is_refused(tmp_path):
    model = tiny_model(family="gemma2", head_dim=16)
    model.model.layers[0].post_feedforward_layernorm.weight.add_(40000)
    assert_refused(tmp_path, "too large for fp16.*bf16", save(model, tmp_path / "checkpoint"), backend="onnx")
