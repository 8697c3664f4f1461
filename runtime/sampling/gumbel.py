"""The noise that decides a seed's text. kernels/compute/noise.h defines it; neither may ever change."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree import kernels

WORD = 0xFFFFFFFF


def fill_noise(output: NDArray[np.float32], seed: int, position: int) -> None:
    seed %= 1 << 64
    if kernels.library_path():
        kernels.fill_noise(output, seed, position)
    else:
        output[:] = plain_noise(len(output), seed, position)


def plain_noise(vocabulary: int, seed: int, position: int) -> NDArray[np.float32]:
    """Philox4x32-10, each word in a uint64, and the Gumbel transform in fp64. Within 1e-6 of the kernel."""
    counters = np.arange(-(-vocabulary // 64) * 16, dtype=np.uint64).reshape(-1, 1, 16)
    words: list[NDArray[Any]] = [
        counters,
        *(np.full_like(counters, word) for word in (0, position & WORD, position >> 32)),
    ]
    for step in range(10):
        low, high = (seed + step * 0x9E3779B9) & WORD, ((seed >> 32) + step * 0xBB67AE85) & WORD
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [second >> 32 ^ words[1] ^ low, second & WORD, first >> 32 ^ words[3] ^ high, first & WORD]
    top = (np.concatenate(words, axis=1).ravel()[:vocabulary] >> 1).astype(np.float32)
    uniform = np.minimum((top + np.float32(0.5)) * np.float32(2.0**-31), np.float32(1 - 2.0**-24))
    noise: NDArray[np.float32] = (-np.log(-np.log1p(-uniform.astype(np.float64)))).astype(np.float32)
    return noise
