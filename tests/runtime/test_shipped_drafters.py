"""Qwen3.5's MTP layer and Gemma 4's assistant: their logits against transformers', the text, and what is refused."""

import json

import numpy as np
import pytest
import torch

import foretree
import heads
import shipped
from foretree.export import export
from foretree.export.checkpoint.drafts import open_draft
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from foretree.runtime.model import internals_of
from support import CONTEXT, VOCABULARY, edit_json, on_every_backend, outcome, random_tokens, together

KINDS = ["mtp", "assistant"]
OPTIONS = {"max_tokens": 16, "ignore_eos": True}


@pytest.mark.slow
@on_every_backend
@pytest.mark.parametrize("kind", KINDS)
def test_logits_over_rounds_with_rejections(shipping, kind, backend):
    assert heads.error_over_rounds(shipping(kind, "none"), shipped.reference_for(kind), backend) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "onnx"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_shares_its_steps(shipping, kind, backend):
    with foretree.load(shipping(kind, "none"), backend=backend, max_sequences=3) as model:
        spy = heads.Spy(model, [])
        options = {"drafter": spy, "tree": (2, 1), "max_tokens": 5, "ignore_eos": True}
        together(model, *[(random_tokens(length, seed=length), options) for length in (3, 30, 20)])
    assert len({tokens[0] for tokens, _, _ in spy.seen}) == 3
    assert heads.largest_error(spy.seen, shipped.reference_for(kind)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "quant"), [("mtp", "none"), ("assistant", "int8")])
def test_same_text(shipping, kind, quant):
    with foretree.load(shipping(kind, quant)) as model:
        assert kind in internals_of(model).registry.auto
        for prompt in [5], random_tokens(30), random_tokens(CONTEXT - 9, seed=1):
            for temperature in 0, 0.9:
                options = OPTIONS | {"temperature": temperature, "seed": 4, "logprobs": 1}
                plain = outcome(model.generate(prompt, drafter="off", **options))
                fixed = model.generate(prompt, drafter=kind, tree=(2, 2, 1), **options)
                assert fixed.stats.drafted and not fixed.stats.drafter_failures
                assert outcome(fixed) == outcome(model.generate(prompt, **options)) == plain


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "onnx"])
def test_a_quantized_assistant_guesses_by_the_target_s_noise(shipping, backend):
    class Both(heads.Spy):
        def guess(self, nodes):
            for node, guesses, logits in zip(nodes, self.watched.guess(nodes), self.watched.logits(nodes), strict=True):
                if guesses:
                    noise = internals_of(model).noise.at(node.sequence, node.position + 1)
                    assert guesses[0][0] == (logits + 2 * noise).argmax()
            return super().guess(nodes)

    with foretree.load(shipping("assistant", "int8"), backend=backend) as model:
        spy = Both(model, [])
        result = model.generate([5, 6], drafter=spy, tree=(2, 1), temperature=2, seed=1, **OPTIONS)
    assert not result.stats.drafter_failures
    errors = [(torch.tensor(logits) - shipped.reference_for("assistant")(*own)).abs() for *own, logits in spy.seen]
    assert np.median([error[error.isfinite()].max() for error in errors]) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "assistant-whole"])
def test_a_large_vocabulary_is_trimmed(shipping, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("foretree.runtime.drafters.neural.trimming.HEAD_TOKENS", VOCABULARY // 4)
    if kind == "mtp":
        bundle = shipping(kind, "none")
    else:
        target, draft = shipped.save_both(kind, tmp_path)
        bundle = export(target, tmp_path / "bundle", draft=draft, quant="none", progress=False)
    with foretree.load(bundle) as model:
        spy = heads.Spy(model, [])
        model.generate([*range(3, 40), 250], drafter=spy, tree=(2, 1), max_tokens=4, ignore_eos=True)
    assert spy.seen
    for tokens, path, logits in spy.seen:
        scored = np.isfinite(logits)
        assert scored[: VOCABULARY // 4].all() and scored[tokens].all() and not scored.all()
        assert np.abs(logits - shipped.reference_for(kind)(tokens, path).numpy())[scored].max() < 1e-3


@pytest.mark.slow
def test_beside_an_assistant_a_prompt_still_skips_the_layers_that_share_a_cache(shipping):
    with foretree.load(shipping("assistant", "none")) as model:
        assert internals_of(model).engine.graphs["target"].outputs["states"].shape[0] == "picked"


def opened(target, draft):
    return open_draft(draft, SourceModel(Checkpoint(target), None), progress=False)


def test_an_mtp_layer_is_used_unless_another_draft_or_none_is_named(tmp_path, caplog):
    target, _ = shipped.save_both("mtp", tmp_path)
    assert opened(target, None).spec.kind == "mtp"
    assert opened(target, target).spec.kind == "model"
    assert opened(target, "off") is None
    shipped.change_tensors(target, dict.fromkeys(shipped.mtp_tensors()))
    assert opened(target, None) is None
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"mtp.norm.weight": None}, {}, "lacks the tensor mtp.norm.weight"),
        ({"mtp.fc.weight": torch.zeros(2, 2)}, {}, "mtp.fc.weight of .* has shape"),
        ({}, {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings = True is not supported"),
    ],
)
def test_a_damaged_mtp_layer_can_be_left_out(tmp_path, tensors, settings, message):
    target, _ = shipped.save_both("mtp", tmp_path)
    shipped.change_tensors(target, tensors)
    edit_json(target / "config.json", **settings)
    with pytest.raises(foretree.ForetreeError, match=f"{message}.* export with --draft off$"):
        export(target, tmp_path / "bundle", progress=False)
    assert [path.name for path in tmp_path.iterdir()] == ["target"]


ORDERING = "masked_embedding.token_ordering"


@pytest.mark.parametrize(
    ("tensors", "settings", "text", "message"),
    [
        ({}, {"backbone_hidden_size": 64}, {}, "hidden size of 64"),
        ({}, {}, {"vocab_size": 360}, "vocabulary of 360"),
        ({}, {}, {"head_dim": 16}, "head size of 16"),
        ({}, {}, {"num_key_value_heads": 1}, "number of KV heads of 1"),
        ({}, {}, {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input = 8 is not supported"),
        ({}, {"text_config": None}, {}, "has no text_config"),
        ({}, {"num_centroids": 7}, {}, "must divide the vocabulary"),
        ({}, {"centroid_intermediate_top_k": 13}, {}, "must be from 1 to 12"),
        ({ORDERING: None}, {}, {}, "token_ordering must be 300 whole numbers"),
        ({ORDERING: torch.arange(VOCABULARY) + 1}, {}, {}, "outside the vocabulary"),
        ({"post_projection.weight": None}, {}, {}, "lacks the tensor post_projection.weight"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(tmp_path, tensors, settings, text, message):
    target, draft = shipped.save_both("assistant", tmp_path)
    shipped.change_tensors(draft, tensors)
    own = json.loads((draft / "config.json").read_text())["text_config"]
    edit_json(draft / "config.json", **{"text_config": own | text} | settings)
    with pytest.raises(foretree.ForetreeError, match=message):
        opened(target, draft)


def test_an_assistant_needs_gemma_4_and_has_no_tensor_left_over(deep_checkpoint, tmp_path, caplog):
    target, draft = shipped.save_both("assistant", tmp_path)
    spec = opened(target, draft).spec
    assert (spec.clusters, spec.scored_clusters, caplog.messages) == (shipped.CLUSTERS, shipped.SCORED, [])
    with pytest.raises(foretree.ForetreeError, match="made for Gemma 4"):
        opened(deep_checkpoint, draft)
