"""Choosing the matrices that stay at int8."""

import numpy as np
import pytest
import torch

import foretree
from foretree.export import export
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from foretree.export.quantize.efforts import EFFORTS
from foretree.export.quantize.rounding import balance
from foretree.export.quantize.sensitivity import most_costly, rounding_costs
from foretree.models.base import Projection
from foretree.runtime.bundle.manifest import read_manifest
from support import FAMILIES, PROMPT, logits_of, quick, random_tokens, save, tiny_model


def test_the_costliest_for_their_size_are_taken_while_they_fit_and_pay():
    costs = {"huge": 90, "dear": 8, "next": 6, "last": 5, "cheap": 1, "rest": 0}
    sizes = {"huge": 9, "dear": 2, "next": 2, "last": 2, "cheap": 1, "rest": 84}
    assert most_costly(costs, sizes, 0.05) == {"dear", "next"}
    assert most_costly(costs, sizes, 0.5) == {"huge", "dear", "next", "last"}


@pytest.mark.slow
def test_costs_predict_the_divergence_that_transformers_shows_under_noise_that_is_new_for_each_token(checkpoint):
    model, texts = tiny_model().requires_grad_(False), [random_tokens(128, seed) for seed in range(8)]
    costs, _ = rounding_costs(SourceModel(Checkpoint(checkpoint, False), None), texts)
    tokens, variance, inputs = torch.tensor(texts), 1e-4, {}
    matrices = {name: own for name, own in model.named_modules() if name.endswith(("o_proj", "down_proj", "lm_head"))}
    for name, matrix in matrices.items():
        matrix.register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given[0].flatten(0, 1)}))
    exact = model(tokens).logits.double().log_softmax(-1)
    for name, matrix in matrices.items():
        factors = balance(inputs[name].square().mean(0), matrix.weight.square().mean(0))
        spread = torch.outer((inputs[name] / factors).square().sum(1), (matrix.weight * factors).square().mean(1))
        noise = (variance * spread).sqrt() * torch.randn_like(spread)
        with matrix.register_forward_hook(lambda _, __, output, noise=noise: output + noise.view_as(output)):
            divergence = float((exact.exp() * (exact - model(tokens).logits.double().log_softmax(-1))).sum())
        assert costs[f"{name}.weight"] * variance / 2 == pytest.approx(divergence, rel=0.2), name


@pytest.mark.parametrize("family", quick(FAMILIES, "llama"))
def test_every_matrix_of_every_family_gets_a_cost(tmp_path, family):
    source = SourceModel(Checkpoint(save(tiny_model(family=family, **FAMILIES[family]), tmp_path), False), None)
    costs, sizes = rounding_costs(source, [random_tokens(90), random_tokens(7, 1), random_tokens(9, 2)])
    matrices = {own for own in source.model.modules() if isinstance(own, Projection) and not own.exact}
    assert sum(sizes.values()) == sum(own.weight.numel() for own in matrices - set(source.model.tables))
    assert all(0 < costs[name] < np.inf for name in sizes)


@pytest.mark.slow
def test_a_bundle_of_mixed_bits_is_closer_to_transformers_and_drafts_the_same_text(tmp_path, monkeypatch):
    reference, tokens = tiny_model(tie_word_embeddings=True), random_tokens(64)
    checkpoint, expected = (
        save(reference, tmp_path / "checkpoint"),
        reference(torch.tensor([tokens])).logits[0].detach(),
    )
    errors, kinds = [], []
    for share in 0, 0.5:
        monkeypatch.setitem(EFFORTS, "best", EFFORTS["best"]._replace(int8_share=share))
        bundle = export(checkpoint, tmp_path / str(share), effort="best", progress=False)
        stored = read_manifest(bundle).lowerings["cpu"].graphs["target"].weights.tensors
        kinds.append({tensor.dtype for name, tensor in stored.items() if name.endswith(".values")})
        with foretree.load(bundle) as model:
            errors.append(np.square(logits_of(model, tokens) - expected.numpy()).mean())
            plain, drafted = (model.generate(PROMPT, max_tokens=40, drafter=name).tokens for name in ("off", "auto"))
            assert plain == drafted
    assert kinds == [{"uint8"}, {"uint8", "int8"}] and errors[1] < 0.9 * errors[0]
