"""Each family against transformers, on tiny random checkpoints. Windows are short, so that trees cross them."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import foretree
from foretree.export import export
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from foretree.export.quantize.streaming import StreamedWeights, empty_caches, rows_of
from foretree.models import build_model
from foretree.models.config import UnsupportedModelError
from support import (
    FAMILIES,
    MULTIPLIERS,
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


class Multiplying(StreamedWeights):
    def multiply(self, x, parts, stream):
        return x @ self.stacked(parts).T


def torch_logits(folder):
    source, texts = SourceModel(Checkpoint(folder), None), [TOKENS[:9], TOKENS]
    with Multiplying(source.parameters):
        return source.model(rows_of(texts), empty_caches(source.sizes, texts)).logits[9:]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_torch_form_that_calibration_uses(tmp_path, family):
    folder = save(tiny_model(family=family, **FAMILIES[family]), tmp_path)
    np.testing.assert_allclose(torch_logits(folder), expected_logits(folder), atol=3e-4)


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


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granite", MULTIPLIERS | {"mlp_bias": True, "attention_bias": True}),
        ("granitemoeshared", MULTIPLIERS | {"shared_intermediate_size": 20}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_conv_bias": False}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": False}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": True}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 75}}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 3.0, "truncate": False, "beta_slow": 2.0}}),
    ],
)
def test_other_settings_and_stacked_experts(tmp_path, family, changes):
    model = tiny_model(family=family, **FAMILIES.get(family, {}) | changes)
    folder = save(model, tmp_path, save_original_format=False)
    np.testing.assert_allclose(torch_logits(folder), expected_logits(folder), atol=3e-4)


SMALL_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("whole", "family", "tower"),
    [
        ("qwen3_5", "qwen3_5_text", {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "out_hidden_size": 72}),
        ("gemma4", "gemma4_text", SMALL_TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16}),
        ("mistral3", "ministral3", SMALL_TOWER | {"model_type": "pixtral"}),
        ("lfm2_vl", "lfm2", SMALL_TOWER),
    ],
)
def test_the_text_part_of_a_multimodal_checkpoint(tmp_path, caplog, whole, family, tower):
    text = tiny_model(family=family, pad_token_id=2, **FAMILIES[family]).config
    tied = {"tie_word_embeddings": text.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(whole, text_config=text.to_dict(), vision_config=tower, **tied)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    expected = model(input_ids=torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(torch_logits(save(model, tmp_path)), expected, atol=3e-4)
    assert "not used" not in caplog.text


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        ("gemma4_text", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "a layer of each type"),
        ("granitemoehybrid", {"time_step_limit": [0.1, 2]}, "time_step_limit"),
        ("granitemoehybrid", {"mamba_n_heads": 7}, "mamba_n_heads"),
        ("lfm2", {"layer_types": ["conv", "conv"]}, "no attention layer"),
        ("lfm2", {"conv_L_cache": 17}, "conv_L_cache must be from 1 to 16"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("olmoe", {"num_experts_per_tok": 20}, "num_experts_per_tok must be from 1 to 19"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "must divide"),
    ],
)
def test_a_setting_that_cannot_run_is_refused_by_name(family, changes, complaint):
    with pytest.raises(UnsupportedModelError, match=complaint):
        build_model(tiny_model(family=family, **FAMILIES[family]).config.to_dict() | changes)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_only_plain_attention_drafts_for_itself(tmp_path, family):
    folder = save(tiny_model(family=family, **FAMILIES[family]), tmp_path / "checkpoint")
    with pytest.raises(foretree.ForetreeError, match="cannot draft for itself"):
        export(folder, tmp_path / "bundle", draft="self:skip", progress=False)


@pytest.mark.slow
def test_longrope_stops_at_its_original_context(families):
    with foretree.load(families("phi3", "none")[1]) as model:
        assert model.context == 200


@pytest.mark.parametrize(
    ("family", "complaint"),
    [
        ("mixtral", "mixture of experts"),
        ("qwen2_moe", "mixture of experts"),
        ("mamba2", "recurrent"),
        ("qwen3_next", "recurrent"),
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
