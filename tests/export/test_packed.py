"""GPTQ, AWQ and compressed-tensors checkpoints read as the weights that were packed, or are refused in one line."""

import json
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import foretree
from foretree.export import export
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from support import FAMILIES, edit_json, logits_of, random_tokens, save, tiny_model

Q = "model.layers.0.self_attn.q_proj"
LATE = pytest.mark.slow  # found only after the tracing


def gptq(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False} | changes


def awq(**changes):
    return {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"} | changes


def compressed(scheme={}, **changes):  # noqa: B006
    weights = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": True, "type": "int"} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None} | scheme}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def words(rows, bits):
    """Each row becomes one long number, with its first level in the lowest bits."""
    size = -(-rows.shape[1] * bits // 32) * 4
    numbers = [sum(level << bits * at for at, level in enumerate(row)) for row in rows.tolist()]
    return torch.tensor(np.stack([np.frombuffer(number.to_bytes(size, "little"), "<i4") for number in numbers]))


def pack(matrix, settings):
    """A matrix's stored tensors, and the weights that they stand for."""
    method, (outputs, inputs) = settings["quant_method"], matrix.shape
    own = settings["config_groups"]["group_0"]["weights"] if "config_groups" in settings else settings
    bits, size = own.get("bits") or own["num_bits"], max(own["group_size"] or 0, 0) or inputs
    shuffled = own.get("desc_act") or own.get("actorder")
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)).int() // size
    shape = outputs, int(groups.max()) + 1
    scales = ((1 + torch.rand(shape)) * matrix.std() * 4 / 2**bits).half()
    zeros = torch.full(shape, 1 << bits - 1) if own.get("symmetric") else torch.randint(1 << bits, shape)
    levels = ((matrix / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1).long()
    if method == "gptq":
        stored = zeros if settings.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 2**bits
        parts = {"qweight": words(levels, bits).T, "qzeros": words(stored.T, bits), "scales": scales.T, "g_idx": groups}
    elif method == "awq":
        order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        parts = {"qweight": words(levels[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}
    else:
        parts = {
            "weight_packed": words(levels, bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(matrix.shape),
        }
        parts |= {} if own["symmetric"] else {"weight_zero_point": words(zeros.T, bits).T}
        parts |= {"weight_g_idx": groups} if shuffled else {}
    return parts, (levels - zeros[:, groups]) * scales[:, groups].float()


def quantized(folder, settings, family="llama", changes={}, own={}):  # noqa: B006
    """Saves a tiny model so, and returns it with the weights that were kept. `own` are one module's settings."""
    model = tiny_model(family=family, intermediate_size=96, num_hidden_layers=1)
    tensors = safetensors.torch.load((save(model, folder) / "model.safetensors").read_bytes())
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and ".0." in name:
            matrix, module = parameter.T if family == "gpt2" else parameter, name.removesuffix(".weight")
            parts, kept = pack(matrix, settings | own.get(module, {}))
            matrix.copy_(kept)
            tensors |= {name: None} | {f"{module}.{part}": tensor for part, tensor in parts.items()}
    tensors = {name: tensor.contiguous() for name, tensor in (tensors | changes).items() if tensor is not None}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return model


def assert_reads_as(folder, model):
    checkpoint, expected = Checkpoint(folder), model.state_dict()
    assert {name: entry.shape for name, entry in checkpoint.entries.items()} == {
        name: tensor.shape for name, tensor in expected.items()
    }
    assert all(checkpoint.tensor(name).equal(tensor) for name, tensor in expected.items())
    assert checkpoint.quantization and SourceModel(checkpoint, None).parameters.shapes


@pytest.mark.parametrize(
    "settings",
    [
        *(gptq(bits=bits) for bits in (2, 3, 4, 8)),
        gptq(desc_act=True),
        gptq(group_size=-1),
        gptq(group_size=64, checkpoint_format="gptq_v2"),
        awq(),
        compressed(),
        compressed(symmetric=False, actorder="group"),
        compressed(num_bits=8, strategy="channel", group_size=None),
    ],
    ids=lambda settings: str(list(settings.values()))[:200],
)
def test_the_weights_are_those_that_were_packed(tmp_path, settings):
    assert_reads_as(tmp_path, quantized(tmp_path, settings))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_moe"])
def test_hybrids_and_mixtures(tmp_path, family):
    save(tiny_model(family=family, **FAMILIES[family]), tmp_path)
    expected, stored = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes()), {}
    for name, tensor in expected.items():
        parts = {"weight": tensor}
        if name.endswith(("proj.weight", "qkv.weight")):
            parts, expected[name] = pack(tensor, awq())
        stored |= {re.sub("weight$", part, name): own.contiguous() for part, own in parts.items()}
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config=awq())
    checkpoint = SourceModel(Checkpoint(tmp_path), None).checkpoint
    torch.testing.assert_close({name: checkpoint.tensor(name) for name in checkpoint.entries}, expected)


def test_gptq_of_transposed_matrices_and_of_mixed_widths(tmp_path):
    assert_reads_as(tmp_path / "a", quantized(tmp_path / "a", gptq(), "gpt2"))
    own = {Q: {"bits": 8, "group_size": 16}}
    assert_reads_as(tmp_path / "b", quantized(tmp_path / "b", gptq(dynamic=own), own=own))


@pytest.mark.parametrize(
    ("settings", "file", "older", "weights"),
    [
        (gptq(), "quantize_config.json", {"bits": 4, "group_size": 32}, "gptq_model-4bit-32g.safetensors"),
        (awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "model.safetensors"),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, settings, file, older, weights):
    model = quantized(tmp_path, settings, changes={f"{Q}.g_idx": None})
    edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / file).write_text(json.dumps(older))
    (tmp_path / "model.safetensors").rename(tmp_path / weights)
    assert_reads_as(tmp_path, model)


@pytest.mark.slow
def test_an_export(tmp_path):
    theirs, tokens = quantized(tmp_path / "gptq", gptq(desc_act=True)), random_tokens(30)
    expected = theirs(torch.tensor([tokens])).logits[0].numpy()
    with foretree.load(export(tmp_path / "gptq", tmp_path / "bundle", progress=False)) as model:
        assert model.info.quant == "int8"
        assert np.linalg.norm(logits_of(model, tokens) - expected) < 0.04 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("packed", "stated", "changes", "complaint"),
    [
        (gptq(), {"quant_method": "bitsandbytes"}, {}, "quant_method 'bitsandbytes' is not supported"),
        (gptq(), "gptq", {}, "quant_method None"),
        (gptq(), gptq(bits=5), {}, "bits = 5"),
        (gptq(), gptq(checkpoint_format="marlin"), {}, "checkpoint_format = 'marlin'"),
        (gptq(), gptq(bits=8), {}, "settings imply"),
        (gptq(), gptq(group_size=64), {}, "settings imply"),
        (gptq(), awq(), {}, "settings imply"),
        (gptq(), compressed(), {}, "no tensor weight_packed"),
        (gptq(), None, {f"{Q}.qzeros": None}, f"lacks the tensor {Q}.qzeros"),
        (gptq(), None, {f"{Q}.weight": torch.ones(64, 64)}, "beside qweight"),
        (gptq(desc_act=True), None, {f"{Q}.g_idx": None}, f"lacks the tensor {Q}.g_idx"),
        pytest.param(gptq(), None, {f"{Q}.g_idx": torch.full([64], 2).int()}, "names a group outside", marks=LATE),
        pytest.param(gptq(), None, {f"{Q}.scales": torch.ones(2, 64) / 0}, "NaN or infinity", marks=LATE),
        (awq(), awq(version="gemv"), {}, "version = 'gemv'"),
        (awq(), None, {f"{Q}.qweight": None}, f"lacks the tensor {Q}.qweight"),
        (compressed(), compressed() | {"format": "float-quantized"}, {}, "format = 'float-quantized'"),
        (compressed(), compressed({"input_activations": {"num_bits": 8}}), {}, "input_activations"),
        (compressed(), compressed() | {"transform_config": {"config_groups": 1}}, {}, "transform_config"),
        (compressed(), compressed(symmetric=False), {}, "weight_zero_point"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_unsupported_or_damaged_is_named(tmp_path, run, packed, stated, changes, complaint):
    quantized(folder := tmp_path / "checkpoint", packed, changes=changes)
    edit_json(folder / "config.json", quantization_config=stated or packed)
    status, out, err = run("export", folder, "-o", tmp_path / "bundle", "--quiet")
    assert (status, out, err.count("\n"), list(tmp_path.iterdir())) == (1, "", 1, [folder]) and complaint in err


def save_fp8(folder, grid, scales_shape):
    """Returns the reference, which is transformers' own decoding."""
    save(tiny_model(), folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    levels, scales = (tensors[f"{Q}.weight"] * 900).to(torch.float8_e4m3fn), (1 + torch.rand(grid)) / 900
    tensors |= {f"{Q}.weight": levels, f"{Q}.weight_scale_inv": scales.view(scales_shape)}
    safetensors.torch.save_file(tensors | {f"{Q}.activation_scale": torch.ones(())}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    return lambda: Fp8Dequantize(None).convert({"weight": levels, "weight_scale_inv": scales})["weight"]


@pytest.mark.parametrize(("grid", "shape"), [((1, 1), ()), ((4, 2), (4, 2))])
def test_fp8_reads_as_in_transformers(tmp_path, caplog, grid, shape):
    expected = save_fp8(tmp_path, grid, shape)()
    source = SourceModel(Checkpoint(tmp_path), None)
    assert source.parameters.tensor(f"{Q}.weight").equal(expected)
    assert source.checkpoint.quantization == "FP8" and not caplog.text


def test_fp8_scales_that_do_not_fit_are_refused(tmp_path):
    save_fp8(tmp_path / "checkpoint", (3, 2), (3, 2))
    with pytest.raises(foretree.ForetreeError, match=r"q_proj.weight of .* scales of \(3, 2\) do not fit"):
        export(tmp_path / "checkpoint", tmp_path / "bundle", progress=False)
    assert not (tmp_path / "bundle").exists()
