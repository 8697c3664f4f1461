"""The sampler that defines the output. The verify graph is its fast path.

Order: grammar, logit_bias, repetition, frequency and presence penalties, temperature, top_k, top_p, min_p.
"""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.errors import GrammarError
from foretree.runtime.request.options import Options

if TYPE_CHECKING:  # llguidance is loaded on first use
    from foretree.runtime.sampling.grammar import Grammar

Logits = NDArray[np.float32]


class Sampler:
    """For one request. It must be told every token that is emitted."""

    def __init__(self, options: Options, prompt: Iterable[int], grammar: "Grammar | None" = None) -> None:
        self._options, self._grammar = options, grammar
        self.restart(prompt, [])
        self._random = random.Random(options.seed % (1 << 64))
        self._biased = np.fromiter(options.logit_bias, np.int64)
        self._biases = np.fromiter(options.logit_bias.values(), np.float32)

    def restart(self, prompt: Iterable[int], output: list[int]) -> None:
        self._seen, self._emitted = {*prompt, *output}, Counter(output)

    def note(self, token: int) -> None:
        self._seen.add(token)
        self._emitted[token] += 1

    def choose(self, logits: Logits, noise: Logits | None) -> int:
        """`noise` is this position's, or None at temperature 0."""
        options = self._options
        if options.adjusts_logits:
            logits = self._adjusted(logits)
            if self._grammar and logits.max() == -np.inf:
                raise GrammarError("the output cannot go on under its grammar: logit_bias forbids all that it allows")
        if noise is None:
            return int(logits.argmax())
        scores = logits + np.float32(options.temperature) * noise
        if options.filters_tokens:
            allowed = self._allowed(logits)
            return int(allowed[scores[allowed].argmax()])
        return int(scores.argmax())

    def distribution(self, logits: Logits, path: Sequence[int]) -> NDArray[np.float64] | None:
        """The distribution of `choose` if these further tokens had been emitted; None if no token is possible."""
        options = self._options
        if options.adjusts_logits:
            logits = self._adjusted(logits, path)
        if not np.isfinite(peak := logits.max()):
            return None
        with np.errstate(over="ignore"):
            weights = np.exp((logits - peak).astype(np.float64) / options.temperature)
        if options.filters_tokens:
            weights[np.isin(np.arange(len(logits)), self._allowed(logits), invert=True)] = 0
        return weights / weights.sum()  # type: ignore[no-any-return]

    def sample(self, weights: NDArray[np.float64]) -> int:
        """For the `verify` rules, which draw from a stream of their own."""
        bounds = np.cumsum(weights)
        return int(np.searchsorted(bounds, (1 - self._random.random()) * bounds[-1]))

    def _allowed(self, logits: Logits) -> NDArray[np.int64]:
        options, tokens = self._options, np.arange(len(logits))
        if 0 < options.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - logits.max()).astype(np.float64) / options.temperature)
        kept = _nucleus(weights, options.top_p) if options.top_p < 1 else np.arange(len(tokens))
        return tokens[kept[weights[kept] >= options.min_p]]  # type: ignore[no-any-return]

    def _adjusted(self, logits: Logits, path: Sequence[int] = ()) -> Logits:
        options, emitted = self._options, self._emitted + Counter(path) if path else self._emitted
        logits = np.where(self._grammar.allowed(path), logits, np.float32(-np.inf)) if self._grammar else logits.copy()
        logits[self._biased] += self._biases
        if options.repetition_penalty != 1:
            seen = np.fromiter(self._seen.union(path), np.int64)
            penalty, values = np.float32(options.repetition_penalty), logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        counts = np.fromiter(emitted.values(), np.float32)
        logits[np.fromiter(emitted, np.int64)] -= options.frequency_penalty * counts + options.presence_penalty
        return logits


def _nucleus(weights: NDArray[np.float64], top_p: float) -> NDArray[np.int64]:
    """The indices of the fewest weights that together reach the share `top_p`."""
    total = weights.sum()
    # Weights below this cannot add up to the part that is cut off, so they need no sorting.
    likely = np.flatnonzero(weights >= total * (1 - top_p) / (2 * len(weights)))
    ranked = likely[np.argsort(-weights[likely], kind="stable")]
    return ranked[: np.searchsorted(np.cumsum(weights[ranked]), top_p * total) + 1]


def log_softmax(logits: Logits) -> NDArray[Any]:
    shifted = logits - logits.max()
    return shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))  # type: ignore[no-any-return]


def top_logprobs(logits: Logits, token: int, count: int) -> dict[int, float]:
    """The model's own log-probabilities: of the chosen token first, then of the `count` likeliest."""
    logprobs = log_softmax(logits)
    likeliest = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    return {
        each: float(logprobs[each]) for each in [token, *sorted(likeliest, key=lambda each: (-logprobs[each], each))]
    }
