"""A wrong import would only lower acceptance, so each head's logits are checked."""

import pathlib

import pytest
import torch

import foretree
import heads
from foretree.export import export
from foretree.export.checkpoint.drafts import open_draft
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from support import VOCABULARY, on_every_backend, quick, random_tokens, save, tiny_model, tiny_tokenizer


@on_every_backend
@pytest.mark.parametrize("kind", quick(heads.KINDS, "eagle3", "dspark-speculators"))
def test_logits_over_rounds_with_rejections(headed, kind, backend):
    reference = heads.reference_for(kind, heads.deep_model())
    assert heads.error_over_rounds(headed(kind, "none"), reference, backend) < 1e-3


@pytest.mark.parametrize("backend", ["cpu", "onnx"])
@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa", "mlp"])
@pytest.mark.slow
def test_a_quantized_head_stays_close(headed, kind, backend):
    with foretree.load(headed(kind, "int8"), backend=backend) as model:
        spy = heads.Spy(model, [])
        model.generate(random_tokens(9), drafter=spy, tree=(2, 1), max_tokens=5, ignore_eos=True)
    assert heads.largest_error(spy.seen, heads.reference_for(kind, heads.deep_model())) < 0.8


@pytest.mark.slow
def test_a_head_on_layer_norms_and_a_tied_embedding(tmp_path):
    target = tiny_model(family="gpt2", tie_word_embeddings=True)
    settings = {"quant": "none", "backend": "cpu,onnx", "precision": "fp32", "progress": False}
    head = heads.save_head("eagle", tmp_path / "head")
    bundle = export(save(target, tmp_path / "target"), tmp_path / "bundle", draft=head, **settings)
    for backend in "cpu", "onnx":
        assert heads.error_over_rounds(bundle, heads.reference_for("eagle", target), backend) < 1e-3


def opened(draft, target):
    source = SourceModel(Checkpoint(target), None)
    return open_draft(draft, source, progress=False), source.head


def test_the_target_s_embedding_is_not_stored_twice(deep_checkpoint, tmp_path):
    table = heads.deep_model().get_input_embeddings().weight
    for change, shared in (0, True), (0.01, False):
        tensors = heads.random_tensors("eagle") | {"embed_tokens.weight": (table + change).half()}
        head = opened(heads.save_head("eagle", tmp_path, tensors), deep_checkpoint)[1]
        assert (head.embed_tokens is None) == shared


def test_sglang_counts_layers_by_their_output(deep_checkpoint, tmp_path):
    head = heads.save_head("eagle3", tmp_path, eagle_config={heads.TAPS: [1, 3, 7]})
    assert opened(head, deep_checkpoint)[1].taps == (2, 4, 8)


@pytest.mark.parametrize("kind", heads.CONFIGS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [({"hidden_size": 96}, "hidden size of 64, but this one has 96"), ({"vocab_size": 320}, "vocabulary of 300")],
)
def test_a_head_for_another_target_is_refused(tmp_path, kind, changes, message):
    target = save(heads.deep_model(**changes), tmp_path / "target")
    with pytest.raises(foretree.ForetreeError, match=f"cannot draft for .*{message}"):
        export(target, tmp_path / "bundle", draft=heads.save_head(kind, tmp_path / "head"))
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("eagle3", {heads.TAPS: [2, 16, 29]}, r"reads the layers \[2, 16, 29\] of its target, but this one has 8"),
        ("eagle3", {heads.TAPS: [2, "3", None]}, "reads the layers"),
        ("eagle3", {heads.TAPS: [2, 3]}, "reads 192 values"),
        ("eagle3", {"intermediate_size": 8}, "has shape"),
        ("eagle3", {"speculators_config": {"verifier": {"architectures": ["Qwen3ForCausalLM"]}}}, "made for a Qwen3"),
        ("eagle3", {"speculators_model_type": "dflash"}, "'dflash' is not supported"),
        ("mlp", {"n_predict": 4}, "lacks the tensor emb.3.weight"),
        (
            "medusa",
            {"foretree_target_fingerprint": "0", "base_model_name_or_path": "a/b"},
            "other weights, those of a/b",
        ),
    ],
)
def test_a_config_that_does_not_fit_is_refused(deep_checkpoint, tmp_path, kind, changes, message):
    with pytest.raises(foretree.ForetreeError, match=message):
        opened(heads.save_head(kind, tmp_path, **changes), deep_checkpoint)


@pytest.mark.parametrize(("named", "fits"), [("mirror/Meta-Tiny-Chat", True), ("org/Tiny", False), ("/data/x", True)])
def test_a_target_from_the_hub_must_be_the_one_named(deep_checkpoint, tmp_path, monkeypatch, named, fits):
    monkeypatch.setattr(Checkpoint, "_download", lambda *_: deep_checkpoint)
    head = heads.save_head("medusa", tmp_path, base_model_name_or_path=named)
    if fits:
        assert opened(head, "org/tiny-chat")[0].spec.stages == 3
    else:
        with pytest.raises(foretree.ForetreeError, match="made for org/Tiny"):
            opened(head, "org/tiny-chat")


@pytest.mark.parametrize("d2t", [torch.full([heads.REDUCED], VOCABULARY), torch.zeros(heads.REDUCED), torch.arange(3)])
def test_a_bad_vocabulary_is_refused(deep_checkpoint, tmp_path, d2t):
    with pytest.raises(foretree.ForetreeError, match="its d2t"):
        opened(heads.save_head("eagle3", tmp_path, heads.random_tensors("eagle3") | {"d2t": d2t}), deep_checkpoint)


def test_pard_needs_the_target_s_tokenizer(deep_checkpoint, tmp_path):
    draft = heads.save_head("pard", tmp_path / "draft")
    tiny_tokenizer("quite different words").save_pretrained(draft)
    with pytest.raises(foretree.ForetreeError, match="another tokenizer"):
        export(deep_checkpoint, tmp_path / "bundle", draft=draft, progress=False)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_a_pickle_runs_no_code_and_a_damaged_one_is_named(deep_checkpoint, tmp_path):
    head = heads.save_head(
        "medusa", tmp_path / "head", heads.random_tensors("medusa") | {"x": Touches(tmp_path / "ran")}
    )
    file = head / "medusa_lm_head.pt"
    for content in file.read_bytes(), file.read_bytes()[:999], b"":
        file.write_bytes(content)
        with pytest.raises(foretree.ForetreeError, match=r"medusa_lm_head\.pt .* damaged, or holds more than tensors"):
            opened(head, deep_checkpoint)
    assert not (tmp_path / "ran").exists()
