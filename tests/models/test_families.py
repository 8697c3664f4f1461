"""Each family against transformers, on tiny random checkpoints. Windows are short, so that trees cross them."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import foretree
from foretree.export import export
from foretree.models import build_model
from foretree.models.base import Rows
from foretree.models.config import UnsupportedModelError
from support import (
    FAMILIES,
    RandomTrees,
    assert_same_until_a_tie,
    logits_of,
    on_portable_backends,
    outcome,
    quick,
    random_tokens,
    save,
    tiny_model,
)

TOKENS = random_tokens(150)


def expected_logits(folder):
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return reference(torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.parametrize("family", quick(FAMILIES, "gemma3_text"))
def test_on_our_kernels(families, family):
    folder, bundle = families(family, "none")
    with foretree.load(bundle, backend="cpu") as model:
        np.testing.assert_allclose(logits_of(model, TOKENS), expected_logits(folder), atol=3e-4)
        assert np.array_equal(logits_of(model, TOKENS, chunk=1), logits_of(model, TOKENS))


@on_portable_backends
@pytest.mark.parametrize("family", quick(FAMILIES, "gemma3_text"))
def test_on_stock_operators(families, family, backend):
    folder, bundle = families(family, "none")
    with foretree.load(bundle, backend=backend) as model:
        np.testing.assert_allclose(logits_of(model, TOKENS), expected_logits(folder), atol=3e-4)
        answer = model.generate(TOKENS[:30], max_tokens=40, temperature=1, seed=0, ignore_eos=True).tokens
        assert_same_until_a_tie(
            model, TOKENS[:30], 0.001, 1, max_tokens=40, drafter=RandomTrees(answer), tree=(2, 2, 1, 1, 1, 1)
        )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_quantized_it_stays_close_and_trees_roll_back_exactly(families, family):
    folder, bundle = families(family, "int8")
    expected = expected_logits(folder)
    for backend in "onnx", "cpu":
        with foretree.load(bundle, backend=backend) as model:
            assert np.linalg.norm(logits_of(model, TOKENS) - expected) < 0.08 * np.linalg.norm(expected)
    with foretree.load(bundle, backend="cpu") as model:
        for length in 2, 29, 140:
            options = {"max_tokens": 50, "temperature": 1, "seed": 1, "logprobs": 1, "ignore_eos": True}
            plain = model.generate(TOKENS[:length], drafter="off", **options)
            model.reset()
            drafted = model.generate(
                TOKENS[:length], drafter=RandomTrees(plain.tokens), tree=(2, 2, 1, 1, 1, 1), **options
            )
            assert outcome(drafted) == outcome(plain) and drafted.stats.accepted > 10


@pytest.mark.parametrize("family", quick(FAMILIES, "gemma3_text"))
def test_the_torch_form_that_calibration_uses(families, family):
    folder, _ = families(family, "none")
    model, stored = (
        build_model(json.loads((folder / "config.json").read_text())),
        safetensors.torch.load_file(folder / "model.safetensors"),
    )
    weights = {name: stored[model.stored_names(name)[0]] for name, _ in model.named_parameters()}
    model.load_state_dict(
        {name: value.T if model.is_transposed(name) else value for name, value in weights.items()},
        strict=False,
        assign=True,
    )
    steps, live, sizes = torch.arange(150), torch.tensor([150]), model.dimensions
    rows = Rows(torch.tensor(TOKENS), steps, steps, steps * 0, live * 0, steps <= steps[:, None], live, steps, live)
    logits = model(rows, [torch.zeros(2, 1, sizes.kv_heads, 150, sizes.head_dim)] * sizes.layers).logits
    np.testing.assert_allclose(logits, expected_logits(folder), atol=3e-4)


@pytest.mark.slow
def test_gemma3_with_a_vision_tower_and_a_config_as_published(tmp_path):
    folder = save(tiny_model(family="gemma3_text", **FAMILIES["gemma3_text"]), tmp_path / "checkpoint")
    expected, config = expected_logits(folder), json.loads((folder / "config.json").read_text())
    for name in "rope_parameters", "layer_types", "_sliding_window_pattern", "tie_word_embeddings", "architectures":
        config.pop(name, None)
    config |= {
        "sliding_window_pattern": 2,
        "rope_theta": 900,
        "rope_local_base_freq": 50,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": config}
    (folder / "config.json").write_text(json.dumps(outer))
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file(
        {f"language_model.{name}": value for name, value in tensors.items()}, folder / "model.safetensors"
    )
    with foretree.load(export(folder, tmp_path / "bundle", quant="none", progress=False)) as model:
        np.testing.assert_allclose(logits_of(model, TOKENS), expected, atol=3e-4)


@pytest.mark.slow
def test_longrope_stops_at_its_original_context(families):
    with foretree.load(families("phi3", "none")[1]) as model:
        assert model.context == 200


@pytest.mark.parametrize(
    ("family", "complaint"),
    [
        ("mixtral", "mixture of experts"),
        ("qwen3_moe", "mixture of experts"),
        ("mamba2", "recurrent"),
        ("lfm2", "recurrent"),
    ],
)
def test_what_cannot_run_exactly_is_refused_by_name(family, complaint):
    with pytest.raises(UnsupportedModelError, match=f"'{family}' is not supported: it has .*{complaint}"):
        build_model(transformers.AutoConfig.for_model(family).to_dict())


def test_an_unknown_kind_of_layer_is_refused():
    config = tiny_model(family="qwen3").config.to_dict() | {"layer_types": ["full_attention", "linear_attention"]}
    with pytest.raises(UnsupportedModelError, match="linear_attention"):
        build_model(config)


@pytest.mark.download
def test_distilgpt2(tmp_path):
    name, text = "distilbert/distilgpt2", "The lighthouse keeper's day began before dawn, when"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"]
    with foretree.load(export(name, tmp_path, quant="none", warm=0, progress=False)) as model:
        np.testing.assert_allclose(logits_of(model, model.tokenize(text)), reference(prompt).logits[0], atol=2e-3)
        expected = reference.generate(prompt, max_new_tokens=30, do_sample=False)[0, prompt.shape[1] :]
        assert model.generate(text, max_tokens=30).tokens == expected.tolist()
