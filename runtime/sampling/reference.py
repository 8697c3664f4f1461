"""What the sampling kernels compute, in NumPy. An installation with no kernels uses these."""

import numpy as np
from numpy.typing import NDArray

from foretree.kernels import Logits


def allowed_tokens(logits: Logits, temperature: float, top_k: int, top_p: float, min_p: float) -> NDArray[np.int64]:
    tokens = np.arange(len(logits))
    if 0 < top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
    with np.errstate(over="ignore"):
        weights = np.exp((logits[tokens] - logits.max()).astype(np.float64) / temperature)
    kept = _nucleus(weights, top_p) if top_p < 1 else np.arange(len(tokens))
    return tokens[kept[weights[kept] >= min_p]]  # type: ignore[no-any-return]


def _nucleus(weights: NDArray[np.float64], top_p: float) -> NDArray[np.int64]:
    """The indices of the fewest weights that together reach the share `top_p`."""
    total = weights.sum()
    # Weights below this cannot add up to the part that is cut off, so they need no sorting.
    likely = np.flatnonzero(weights >= total * (1 - top_p) / (2 * len(weights)))
    ranked = likely[np.argsort(-weights[likely], kind="stable")]
    return ranked[: np.searchsorted(np.cumsum(weights[ranked]), top_p * total) + 1]


def sample(logits: Logits, noise: Logits | None, temperature: float, top_k: int, top_p: float, min_p: float) -> int:
    """-1 if a logit is NaN, or the highest is infinite. `noise` is None at temperature 0."""
    if not np.isfinite(logits.max()):
        return -1
    if noise is None:
        return int(logits.argmax())
    allowed = allowed_tokens(logits, temperature, top_k, top_p, min_p)
    return int(allowed[(logits[allowed] + np.float32(temperature) * noise[allowed]).argmax()])


def penalize(
    logits: Logits,
    tokens: NDArray[np.int32],
    counts: NDArray[np.int32],
    repetition: float,
    frequency: float,
    presence: float,
) -> None:
    """In place. `counts` says how often each token was emitted: 0 for one that only the prompt has."""
    values = np.where(logits[tokens] > 0, logits[tokens] / repetition, logits[tokens] * repetition)
    logits[tokens] = np.where(counts > 0, values - (frequency * counts.astype(np.float32) + presence), values)


def log_sum_exp(logits: Logits) -> float:
    peak = logits.max()
    return float(peak + np.log(np.exp(logits - peak).sum(dtype=np.float64)))


def likeliest(logits: Logits, count: int) -> list[int]:
    """In order; ties go to the lower id."""
    tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count]) if count else np.arange(0)
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]].tolist()  # type: ignore[no-any-return]
