"""The latency model: what a forward pass costs on this device, learned from the passes that run anyway.

    seconds = bend[rows] * max(streaming, per_row * rows) + per_key * cached keys + per_pair * rows * mean cached keys

Weights stream at a fixed rate until arithmetic takes over (the maximum is a soft one).
A pass of one row measures the first, and a prefill the second, so the knee is known before the first tree.
A Kalman filter tracks the logarithms of all these factors,
and takes neighbouring row counts to bend alike. So the curve follows the context and the machine's load.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from foretree.runtime.bundle.manifest import ModelSpec
from foretree.runtime.engines.base import Engine

SECONDS_PER_PASS = 100e-6
BYTES_PER_WEIGHT = {"int4": 0.52, "int8": 1.02, "none": 4}

KNOTS = np.log([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 128])
KNEE = 4  # the exponent of the soft maximum
# An update takes some tenths of a millisecond with cold caches, so only some passes of a familiar row count are used.
FAMILIAR, SPARSEST = 4, 16
HOPE = 0.95  # a row count that has hardly been tried looks this much cheaper, or it might never be
NOISE = 0.08**2  # variance of the logarithm of one timing
PREFILL_ROWS = 16  # from which a pass is mostly arithmetic on any CPU
STREAMING, PER_ROW, PER_KEY, PER_PAIR, FACTORS, BENDS = 0, 1, 2, 3, slice(4), slice(4, None)


def _covariance_of(speed: float, rates: float, attention: float, bends: float) -> np.ndarray:
    """`speed` moves all four factors, and `rates` those that wait on memory apart from those that compute."""
    covariance = np.diag([0, 0, attention**2, attention**2, *np.zeros(len(KNOTS))])
    covariance[FACTORS, FACTORS] += speed**2 + rates**2 * np.tile(np.eye(2), (2, 2))
    apart = np.subtract.outer(KNOTS, KNOTS) ** 2
    covariance[BENDS, BENDS] = bends**2 * (np.exp(-apart) + 0.2 * np.exp(-apart / 0.06))  # a tile's edge is sharp
    return covariance


PRIOR = _covariance_of(speed=2.0, rates=0.8, attention=0.4, bends=0.08)
DRIFT = _covariance_of(speed=0.02, rates=0.01, attention=0.002, bends=0.004)  # from one update to the next


class LatencyModel:
    def __init__(
        self, engine: Engine, spec: ModelSpec, like: "LatencyModel | None" = None, windowed: float = 0
    ) -> None:
        """Until it has measured a rate, a model borrows that of `like`, which runs on the same device.

        `windowed` is the share of its layers that have a sliding window.
        """
        rates, quant, buckets = engine.rates, engine.bundle.manifest.quant, sorted(engine.bundle.manifest.buckets)
        self._rows = np.arange(buckets[-1] + 1)
        cached = spec.layers * spec.head_dim
        # The output matrix is only for the rows that want logits.
        self._output_share = min(0.5, spec.vocabulary * spec.heads * spec.head_dim / spec.parameters)
        if engine.portable:  # stock operators pay for the whole bucket and the whole cache, live or not
            self._rows, cached, self._output_share = np.take(buckets, np.searchsorted(buckets, self._rows)), 0, 0
        overhead = SECONDS_PER_PASS + spec.layers * rates.layer_seconds
        self._guess = np.array(
            [
                spec.parameters * BYTES_PER_WEIGHT[quant] / rates.bytes + overhead,
                spec.parameters / (rates.float_products if quant == "none" else rates.products),
                cached * spec.kv_heads * 4 / rates.bytes,
                cached * spec.heads * 2 / rates.float_products,
            ]
        )
        self._window, self._windowed_share = spec.window, windowed
        log_rows = np.log(np.maximum(self._rows, 1))
        self._shares = np.stack([np.interp(log_rows, KNOTS, unit) for unit in np.eye(len(KNOTS))], axis=1)
        self._followers: list[LatencyModel] = []
        self._unmeasured = [STREAMING, PER_ROW, PER_KEY, PER_PAIR]
        self._is_warm = False
        self._hope = np.where(np.arange(len(self._rows)) > 1, HOPE, 1.0)
        self._seen = [0] * len(self._rows)  # passes of each row count
        self._logs = np.zeros(len(PRIOR))
        self._covariance = PRIOR.copy()
        self._refresh()
        if like:
            like._followers.append(self)

    def curve(self, lengths: Sequence[int], most_rows: int) -> list[float]:
        """Seconds for a pass of 0 to `most_rows` rows, over sequences with these cache lengths."""
        keys, per_row = self._attention(lengths)
        return [seconds + keys + per_row * rows for rows, seconds in enumerate(self._hoped[: most_rows + 1])]

    def seconds(self, rows: int, lengths: Sequence[int]) -> float:
        keys, per_row = self._attention(lengths)
        return self._by_rows[rows] + keys + per_row * rows

    def prefill_seconds(self, tokens: int) -> float:
        rows = len(self._by_rows) - 1
        return self.seconds(rows, [tokens // 2]) * tokens / rows

    def observe(self, rows: int, lengths: Sequence[int], seconds: float, picks: int | None = None) -> None:
        """`picks` of the rows got logits; by default all."""
        if not self._is_warm:
            self._is_warm = True
            return  # it paid for first touches of memory
        self._seen[rows] = seen = self._seen[rows] + 1
        if seen > FAMILIAR and seen % min(SPARSEST, 2 + seen // 16):
            return
        self._hope[rows] = min(1.0, self._hope[rows] + (1 - HOPE) / 3)
        streaming, arithmetic = self._factors[STREAMING], self._factors[PER_ROW] * float(self._rows[rows])
        arithmetic *= 1 - self._output_share * (0 if picks is None else 1 - picks / rows)
        weights = math.exp(self._shares[rows] @ self._logs[BENDS]) * _soft_maximum(streaming, arithmetic)
        waiting = weights / (1 + (arithmetic / streaming) ** KNEE)
        keys, per_row = self._attention(lengths)
        total = weights + keys + per_row * rows
        jacobian = np.array([waiting, weights - waiting, keys, per_row * rows, *(weights * self._shares[rows])]) / total
        self._covariance += DRIFT
        projected = self._covariance @ jacobian  # P H'
        variance = jacobian @ projected + NOISE
        # One stalled pass says little about the next.
        bound = 2 * math.sqrt(variance)
        innovation = min(max(math.log(max(seconds, 1e-9) / total), -2 * bound), bound)
        self._logs += projected * (innovation / variance)
        self._covariance -= np.outer(projected, projected / variance)
        self._refresh()
        measured = (PER_ROW, PER_PAIR) if rows >= PREFILL_ROWS else (STREAMING, PER_KEY)
        self._unmeasured = [factor for factor in self._unmeasured if factor not in measured]
        for follower in self._followers:
            follower._borrow(self._logs)

    def _borrow(self, logs: np.ndarray) -> None:
        if self._unmeasured:
            self._logs[self._unmeasured] = logs[self._unmeasured]
            self._refresh()

    def _refresh(self) -> None:
        self._factors: list[float] = (self._guess * np.exp(self._logs[FACTORS])).tolist()
        by_rows = _soft_maximum(self._factors[STREAMING], self._factors[PER_ROW] * self._rows)
        by_rows *= np.exp(self._shares @ self._logs[BENDS])
        self._by_rows: list[float] = by_rows.tolist()
        self._hoped: list[float] = np.maximum.accumulate(by_rows * self._hope).tolist()

    def _attention(self, lengths: Sequence[int]) -> tuple[float, float]:
        """Seconds for reading the cache, and for each row's products with it."""
        keys: float = sum(lengths)
        if self._windowed_share:
            keys -= self._windowed_share * sum([max(0, length - self._window) for length in lengths])
        return self._factors[PER_KEY] * keys, self._factors[PER_PAIR] * keys / len(lengths)


def _soft_maximum(streaming: float, arithmetic: Any) -> Any:
    return (streaming**KNEE + arithmetic**KNEE) ** (1 / KNEE)
