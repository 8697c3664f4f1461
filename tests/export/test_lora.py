"""An adapter is merged as PEFT merges it, or is refused in one line."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch

import foretree
import ggufs
from foretree.export import export
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from foretree.export.checkpoint.text import read_text_settings
from foretree.runtime.bundle.manifest import read_manifest
from support import (
    FAMILIES,
    TEMPLATE,
    VOCABULARY,
    edit_json,
    logits_of,
    random_tokens,
    save,
    tiny_model,
    tiny_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on tied embeddings and fan_in_fan_out

Q = "base_model.model.model.layers.0.self_attn.q_proj"
TIED, ENDS = {"tie_word_embeddings": True}, ["embed_tokens", "lm_head"]
GPT2 = {"family": "gpt2"} | TIED
# The base model's settings, the adapter's, and any new size of the vocabulary.
CASES = {
    "plain": ({}, {"target_modules": "all-linear"}),
    "rslora": ({}, {"use_rslora": True}),
    "dora": ({}, {"use_dora": True, "target_modules": ["q_proj", "down_proj", *ENDS]}),
    "patterns": ({}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 3.5}}),
    "some layers": ({}, {"layers_to_transform": [1]}),
    "conv1d": (GPT2, {"target_modules": "all-linear"}),
    "conv1d dora": (GPT2, {"target_modules": ["c_proj", "c_attn"], "fan_in_fan_out": True, "use_dora": True}),
    "conv1d and linear": ({"family": "gpt2"}, {"target_modules": ["c_proj", "lm_head", "wte", "wpe"]}),
    "fused": ({"family": "phi3"}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "biases": ({"family": "qwen2"}, {"bias": "all"}),
    "lora_bias": ({"family": "qwen2"}, {"lora_bias": True}),
    "embeddings": ({}, {"target_modules": ENDS}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied both": (TIED, {"target_modules": ENDS}),
    "saved": ({}, {"modules_to_save": [*ENDS, "norm"]}),
    "saved layer": ({}, {"modules_to_save": ["layers.1.mlp"]}),
    "tied, saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied, saved output": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied, saved output, embedding": (TIED, {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}),
    "kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized": ({}, {}, 311),
    "resized, tied": (TIED, {}, 311),
    "resized, saved": (TIED, {"modules_to_save": ENDS}, 311),
    "resized, embeddings": ({}, {"target_modules": ENDS}, 311),
    "shrunk": ({}, {"modules_to_save": ENDS}, 295),
    "new tokens": (TIED, {"trainable_token_indices": [305, 7]}, 311),
    "tokens by module": ({}, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 2]}}),
}


def train(model, folder, settings={}, size=None, **saving):  # noqa: B006
    """Saves a random adapter, and returns PEFT's merge of it."""
    model = copy.deepcopy(model)
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings)
    tuned = peft.get_peft_model(model.requires_grad_(True), config)
    with torch.no_grad():
        for parameter in filter(lambda own: own.requires_grad, tuned.parameters()):
            parameter.add_(0.05 * torch.randn_like(parameter))
    tuned.save_pretrained(folder, **{"save_embedding_layers": True if size else "auto"} | saving)
    return tuned.merge_and_unload().requires_grad_(False)


def assert_reads_as(checkpoint, merged):
    source, expected = SourceModel(checkpoint, None), merged.state_dict()
    model = source.model
    for parameter in source.parameters.shapes:
        theirs = expected[next(name for name in model.stored_names(parameter) if name in expected)]
        theirs = theirs.T if model.is_transposed(parameter) else theirs
        torch.testing.assert_close(source.parameters.tensor(parameter), theirs, rtol=1e-5, atol=1e-6)
    output = source.parameters.value_of(model.parts.output.weight)
    torch.testing.assert_close(output, merged.get_output_embeddings().weight, rtol=1e-5, atol=1e-6)


def assert_same_tensors(*checkpoints):
    torch.testing.assert_close(*({name: own.tensor(name) for name in own.entries} for own in checkpoints))


def edit_tensors(folder, edit, name="adapter_model.safetensors"):
    tensors = safetensors.torch.load((folder / name).read_bytes())
    safetensors.torch.save_file({key: own for key, own in edit(tensors).items() if own is not None}, folder / name)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, reference, checkpoint):
    merged = train(reference, folder := tmp_path_factory.mktemp("adapter"))
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(checkpoint))
    return folder, merged


@pytest.fixture
def adapter(tmp_path, trained):
    return shutil.copytree(trained[0], tmp_path / "adapter")


@pytest.mark.parametrize("case", CASES)
def test_the_merge_is_pefts(tmp_path, caplog, case):
    base = save(model := tiny_model(**CASES[case][0]), tmp_path / "base")
    merged = train(model, tmp_path / "adapter", *CASES[case][1:])
    assert_reads_as(Checkpoint(base, lora=tmp_path / "adapter"), merged)
    warnings = ["changes both" in message for message in caplog.messages]
    assert warnings == [True] * (case in ("tied embedding", "tied both"))


@pytest.mark.parametrize("family", ["gemma4_text", "granitemoehybrid", "lfm2_moe", "lfm3", "olmoe", "qwen3_5_text"])
def test_hybrids_and_mixtures(tmp_path, family):
    base = save(model := tiny_model(family=family, **FAMILIES[family]), tmp_path / "base")
    merged = train(model, tmp_path / "adapter", {"target_modules": "all-linear"})
    assert_same_tensors(Checkpoint(base, lora=tmp_path / "adapter"), Checkpoint(save(merged, tmp_path / "merged")))


BOTH = ["experts.down_proj", "experts.gate_up_proj"]


@pytest.mark.parametrize("original", [True, False], ids=["as published", "as in memory"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": ["model.layers.1.mlp.experts.gate_up_proj"]}),
        ("olmoe", {"target_parameters": ["experts.down_proj", "layers.0.mlp.experts.gate_up_proj"]}),
        ("lfm2_moe", {"target_parameters": [*BOTH, "gate.weight"], "alpha_pattern": {"gate.weight": 1}}),
        ("granitemoe", {"target_parameters": [*BOTH, "router.weight"], "rank_pattern": {"experts.down_proj": 3}}),
        ("llama", {"target_parameters": ["k_proj.weight"], "rank_pattern": {"k_proj.weight": 5}}),
    ],
)
def test_targeted_parameters(tmp_path, family, settings, original):
    model = tiny_model(family=family, **FAMILIES.get(family, {}))
    base, merged = save(model, tmp_path / "base", save_original_format=original), train(model, tmp_path / "a", settings)
    expected = Checkpoint(save(merged, tmp_path / "merged", save_original_format=original))
    assert_same_tensors(Checkpoint(base, lora=tmp_path / "a"), expected)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"peft_version": "0.18.1"}, "from peft_version 0.19"),
        ({"peft_version": None}, "from peft_version 0.19"),
        ({"target_parameters": BOTH[:1]}, "experts.base_layer.lora_A.weight of the adapter"),
        ({"target_parameters": None}, "belongs to no tensor"),
        ({"rank_pattern": {"down_proj": 2}}, "imply (38, 24)"),
    ],
    ids=str,
)
def test_a_lora_on_experts_that_could_be_misread(tmp_path, refusal, changes, complaint):
    base = save(model := tiny_model(family="olmoe", **FAMILIES["olmoe"]), tmp_path / "base")
    train(model, tmp_path / "adapter", {"target_parameters": BOTH})
    edit_json(tmp_path / "adapter" / "adapter_config.json", **changes)
    assert complaint in refusal(base, "--lora", tmp_path / "adapter")


def test_a_pickled_adapter_on_a_bf16_base(tmp_path):
    base = save(model := tiny_model().bfloat16(), tmp_path / "base")
    merged = train(model.float(), tmp_path / "adapter", {"target_modules": "all-linear"}, safe_serialization=False)
    checkpoint, name = Checkpoint(base, lora=tmp_path / "adapter"), "model.layers.1.mlp.up_proj.weight"
    assert (checkpoint.entries[name].dtype, checkpoint.entries["model.norm.weight"].dtype) == ("F32", "BF16")
    torch.testing.assert_close(checkpoint.tensor(name), merged.state_dict()[name])


@pytest.mark.parametrize(
    ("family", "old", "new"), [("gpt2", "transformer.", ""), ("gemma3_text", "model.", "language_model.model.")]
)
def test_a_base_that_nests_its_names_otherwise(tmp_path, caplog, family, old, new):
    base = save(model := tiny_model(family=family, **FAMILIES[family]), tmp_path / "base")
    edit_tensors(base, lambda own: {key.replace(old, new, 1): own[key] for key in own}, "model.safetensors")
    merged = train(model, tmp_path / "adapter", {"target_modules": "all-linear", "modules_to_save": ["lm_head"]})
    vision = "base_model.model.model.vision_tower.encoder.fc1.lora_A.weight"
    edit_tensors(tmp_path / "adapter", lambda own: own | {vision: torch.ones(4, 4)})
    assert_reads_as(Checkpoint(base, lora=tmp_path / "adapter"), merged)
    assert len(caplog.messages) == 1 and vision in caplog.text


def test_a_gguf_file_as_the_base(tmp_path, reference, trained):
    path = ggufs.write(tmp_path / "a.gguf", *ggufs.convert(reference, ggufs.byte_level(tiny_tokenizer(), VOCABULARY)))
    assert_reads_as(Checkpoint(path, lora=trained[0]), trained[1])


@pytest.mark.parametrize("beside", [[], ["config.json"], ["config.json", "model.safetensors", "tokenizer.json"]])
def test_an_adapter_as_the_model(adapter, checkpoint, trained, beside):
    for name in beside:
        shutil.copy(checkpoint / name, adapter)
    if "model.safetensors" in beside:  # as in transformers, these are then the base
        edit_json(adapter / "adapter_config.json", base_model_name_or_path="./gone")
    assert_reads_as(opened := Checkpoint(adapter), trained[1])
    assert opened.name == "adapter"


def test_its_own_tokenizer_and_template_come_first(adapter, checkpoint):
    def read():
        source = SourceModel(Checkpoint(checkpoint, lora=adapter), None)
        text = read_text_settings(source.checkpoint, source.tokenizer)
        return source.tokenizer.token_to_id("<new>"), text.chat_template, text.end_tokens

    assert read() == (None, TEMPLATE, [0])
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<new>"})
    tokenizer.chat_template, new = None, len(tokenizer) - 1
    tokenizer.save_pretrained(adapter)
    assert read() == (new, TEMPLATE, [0, new])
    edit_json(adapter / "tokenizer_config.json", chat_template="its own")
    assert read() == (new, "its own", [0, new])
    (adapter / "tokenizer.json").unlink()  # as a slow tokenizer is saved
    assert read() == (new, "its own", [0, new])


@pytest.mark.slow
def test_hub_names_and_their_commits(tmp_path, adapter, checkpoint, trained, monkeypatch, caplog):
    asked, folders = set(), {"org/tuned": adapter.rename(tmp_path / "abc"), "org/base": checkpoint}
    folders["org/other"] = checkpoint
    edit_json(tmp_path / "abc" / "adapter_config.json", base_model_name_or_path="org/base", revision="v1")
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: asked.add((name, revision)) or folders[name]
    )
    bundle = export("org/tuned", tmp_path / "bundle", revision="step-9", quant="none", progress=False)
    assert asked == {("org/tuned", "step-9"), ("org/tuned", "abc"), ("org/base", "v1"), ("org/base", checkpoint.name)}
    assert read_manifest(bundle).revisions == {"target": "abc", "base": checkpoint.name}
    with foretree.load(bundle) as model:
        expected = trained[1](torch.tensor([tokens := random_tokens(30)])).logits[0]
        np.testing.assert_allclose(logits_of(model, tokens), expected, atol=3e-4)
    opened = Checkpoint("org/base", lora="org/tuned")
    assert (opened.name, opened.other_revisions, caplog.messages) == ("org/base+org/tuned", {"lora": "abc"}, [])
    Checkpoint("org/other", lora="org/tuned")
    assert caplog.messages == ["org/tuned was trained on org/base, not on org/other"]


def test_an_unknown_setting_is_reported(adapter, caplog):
    edit_json(adapter / "adapter_config.json", use_magic=True, use_less=False)
    Checkpoint(adapter)
    assert len(caplog.messages) == 1 and caplog.messages[0].endswith("not used: use_magic")


@pytest.fixture
def refusal(run, tmp_path):
    def refused(*arguments):
        before = set(tmp_path.rglob("*"))
        status, out, err = run("export", *arguments, "-o", tmp_path / "bundle", "--quiet")
        assert (status, out, err.count("\n"), set(tmp_path.rglob("*"))) == (1, "", 1, before)
        return err

    return refused


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3' is not supported"),
        ({"peft_type": None}, "has no peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type = 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights = 'pissa_niter_4'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication is not"),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens is not"),
        ({"r": 0}, "r = 0"),
        ({"r": 8}, "has shape (4, 64), but its settings"),
        ({"use_dora": True}, "lacks the magnitude of model.layers.0"),
        ({"alpha_pattern": {"(": 2}}, "regular expressions"),
        ({"base_model_name_or_path": None}, "names none"),
        ({"base_model_name_or_path": "/gone/base"}, "no checkpoint at /gone/base): export the base model with --lora"),
    ],
    ids=str,
)
def test_unsupported_settings_are_named(adapter, refusal, changes, complaint):
    edit_json(adapter / "adapter_config.json", **changes)
    assert complaint in refusal(adapter)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({f"{Q}.lora_B.weight": None}, "lacks the B of model.layers.0.self_attn.q_proj"),
        ({f"{Q}.lora_E": torch.ones(4, 1)}, "q_proj.lora_E of the adapter"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, "imply no such tensor"),
        ({f"{Q.replace('.0.', '.2.')}.lora_A.weight": torch.ones(4, 64)}, "belongs to no tensor of"),
        ({"base_model.model.score.weight": torch.ones(2, 64)}, "score.weight of the adapter"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 60)}, "has shape (4, 60)"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 64).int()}, "is I32"),
        pytest.param({f"{Q}.lora_A.weight": torch.ones(4, 64) / 0}, "lora_A.weight of", marks=pytest.mark.slow),
        ({"base_model.model.model.embed_tokens.weight": torch.ones(311, 64)}, "needs (311, 64)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_tensor_is_ignored(adapter, checkpoint, refusal, changes, complaint):
    edit_tensors(adapter, lambda tensors: tensors | changes)
    assert complaint in refusal(checkpoint, "--lora", adapter)


def test_files_that_are_missing_or_damaged(adapter, checkpoint, refusal, tmp_path):
    assert "no LoRA adapter at ./absent" in refusal(checkpoint, "--lora", "./absent")
    assert "not a PEFT adapter" in refusal(checkpoint, "--lora", checkpoint)
    assert "holds an adapter itself" in refusal(adapter, "--lora", adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter))
    assert "holds an adapter too" in refusal(adapter)
    (weights := adapter / "adapter_model.safetensors").write_bytes(weights.read_bytes()[:-9])
    assert "cut short" in refusal(checkpoint, "--lora", adapter)
    safetensors.torch.save_file({}, weights)
    assert "holds no tensors" in refusal(checkpoint, "--lora", adapter)
    weights.unlink()
    assert "has no weights: none of adapter_model" in refusal(checkpoint, "--lora", adapter)
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 4})[:-1])
    assert "not valid JSON" in refusal(checkpoint, "--lora", adapter)
