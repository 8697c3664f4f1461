"""Checkpoints as people really save them match transformers, or are refused by name."""

import itertools
import json

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from huggingface_hub.errors import RevisionNotFoundError

import foretree
import heads
from foretree.export import export
from foretree.export.checkpoint.drafts import open_draft
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from foretree.export.checkpoint.text import read_text_settings
from foretree.export.checkpoint.tokenizer import read_tokenizer
from foretree.export.lowering.weights import WeightSource
from foretree.runtime.text.tokenizer import Tokenizer
from support import FAMILIES, TEMPLATE, edit_json, logits_of, random_tokens, save, tiny_model, tiny_tokenizer

CHAT = [{"role": "user", "content": "u at"}, {"role": "assistant", "content": " at"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.torch.save_file({name: own.clone() for name, own in tensors.items()}, folder / "model.safetensors")


def tokenizer_of(folder):
    checkpoint = Checkpoint(folder)
    tokenizer = read_tokenizer(checkpoint)
    return Tokenizer(tokenizer.to_str(), read_text_settings(checkpoint, tokenizer), 10**6)


@pytest.mark.parametrize("stored", ["its own head", "only the head", "both, equal"])
@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_tied_config_follows_the_stored_tensors(tmp_path, caplog, family, stored):
    folder = save(tiny_model(family=family), tmp_path / "checkpoint")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    table = "model.embed_tokens.weight" if family == "llama" else "transformer.wte.weight"
    if stored == "only the head":
        edit_tensors(folder, lambda tensors: tensors.pop(table))
    elif stored == "both, equal":
        edit_tensors(folder, lambda tensors: tensors.update({table: tensors["lm_head.weight"]}))
    tokens = random_tokens(30)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0].detach()
    with foretree.load(export(folder, tmp_path / "bundle", quant="none", progress=False)) as model:
        np.testing.assert_allclose(logits_of(model, tokens), expected, atol=3e-4)
    assert (SourceModel(Checkpoint(folder), None).model.lm_head is None) == (stored != "its own head")
    assert "not used" not in caplog.text


@pytest.mark.parametrize(
    ("family", "harmless"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt2", "h.0.attn.bias"),
        ("gemma3_text", "model.vision_tower.vision_model.post_layernorm.weight"),
    ],
)
def test_unused_tensors_are_reported_unless_they_are_harmless(tmp_path, caplog, family, harmless):
    folder = save(tiny_model(family=family, **FAMILIES.get(family, {})), tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({harmless: torch.ones(3), "lm_head.bias": torch.ones(3)}))
    assert SourceModel(Checkpoint(folder), None).parameters.shapes
    assert caplog.messages == [f"1 tensors of {folder} are not used: lm_head.bias"]


@pytest.mark.parametrize("kind", heads.CONFIGS)
def test_a_heads_unused_tensors_are_reported(deep_checkpoint, tmp_path, caplog, kind):
    head = heads.save_head(kind, tmp_path, heads.random_tensors(kind) | {"extra.weight": torch.ones(3)})
    open_draft(head, SourceModel(Checkpoint(deep_checkpoint), None), progress=False)
    assert len(caplog.messages) == 1 and caplog.messages[0].startswith("1 tensors") and "extra.weight" in caplog.text


def test_a_matrix_that_calibration_missed_is_reported(caplog):
    source = WeightSource(None, {"seen": torch.ones(2)}, print)
    assert (source.measured("seen") is None, source.measured("unseen") is None) == (False, True)
    assert len(caplog.messages) == 1 and "unseen" in caplog.text


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates(own_checkpoint, tmp_path, as_files):
    (own_checkpoint / "chat_template.jinja").unlink()
    theirs = tiny_tokenizer()
    listing = "{{ tools | tojson }}\n" + TEMPLATE  # one that ignored tools would get our words for them
    theirs.chat_template = {"default": TEMPLATE, "tool_use": listing, "rag": "r" + listing}
    theirs.save_pretrained(own_checkpoint, save_jinja_files=as_files)
    theirs = transformers.AutoTokenizer.from_pretrained(own_checkpoint)
    with foretree.load(bundle := export(own_checkpoint, tmp_path / "bundle", progress=False)) as model:
        found = set()
        for tools, named in (None, {}), (TOOLS, {}), ([], {}), (TOOLS, {"chat_template": "rag"}):
            expected = theirs.apply_chat_template(CHAT, tools=tools, add_generation_prompt=True, **named)["input_ids"]
            assert model.tokenize(CHAT, tools=tools, chat_template_kwargs=named) == expected
            found.add(tuple(expected))
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert (len(found), manifest["format"], manifest["requires"]) == (4, 2, ["named_templates"])


def save_old_llama_tokenizer(folder, normalized):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "u", "a", "t", "▁u", "at"]
    bpe = tokenizers.models.BPE(
        {piece: at for at, piece in enumerate(pieces)}, [("▁", "u"), ("a", "t")], unk_token="<unk>", byte_fallback=True
    )
    core, steps = tokenizers.Tokenizer(bpe), tokenizers.normalizers
    core.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens([tokenizers.AddedToken(piece, normalized=normalized) for piece in pieces[:3]])
    core.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3", "smollm3"])
def test_older_llama_tokenizers(tmp_path, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}u"
    classes = "LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"
    settings = {}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}, {"add_bos_token": False}
    for name, own, normalized in itertools.product(classes, settings, [False, True]):
        save_old_llama_tokenizer(tmp_path, normalized)
        config = {"tokenizer_class": name, "chat_template": template, "eos_token": "</s>"} | own
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        ours, theirs = tokenizer_of(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert ours.encode(CHAT)[0] == theirs.apply_chat_template(CHAT)["input_ids"], config
        for text in "u", " u  at", "u</s>u </s> u", "<s>é":
            assert ours.encode(text)[0] == theirs(text)["input_ids"], (config, text)


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens.json": {"<new>": 290}},
        {"special_tokens_map.json": {"eos_token": {"content": "<|pad|>"}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<new>"]}},
        {"tokenizer_config.json": {"pad_token": "<new>"}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"290": {"content": "<new>", "special": True}}}},
    ],
    ids=lambda files: str(files)[:60],
)
def test_tokens_that_only_another_file_names(own_checkpoint, files):
    (own_checkpoint / "chat_template.jinja").write_text("{{ messages[0].content }}<new>{{ eos_token }}")
    for name, content in files.items():
        (own_checkpoint / name).touch()
        (own_checkpoint / name).write_text(
            json.dumps(json.loads((own_checkpoint / name).read_text() or "{}") | content)
        )
    theirs = transformers.AutoTokenizer.from_pretrained(own_checkpoint)
    expected = theirs.apply_chat_template(CHAT)["input_ids"]
    assert tokenizer_of(own_checkpoint).encode(CHAT)[0] == expected
    assert expected[-2:] != [tiny_tokenizer().convert_tokens_to_ids(">"), 0]


def test_an_end_token_that_only_the_tokenizer_names(own_checkpoint):
    edit_json(own_checkpoint / "generation_config.json", eos_token_id=2)
    checkpoint = Checkpoint(own_checkpoint)
    assert read_text_settings(checkpoint, read_tokenizer(checkpoint)).end_tokens == [2, 0]


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_mistyped_hub_name_says_so(tmp_path, monkeypatch, status):
    def refuse(*_, **__):
        (cause := OSError("Client Error")).response = type("Response", (), {"status_code": status})
        raise OSError("check your internet connection") from cause

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(foretree.ForetreeError, match=r"no folder org/mistyped, and .* no such model.*spelling"):
        export("org/mistyped", tmp_path / "bundle")


def test_a_revision_must_be_one_of_a_hub_name(tmp_path, checkpoint, monkeypatch):
    def refuse(*_, **__):
        raise RevisionNotFoundError.__new__(RevisionNotFoundError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    for model, revision, complaint in [
        ("org/tiny", "v9", "org/tiny has no revision 'v9'"),
        ("org/tiny", "", "revision must be"),
        (checkpoint, "main", "revision goes with a hub name"),
    ]:
        with pytest.raises(foretree.ForetreeError, match=complaint):
            export(model, tmp_path / "bundle", revision=revision)
