"""The latency model: what a forward pass costs on this device, learned from the passes that run anyway.

    seconds = speed * (by_rows[rows] + per_key * cached keys + per_pair * rows * mean cached keys)

A Kalman filter tracks the logarithms of these factors. It starts from a rough guess, in which weights
stream at a fixed rate until arithmetic takes over, and takes neighbouring row counts to err alike.
So there is no calibration run to wait for, and the curve follows the context and the machine's load.
"""

import math
from collections.abc import Sequence

import numpy as np

from foretree.runtime.bundle.manifest import ModelSpec
from foretree.runtime.engines.base import Engine

SECONDS_PER_PASS = 100e-6

KNOTS = np.log([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 128])
# An update takes 0.1 ms with cold caches, so only some passes of a familiar row count are looked at.
FAMILIAR, SPARSEST = 8, 8
HOPE = 0.93  # a row count that has hardly been tried looks this much cheaper, or it might never be
NOISE = 0.08**2  # variance of the logarithm of one timing
SPEED, PER_KEY, PER_PAIR, BY_ROWS = 0, 1, 2, slice(3, None)
# How far each row count's time is that of streaming the weights. That rate and the arithmetic's err separately.
STREAMING = np.interp(KNOTS, np.log([4, 16]), [1, 0])


def _covariance_of(speed: float, attention: float, streaming: float, by_rows: float) -> np.ndarray:
    covariance = np.diag([speed**2, attention**2, attention**2, *np.zeros(len(KNOTS))])
    apart = np.subtract.outer(KNOTS, KNOTS) ** 2
    near = np.exp(-apart / 0.06) * np.outer(KNOTS > 1.5, KNOTS > 1.5)  # lets the knee be as sharp as it is
    covariance[BY_ROWS, BY_ROWS] = by_rows**2 * (np.exp(-apart) + 0.2 * near)
    covariance[BY_ROWS, BY_ROWS] += streaming**2 * np.outer(STREAMING, STREAMING)
    return covariance


PRIOR = _covariance_of(speed=2.0, attention=0.4, streaming=0.8, by_rows=0.15)
DRIFT = _covariance_of(speed=0.02, attention=0.002, streaming=0.02, by_rows=0.004)  # from one update to the next


class LatencyModel:
    def __init__(self, engine: Engine, spec: ModelSpec, like: "LatencyModel | None" = None) -> None:
        """Until its first pass, a model borrows the speed of `like`, which runs on the same device."""
        rates, quant, buckets = engine.rates, engine.bundle.manifest.quant, sorted(engine.bundle.manifest.buckets)
        rows = np.arange(buckets[-1] + 1)
        cached = spec.layers * spec.head_dim
        if engine.portable:  # stock operators pay for the whole bucket and the whole cache, live or not
            rows, cached = np.take(buckets, np.searchsorted(buckets, rows)), 0
        streaming = spec.parameters * {"int4": 0.52, "int8": 1.02, "none": 4}[quant] / rates.bytes
        arithmetic = spec.parameters * rows / (rates.float_products if quant == "none" else rates.products)
        overhead = SECONDS_PER_PASS + spec.layers * rates.layer_seconds
        self._guess = (streaming**6 + arithmetic**6) ** (1 / 6) + overhead
        self._per_key = cached * spec.kv_heads * 4 / rates.bytes
        self._per_pair = cached * spec.heads * 2 / rates.float_products
        log_rows = np.log(np.maximum(rows, 1))
        self._shares = np.stack([np.interp(log_rows, KNOTS, unit) for unit in np.eye(len(KNOTS))], axis=1)
        self._like = like
        self._passes = 0
        self._hope = np.where(np.arange(len(rows)) > 1, HOPE, 1.0)
        self._seen = np.zeros(len(rows), np.int64)  # passes of each row count
        self._logs = np.zeros(len(PRIOR))
        self._covariance = PRIOR.copy()
        self._by_rows = self._guess

    def curve(self, lengths: Sequence[int], most_rows: int) -> list[float]:
        """Seconds for a pass of 0 to `most_rows` rows, over sequences with these cache lengths."""
        by_rows, keys, per_row = self._terms(lengths)
        seconds = (
            np.maximum.accumulate((by_rows * self._hope)[: most_rows + 1]) + keys + per_row * np.arange(most_rows + 1)
        )
        return (seconds * self._speed()).tolist()  # type: ignore[no-any-return]

    def seconds(self, rows: int, lengths: Sequence[int]) -> float:
        by_rows, keys, per_row = self._terms(lengths)
        return float(by_rows[rows] + keys + per_row * rows) * self._speed()

    def observe(self, rows: int, lengths: Sequence[int], seconds: float) -> None:
        self._passes += 1
        if self._passes == 1:
            return  # it paid for first touches of memory
        self._seen[rows] += 1
        self._hope[rows] = min(1.0, self._hope[rows] + (1 - HOPE) / 3)
        seen = int(self._seen[rows])
        if seen > FAMILIAR and seen % min(SPARSEST, 3 + seen // 64):
            return
        by_rows, keys, per_row = self._terms(lengths)
        total = by_rows[rows] + keys + per_row * rows
        jacobian = np.concatenate([[total, keys, per_row * rows], by_rows[rows] * self._shares[rows]]) / total
        self._covariance += DRIFT
        projected = self._covariance @ jacobian  # P H'
        variance = jacobian @ projected + NOISE
        # One stalled pass says little about the next.
        bound = 2 * math.sqrt(variance)
        innovation = min(max(math.log(max(seconds, 1e-9) / total) - self._logs[SPEED], -2 * bound), bound)
        self._logs += projected * (innovation / variance)
        self._covariance -= np.outer(projected, projected / variance)
        self._by_rows = self._guess * np.exp(self._shares @ self._logs[BY_ROWS])

    def _speed(self) -> float:
        return self._like._speed() if self._like and self._passes < 2 else math.exp(self._logs[SPEED])

    def _terms(self, lengths: Sequence[int]) -> tuple[np.ndarray, float, float]:
        keys = sum(lengths)
        return (
            self._by_rows,
            self._per_key * math.exp(self._logs[PER_KEY]) * keys,
            self._per_pair * math.exp(self._logs[PER_PAIR]) * keys / len(lengths),
        )
