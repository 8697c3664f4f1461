"""The noise fixes every seed's text."""

import numpy as np
import pytest

from foretree.runtime.sampling.gumbel import fill_noise, plain_noise


def noise(seed, position, vocabulary):
    output = np.empty(vocabulary, np.float32)
    fill_noise(output, seed, position)
    return output


@pytest.mark.parametrize(("seed", "position", "vocabulary"), [(0, 0, 1), (1, 7, 100), (-5, 1 << 33, 50_000)])
def test_the_kernel_agrees_with_its_fallback(seed, position, vocabulary):
    expected = plain_noise(vocabulary, seed % (1 << 64), position)
    np.testing.assert_allclose(noise(seed, position, vocabulary), expected, rtol=1e-6, atol=1e-6)


def test_it_comes_from_philox_as_published():
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])  # Random123's answer for a zero key and counter
    np.testing.assert_allclose(noise(0, 0, 64)[::16], -np.log(-np.log1p(-((words >> 1) + 0.5) / 2**31)), atol=1e-6)


def test_it_never_changes():
    assert [float(value).hex() for value in noise(1234, 56, 49152)[[0, 1, 777, 49151]]] == [
        "0x1.7645440000000p+1",
        "0x1.b716d40000000p+1",
        "0x1.3e60c20000000p+0",
        "-0x1.bd5f500000000p-4",
    ]
