"""Unquantized exports against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

import foretree
from foretree.export import export
from support import PROMPT, logits_of, quick, random_tokens, save, tiny_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "grouped heads": ({}, torch.float32, {}),
    "tied, bf16, sharded": (
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        torch.bfloat16,
        {"max_shard_size": "40KB"},
    ),
    "biases, odd sizes, fp16": (
        {"attention_bias": True, "mlp_bias": True, "hidden_size": 36, "head_dim": 10, "num_key_value_heads": 1},
        torch.float16,
        {},
    ),
    "llama3 rope": ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}, torch.float32, {}),
    "linear rope": (
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 2000.0, "factor": 4.0}},
        torch.float32,
        {},
    ),
}


def assert_matches_transformers(folder, bundle):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    tokens = random_tokens(150)
    expected = reference(torch.tensor([tokens])).logits[0]
    export(folder, bundle, quant="none", backend=["cpu", "onnx"], precision="fp32", progress=False)
    for backend in "cpu", "onnx":
        with foretree.load(bundle, backend=backend) as model:
            np.testing.assert_allclose(logits_of(model, tokens), expected, atol=2e-4)
            scores = expected.log_softmax(1)[range(149), tokens[1:]]
            np.testing.assert_allclose(model.score(tokens), scores, atol=2e-4)
            prompt = model.tokenize(PROMPT)
            greedy = reference.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, len(prompt) :]
            assert model.generate(PROMPT, max_tokens=40).tokens == greedy.tolist()


@pytest.mark.parametrize("variant", quick(VARIANTS, "grouped heads"))
def test_matches_transformers(tmp_path, variant):
    changes, dtype, saving = VARIANTS[variant]
    folder = save(tiny_model(**changes).to(dtype), tmp_path / "checkpoint", **saving)
    assert (folder / "model.safetensors.index.json").exists() == bool(saving)
    assert_matches_transformers(folder, tmp_path / "bundle")


@pytest.mark.slow
def test_rope_scaling_as_older_configs_state_it(own_checkpoint, tmp_path):
    config = json.loads((own_checkpoint / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 700, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (own_checkpoint / "config.json").write_text(json.dumps(config))
    assert_matches_transformers(own_checkpoint, tmp_path / "bundle")


@pytest.mark.parametrize(("quant", "bound"), [("int8", 0.05), ("int4", 0.45)])
def test_quantized_logits_stay_close(bundles, reference, quant, bound):
    tokens = random_tokens(100)
    expected = reference(torch.tensor([tokens])).logits[0].numpy()
    with foretree.load(bundles(quant)) as model:
        assert np.linalg.norm(logits_of(model, tokens) - expected) < bound * np.linalg.norm(expected)
