"""A GGUF file reads as the checkpoint that it was converted from, or is refused in one line."""

import io
import json
import math
import random
import re
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers

import foretree
import ggufs
from foretree.export import export
from foretree.export.checkpoint.drafts import open_draft
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from foretree.export.checkpoint.text import read_text_settings
from foretree.export.checkpoint.tokenizer import read_tokenizer
from foretree.export.checkpoint.vocabularies import share_a_vocabulary
from foretree.runtime.bundle.manifest import read_manifest
from ggufs import Type
from support import (
    FAMILIES,
    MIXED,
    PROMPT,
    TEMPLATE,
    VOCABULARY,
    logits_of,
    random_tokens,
    save,
    tiny_model,
    tiny_tokenizer,
)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LICENCE = (Path(__file__).parents[2] / "LICENSE").read_text("utf-8")
TEXTS = [PROMPT, " two  spaces\n\n\tand a tab ", "I'VE 12345 €, it's 3.14!?\r\n", "è così 日本語 🦙", "", LICENCE[:900]]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# What GGUF has no key for is as llama.cpp takes it to be.
CASES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "llama 3": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}, "tie_word_embeddings": True},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": FAMILIES["qwen3"],
    "gemma2": FAMILIES["gemma2"] | {"query_pre_attn_scalar": 32, "tie_word_embeddings": True},
    "gemma3_text": FAMILIES["gemma3_text"] | {"query_pre_attn_scalar": 16, "num_hidden_layers": 7, "layer_types": None},
    "phi3": FAMILIES["phi3"],
    "smollm3": {"num_hidden_layers": 5},
    "gpt2": {"tie_word_embeddings": True},
    "granite": FAMILIES["granitemoe"] | {"num_local_experts": None, "num_experts_per_tok": None},
    "granitemoeshared": FAMILIES["granitemoe"] | {"shared_intermediate_size": 52},
    "granitemoehybrid dense": FAMILIES["granitemoehybrid"] | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "gemma4_text plain": FAMILIES["gemma4_text"] | {"attention_k_eq_v": False, "hidden_size_per_layer_input": 0},
    "lfm2": FAMILIES["lfm2"] | {"tie_word_embeddings": True},
    "lfm2_moe": FAMILIES["lfm2_moe"] | {"routed_scaling_factor": 1.0, "tie_word_embeddings": True},
    "ministral3": {"rope_parameters": FAMILIES["ministral3"]["rope_parameters"] | {"mscale": 1.0}},
    "qwen3_moe": FAMILIES["qwen3_moe"] | {"norm_topk_prob": True, "mlp_only_layers": []},
}
CASES |= {name: FAMILIES[name] for name in ("gemma4_text", "granitemoe", "granitemoehybrid", "olmoe", "qwen3_5_text")}


@pytest.fixture(scope="module")
def vocabulary():
    return ggufs.byte_level(tiny_tokenizer(), VOCABULARY)


@pytest.fixture
def write(tmp_path, reference, vocabulary):
    """The tiny Llama, with changes. None takes a key or a tensor out."""

    def written(metadata={}, tensors={}, kind=Type.F32, architecture="llama", **options):  # noqa: B006
        _, stated, stored = ggufs.convert(reference, vocabulary)
        stored = {name: tensor for name, tensor in (stored | tensors).items() if tensor is not None}
        return ggufs.write(tmp_path / "tiny.gguf", architecture, stated | metadata, stored, kind, **options)

    return written


def settings_of(model):
    """All that a module computes with, beside its tensors."""
    traits = getattr(model, "traits", None)
    return [
        [getattr(traits, name, None) for name in ("score_scale", "score_cap", "logit_cap", "embedding_scale")],
        [
            {name: own for name, own in vars(part).items() if name[0] != "_" and name != "traits"}
            for part in model.modules()
        ],
    ]


@pytest.mark.parametrize("case", CASES)
def test_each_family_reads_as_its_checkpoint(tmp_path, vocabulary, caplog, case):
    model = tiny_model(family=case.split()[0], **CASES[case])
    path = ggufs.write(tmp_path / "tiny.gguf", *ggufs.convert(model, vocabulary))
    ours, theirs = (SourceModel(Checkpoint(own), None) for own in (path, save(model, tmp_path / "folder")))
    assert ours.parameters.shapes == theirs.parameters.shapes
    for name in theirs.parameters.shapes:
        torch.testing.assert_close(ours.parameters.tensor(name), theirs.parameters.tensor(name), rtol=2e-7, atol=2e-7)
    torch.testing.assert_close(dict(ours.model.named_buffers()), dict(theirs.model.named_buffers()), rtol=0, atol=1e-4)
    assert settings_of(ours.model) == settings_of(theirs.model)
    assert (ours.checkpoint.quantization, ours.checkpoint.name) == (None, "tiny.gguf") and "not used" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "error"), [(Type.F16, 1e-3), (Type.BF16, 5e-3), (Type.Q8_0, 0.01), (Type.Q5_1, 0.05), (Type.Q4_0, 0.11)]
)
def test_types(write, reference, kind, error):
    checkpoint = Checkpoint(write(kind=kind))
    assert checkpoint.quantization == (kind.name if kind.name[0] == "Q" else None)
    for name, expected in reference.named_parameters():
        tensor = checkpoint.tensor(name)
        assert (tensor.float() - expected).norm() <= error * expected.norm()
        dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[checkpoint.entries[name].dtype]
        assert (tensor.dtype, tensor.shape) == (dtype, checkpoint.entries[name].shape)


@pytest.mark.parametrize("kind", [Type.BF16, Type.Q8_0])
@pytest.mark.parametrize(
    ("family", "changes", "stored", "ours", "part"),
    [
        ("granitemoe", {}, "blk.1.ffn_up_exps", "model.layers.1.block_sparse_moe.experts.5.up_proj", np.s_[5]),
        (
            "gemma4_text",
            {"hidden_size_per_layer_input": 24, "num_hidden_layers": 4, "layer_types": MIXED * 2},
            "per_layer_token_embd",
            "model.layers.2.embed_tokens",
            np.s_[:, 48:72],  # across two blocks of levels
        ),
    ],
    ids=["an expert", "a layer's embedding"],
)
def test_a_part_of_a_large_tensor_is_read_alone(tmp_path, vocabulary, kind, family, changes, stored, ours, part):
    converted = ggufs.convert(tiny_model(family=family, **FAMILIES[family] | changes), vocabulary)
    checkpoint = Checkpoint(ggufs.write(tmp_path / "tiny.gguf", *converted, kind))
    expected = gguf.dequantize(gguf.quantize(converted[2][f"{stored}.weight"], kind), kind)[part]
    np.testing.assert_array_equal(checkpoint.tensor(f"{ours}.weight").float(), expected)
    assert checkpoint.entries[f"{ours}.weight"].shape == expected.shape


def test_an_mtp_layer_is_kept(tmp_path, vocabulary):
    model = tiny_model(family="qwen3_5_text", **FAMILIES["qwen3_5_text"])
    architecture, metadata, tensors = ggufs.convert(model, vocabulary)
    tensors |= {name.replace(".1.", ".3."): own for name, own in tensors.items() if name.startswith("blk.1.")}
    tensors["blk.3.nextn.hnorm.weight"] = np.full(72, 3, "f")
    metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    metadata["qwen35.attention.recurrent_layers"] += [False]
    checkpoint = Checkpoint(ggufs.write(tmp_path / "tiny.gguf", architecture, metadata, tensors))
    assert (checkpoint.config["num_hidden_layers"], checkpoint.config["mtp_num_hidden_layers"]) == (3, 1)
    assert checkpoint.tensor("mtp.layers.0.mlp.up_proj.weight").equal(model.model.layers[1].mlp.up_proj.weight)
    assert checkpoint.tensor("mtp.pre_fc_norm_hidden.weight").unique().tolist() == [2]


@pytest.mark.parametrize(
    ("case", "metadata", "tensors", "complaint"),
    [
        ("gemma4_text", {"expert_count": 8}, {}, "gemma4.expert_count = 8"),
        ("gemma4_text", {}, {"rope_freqs.weight": np.full(20, 2, "f")}, "rope_freqs.weight that is not supported"),
        ("gemma4_text", {}, {"per_layer_token_embd.weight": np.ones((300, 7), "f")}, "(300, 7), which does not fit"),
        ("gemma4_text", {"embedding_length_per_layer_input": -1}, {}, "= -1, which is no count"),
        ("granite", {"deepstack_mapping": [-1, 1]}, {}, "deepstack_mapping"),
        ("lfm2", {"attention.sliding_window": 8}, {}, "sliding_window = 8"),
        ("lfm2_moe", {"expert_gating_func": 1}, {}, "expert_gating_func = 1"),
        ("olmoe", {}, {"blk.0.ffn_up_exps.weight": np.ones((3, 4), "f")}, "(3, 4), which does not fit"),
        ("qwen3_5_text", {"ssm.group_count": 4}, {}, "does not fit its settings"),
        ("qwen3_5_text", {"nextn_predict_layers": 3}, {}, "3 MTP layers among its 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_family_cannot_take_is_named(tmp_path, vocabulary, case, metadata, tensors, complaint):
    architecture, stated, stored = ggufs.convert(tiny_model(family=case, **CASES[case]), vocabulary)
    stated |= {f"{architecture}.{key}": value for key, value in metadata.items()}
    with pytest.raises(foretree.ForetreeError, match=re.escape(complaint)):
        Checkpoint(ggufs.write(tmp_path / "tiny.gguf", architecture, stated, stored | tensors))


def test_a_split_file(write, tmp_path, reference):
    write(split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    for given in parts[0], parts[2]:
        checkpoint = Checkpoint(given)
        assert all(checkpoint.tensor(name).equal(own) for name, own in reference.named_parameters())
    parts[1].unlink()
    with pytest.raises(foretree.ForetreeError, match=f"lacks the file {parts[1].name}"):
        Checkpoint(parts[0])
    with pytest.raises(foretree.ForetreeError, match="is one of 3 parts"):
        Checkpoint(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_file_on_the_hub(write, tmp_path, monkeypatch):
    asked = []
    (folder := tmp_path / "c0ffee" / "q8").mkdir(parents=True)
    write().rename(folder / "tiny[1].gguf")
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *name, **how: asked.append((*name, how)) or folder.parent
    )
    checkpoint = Checkpoint("org/tiny/q8/tiny[1].gguf", revision="v2")
    assert asked == [("org/tiny", {"revision": "v2", "allow_patterns": ["q8/tiny[[]1].gguf"]})]
    assert (checkpoint.name, checkpoint.revision) == ("org/tiny/q8/tiny[1].gguf", "c0ffee")
    for source, complaint in [
        ("org/tiny/absent.gguf", "org/tiny has no file absent.gguf"),
        ("org/tiny", "no config.json; name a GGUF file in it as org/tiny/FILE.gguf"),
        ("models/absent.gguf", "no checkpoint at models/absent.gguf"),
        (folder, r"name a GGUF file in it as .*tiny\[1\].gguf"),
    ]:
        with pytest.raises(foretree.ForetreeError, match=complaint):
            Checkpoint(source)


def test_a_byte_level_tokenizer_its_templates_ends_and_sampling(write):
    theirs = tiny_tokenizer()
    theirs.add_tokens(["<think>", transformers.AddedToken("<|im_end|>", special=True)])
    metadata = ggufs.byte_level(theirs, VOCABULARY) | {
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.ggml.eot_token_id": 2,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    checkpoint = Checkpoint(write(metadata))
    ours = read_tokenizer(checkpoint)
    for text in [*TEXTS, "a<|turn|> b<think><|im_end|>[PAD299]"]:
        assert (ids := ours.encode(text).ids) == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert share_a_vocabulary(ours, theirs.backend_tokenizer)
    text = read_text_settings(checkpoint, ours)
    assert (text.chat_template, text.named_templates) == (TEMPLATE, {"tool_use": "tools"})
    assert (text.end_tokens, text.special_tokens) == ([0, 2, len(theirs) - 1], {"eos_token": "<|end|>"})
    assert text.defaults == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_tokenizer(write, prefix):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LICENCE.splitlines()),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=prefix,
        num_threads=1,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(len(theirs))
    metadata = {
        "model": "llama",
        "tokens": list(map(theirs.id_to_piece, ids)),
        "scores": list(map(theirs.get_score, ids)),
        "token_type": [2 if at == 0 else 3 if theirs.is_control(at) else 6 if theirs.is_byte(at) else 1 for at in ids],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_space_prefix": prefix,
    }
    ours = read_tokenizer(Checkpoint(write({f"tokenizer.ggml.{key}": value for key, value in metadata.items()})))
    for text in [*TEXTS, LICENCE]:
        assert (found := ours.encode(text).ids) == theirs.encode(text, add_bos=True)
        assert ours.decode(found) == text


def test_gemma_4s_tokenizer(write):
    controls, pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<turn|>"], ["▁", "t", "h", "e", "he", "th", "▁t", "▁the"]
    tokens = [*controls, "<|tool_response>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [("h", "e"), ("▁", "t"), ("t", "h"), ("▁t", "he")]
    vocab = {token: at for at, token in enumerate(tokens)}
    theirs = transformers.GemmaTokenizer(vocab=vocab, merges=merges, extra_special_tokens=tokens[4:6])
    metadata = {"model": "gemma4", "tokens": tokens, "merges": list(map(" ".join, merges))}
    metadata |= {"token_type": [3] * 5 + [4] + [6] * 256 + [1] * 8, "bos_token_id": 2, "eos_token_id": 1}
    checkpoint = Checkpoint(write({f"tokenizer.ggml.{key}": value for key, value in metadata.items()}))
    ours = read_tokenizer(checkpoint)
    for text in [*TEXTS, "the<turn|> th<|tool_response>"]:
        assert ours.encode(text).ids == [2, *(ids := theirs.encode(text, add_special_tokens=False))]
        assert ours.decode(ids, skip_special_tokens=False) == text
    assert read_text_settings(checkpoint, ours).end_tokens == [1, 4, 5]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba'"),
        ({"metadata": {"general.type": "adapter"}}, "type 'adapter', not a model"),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_count = 8"),
        ({"metadata": {"llama.attention.causal": False}}, "causal = False"),
        ({"metadata": {"llama.attention.value_length": 8}}, "value_length = 8"),
        ({"metadata": {"llama.block_count": None}}, "no llama.block_count"),
        ({"metadata": {"llama.block_count": 3}}, "lacks the tensor model.layers.2"),
        ({"metadata": {"llama.attention.head_count": 0}}, "head_count = 0"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 1]}}, "head_count_kv = [2, 1], which is not"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "attn_k.weight in shape (32, 64), which does not fit"),
        ({"metadata": {"llama.rope.scaling.type": "magic"}}, "RoPE scaling 'magic'"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "tokenizer of kind 't5'"),
        ({"metadata": {"tokenizer.ggml.pre": "falcon"}}, "pre-tokenizer 'falcon'"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "pre-tokenizer 'default'"),
        ({"metadata": {"tokenizer.ggml.merges": ["q z"]}}, "merge 'q z'"),
        ({"metadata": {"tokenizer.ggml.token_type": [1]}}, "token_type that is not a list of 300"),
        ({"metadata": {"tokenizer.ggml.eos_token_id": 300}}, "only 300 tokens"),
        ({"tensors": {"token_embd.weight": None}}, "lacks the matrix token_embd.weight"),
        ({"tensors": {"blk.0.ffn_gate_exps.weight": np.ones(3, "f")}}, "'blk.0.ffn_gate_exps.weight', which is not"),
        ({"tensors": {"output_norm.weight": np.ones(64, "i")}}, "output_norm.weight as I32"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_unsupported_is_named(write, run, tmp_path, changes, complaint):
    path = write(**changes)
    status, out, err = run("export", path, "-o", tmp_path / "bundle")
    assert (status, out, err.count("\n")) == (1, "", 1) and complaint in err and str(path) in err
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_is_cut_short_or_is_none(write, run, tmp_path):
    whole = (path := write(kind=Type.Q8_0)).read_bytes()
    length = whole.index(key := b"tokenizer.ggml.token_type") + len(key) + 8
    endless = whole[:length] + struct.pack("<Q", 1 << 60) + whole[length + 8 :]
    damaged = {whole[:size]: "cut short" for size in (4, 30, 2000, len(whole) // 2, len(whole) - 40)}
    damaged |= {endless: "too long", b"": "nor a GGUF file", b"version https://git-lfs": "nor a GGUF file"}
    for content, complaint in damaged.items():
        path.write_bytes(content)
        status, _, err = run("export", path, "-o", tmp_path / "bundle")
        assert (status, err.count("\n"), list(tmp_path.iterdir())) == (1, 1, [path]) and complaint in err


@pytest.mark.slow
def test_a_damaged_header_raises_only_our_error(write):
    whole, chance, refused = (path := write(kind=Type.Q8_0)).read_bytes(), random.Random(0), 0
    header = [*range(1000), *range(whole.index(b"token_embd") - 600, whole.index(b"output_norm") + 100)]
    for at in chance.sample(header, 150):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :])
        try:
            source = SourceModel(Checkpoint(path), None)
            read_text_settings(source.checkpoint, source.tokenizer)
            for name in source.parameters.shapes:
                source.parameters.tensor(name)
        except foretree.ForetreeError as error:
            refused += "\n" not in str(error)
    assert refused > 100


@pytest.mark.slow
def test_it_exports_to_int8_unless_told_otherwise(write, run, tmp_path, reference, checkpoint):
    path, tokens = write(kind=Type.Q8_0), random_tokens(30)
    status, _, err = run("export", path, "-o", tmp_path / "bundle")
    assert status == 0 and "already quantized (Q8_0), so they went to int8" in err and "second time" not in err
    with foretree.load(tmp_path / "bundle") as model:
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
        assert np.linalg.norm(logits_of(model, tokens) - expected) < 0.04 * np.linalg.norm(expected)
        assert (model.info.quant, model.tokenize(PROMPT)) == ("int8", tiny_tokenizer().encode(PROMPT))
    assert "goes to int8" in run("export", path, "-o", tmp_path / "bundle", "--effort", "best")[2]
    assert open_draft(path, SourceModel(Checkpoint(checkpoint), None), False).spec.source == "tiny.gguf"


@pytest.mark.slow
def test_int4_warns_and_it_drafts_for_a_checkpoint(write, tmp_path, checkpoint, caplog):
    path = write(kind=Type.Q8_0)
    for model, given in (path, {"quant": "int4"}), (checkpoint, {"draft": path}):
        caplog.clear()
        manifest = read_manifest(export(model, tmp_path / "bundle", effort="fast", progress=False, **given))
        assert (manifest.quant, manifest.vocabulary_map, caplog.text.count("second time")) == ("int4", None, 1)
        assert f"{path} is already quantized (Q8_0), and int4 rounds it a second time" in caplog.text
    with foretree.load(tmp_path / "bundle") as model:
        stats = model.generate(PROMPT, max_tokens=30, ignore_eos=True, drafter="model", tree=[1, 1]).stats
    assert stats.accepted > stats.drafted / 2


def perplexity(model, chunks):
    return math.exp(-np.mean([model.score(chunk) for chunk in chunks.tolist()]))


@pytest.mark.download
def test_a_q8_0_file_of_smollm2(tmp_path):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).requires_grad_(False)
    original = read_tokenizer(Checkpoint(SMOLLM))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=original, eos_token="<|im_end|>")
    tokenizer.chat_template = json.loads(Checkpoint(SMOLLM).read_text("tokenizer_config.json"))["chat_template"]
    converted = ggufs.convert(theirs, ggufs.byte_level(tokenizer, len(tokenizer), "smollm"))
    path = ggufs.write(tmp_path / "smollm.gguf", *converted, Type.Q8_0)
    chat = [{"role": "user", "content": TEXTS[2]}]
    chunks = torch.tensor(original.encode(" ".join(LICENCE.split())).ids[:2048]).view(4, 512)
    with foretree.load(export(path, tmp_path / "bundle", context=512, warm=0, progress=False)) as model:
        assert all(model.tokenize(text) == original.encode(text).ids for text in TEXTS if text)
        assert model.tokenize(chat) == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        at_int8 = perplexity(model, chunks)
    with foretree.load(export(path, tmp_path / "exact", quant="none", context=512, warm=0, progress=False)) as model:
        as_stored = perplexity(model, chunks)
    # Each rounding by itself. On this text the two add up to more: see docs/weights.md.
    assert as_stored == pytest.approx(theirs(chunks, labels=chunks).loss.exp().item(), rel=0.005)
    assert at_int8 == pytest.approx(as_stored, rel=0.005)
