"""The sampling kernels against their definitions in NumPy, and against torch."""

import itertools

import numpy as np
import pytest
import torch

from foretree import kernels
from foretree.runtime.sampling import reference

BOTH = pytest.mark.parametrize("compute", [kernels, reference], ids=["kernels", "numpy"])


def awkward_logits(random, size):
    """With ties, forbidden tokens and a wide range of peakedness."""
    logits = random.standard_normal(size, np.float32) * np.float32(random.choice([0.1, 2, 9]))
    if random.random() < 0.3:
        logits = logits.round()
    if random.random() < 0.3:
        logits[1:][random.random(size - 1) < 0.9] = -np.inf
    return logits


@pytest.mark.parametrize("size", [1, 17, 129, 5003])
def test_the_kernel_samples_the_token_that_the_definition_does(size):
    random, differ = np.random.default_rng(size), 0
    for settings in itertools.product([1e-30, 0.3, 1, 50], [0, 1, 20, 10**12], [1, 0.797, 1e-9], [0, 0.07, 1, 1e-60]):
        logits, noise = awkward_logits(random, size), random.gumbel(size=size).astype(np.float32)
        token = kernels.sample(logits, noise, *settings)
        assert token == reference.sample(logits, noise, *settings), settings
        differ += token != logits.argmax()
    assert differ > 5 or size == 1


@BOTH
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(compute, poison):
    for at in 0, 130, 299:
        logits = np.zeros(300, np.float32)
        assert compute.sample(logits, None, 0, 0, 1, 0) == 0
        logits[at] = poison
        assert compute.sample(logits, None, 0, 0, 1, 0) == compute.sample(logits, logits, 1, 5, 0.5, 0) == -1
    assert compute.sample(np.full(300, -np.inf, np.float32), None, 0, 0, 1, 0) == -1


@BOTH
def test_log_probabilities_equal_torchs(compute):
    random = np.random.default_rng(0)
    for size in [1, 100, 150_001] * 3:
        logits = awkward_logits(random, size)
        assert compute.log_sum_exp(logits) == pytest.approx(float(torch.tensor(logits).double().logsumexp(0)), abs=1e-5)
        for count in 0, min(size, 20), min(size, 3000):
            assert compute.likeliest(logits, count) == torch.tensor(-logits).argsort(stable=True)[:count].tolist()


def test_penalties_equal_their_definition_and_stay_inside_the_vocabulary():
    random = np.random.default_rng(0)
    logits = awkward_logits(random, 500)
    tokens, counts = random.permutation(500)[:99].astype(np.int32), random.integers(0, 4, 99, np.int32)
    ours, theirs = logits.copy(), logits.copy()
    kernels.penalize(ours, tokens, counts, 1.3, 0.7, -0.1)
    reference.penalize(theirs, tokens, counts, 1.3, 0.7, -0.1)
    assert ours.tobytes() == theirs.tobytes() != logits.tobytes()
    with pytest.raises(IndexError):
        kernels.penalize(ours[:9], tokens, counts, 1.3, 0, 0)
