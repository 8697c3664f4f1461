"""Rounding with error feedback, and the efforts that use it."""

import numpy as np
import pytest
import torch

import foretree
from foretree.export import export
from foretree.export.quantize import feedback
from foretree.export.quantize.efforts import EFFORTS
from foretree.export.quantize.kernel_product import multiply_on_kernels
from foretree.export.quantize.sequential import round_matrix, round_to_int8
from support import logits_of


def correlated(tokens, count, seed=0):
    """Inputs with a few strong directions, as real ones have. All seeds share those directions."""
    directions = torch.linalg.qr(torch.randn(count, count, generator=torch.Generator().manual_seed(9)))[0]
    draws = torch.randn(tokens, count, generator=torch.Generator().manual_seed(seed))
    return draws / torch.arange(1, count + 1) @ directions


def output_error(rounded, weights, inputs, exact=None):
    truth = (inputs if exact is None else exact) @ weights.T
    return float((inputs @ rounded.weights(slice(None)).T - truth).square().sum() / truth.square().sum())


def test_it_equals_gptq_as_published():
    """That is, with the Cholesky factor of the inverse, and one column at a time. Ours runs from last to first."""
    torch.manual_seed(0)
    weights, directions = torch.randn(96, 40), feedback.strong_directions(correlated(400, 96), 24).inputs
    levels, scales = feedback.round_with_feedback(weights, feedback.plan_steps(directions, 32), False, (1.0,))
    hessian = torch.eye(96) + directions.double() @ directions.double().T
    work, steps = weights.flip(0).double(), scales.double().repeat_interleave(32, 0).flip(0)
    upper = torch.linalg.cholesky(hessian.flip(0, 1).inverse(), upper=True)
    for at in range(96):
        nearest = (work[at] / steps[at]).round().clamp(-8, 7)
        assert nearest.tolist() == levels[95 - at].tolist()
        work[at:] -= upper[at, at:, None] * (work[at] - nearest * steps[at]) / upper[at, at]


@pytest.mark.parametrize("count", [200, 256])
def test_each_effort_lowers_the_error_on_inputs_that_it_never_saw(count):
    torch.manual_seed(0)
    weights, seen, unseen = torch.randn(70, count), correlated(2000, count), correlated(500, count, seed=1)
    blind = output_error(round_matrix(weights, torch.randn(2000, count), EFFORTS["default"], False), weights, unseen)
    errors = [
        output_error(round_matrix(weights, seen, effort, positive), weights, unseen)
        for effort, positive in [
            (EFFORTS["default"]._replace(rank=8), False),
            (EFFORTS["default"], False),
            (EFFORTS["best"], False),
            (EFFORTS["best"], True),
        ]
    ]
    assert 0.4 * blind > errors[0] > errors[1] > errors[2] and errors[3] < errors[0]


def test_drift_of_earlier_layers_is_partly_undone():
    torch.manual_seed(0)
    weights, exact = torch.randn(64, 64), torch.randn(2000, 64)
    inputs, effort = 0.7 * exact, EFFORTS["best"]
    plain, corrected = (round_matrix(weights, inputs, effort, False, drift) for drift in ([], [exact - inputs]))
    assert output_error(corrected, weights, inputs, exact) < 0.5 * output_error(plain, weights, inputs, exact)


@pytest.mark.parametrize("inputs", [torch.zeros(9, 64), torch.ones(1, 64), torch.full((9, 64), torch.nan)])
def test_useless_inputs_still_give_usable_weights(inputs):
    torch.manual_seed(0)
    weights = torch.randn(40, 64) * (torch.arange(40) > 0)[:, None]
    rounded = round_matrix(weights, inputs, EFFORTS["best"], False)
    assert output_error(rounded, weights, torch.randn(50, 64)) < 0.02


@pytest.mark.parametrize(("bits", "most_error"), [(4, 0.02), (8, 1e-4)])
def test_the_kernels_multiply_by_the_rounded_weights(bits, most_error):
    torch.manual_seed(0)
    weights, inputs, product = torch.randn(70, 200), torch.randn(150, 200), torch.empty(150, 70)
    rounded = round_matrix(weights, inputs, EFFORTS["default"], False) if bits == 4 else round_to_int8(weights, inputs)
    assert output_error(rounded, weights, inputs) < most_error
    multiply_on_kernels(inputs, rounded, product)
    expected = inputs @ rounded.weights(slice(None)).T
    assert (product - expected).norm() < 0.01 * expected.norm()


@pytest.mark.slow
def test_more_effort_brings_every_back_end_closer_to_transformers(tmp_path, checkpoint, reference, monkeypatch):
    monkeypatch.setattr("foretree.export.tuning.own_text.LEAST_WRITER", 0)
    torch.manual_seed(0)
    tokens = reference.generate(torch.tensor([[5]]), do_sample=True, top_k=0, min_new_tokens=127, max_new_tokens=127)
    expected, errors = reference(tokens).logits[0].numpy(), {"cpu": [], "onnx": []}
    for effort in EFFORTS:
        settings = {"backend": "cpu,onnx", "precision": "fp32", "effort": effort, "warm": 0, "progress": False}
        bundle = export(checkpoint, tmp_path / effort, **settings)
        names = {path.name for path in bundle.iterdir()}
        assert names == {"cpu", "portable", "manifest.json", "text.npz", "tokenizer.json"}
        for backend, own in errors.items():
            with foretree.load(bundle, backend=backend) as model:
                own.append(np.square(logits_of(model, tokens[0].tolist()) - expected).mean())
    assert all(fast > default > best for fast, default, best in errors.values())


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"effort": "most"}, "effort must be"),
        ({"effort": "best", "quant": "int8"}, "is for int4"),
        ({"kv_cache": "int4"}, "kv_cache must be"),
        ({"kv_cache": "int8", "backend": "onnx"}, "is for the back end cpu"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(tmp_path, checkpoint, settings, complaint):
    with pytest.raises(foretree.ForetreeError, match=complaint):
        export(checkpoint, tmp_path / "bundle", **settings)
    assert list(tmp_path.iterdir()) == []
