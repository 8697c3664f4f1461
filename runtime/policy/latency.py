"""The latency model: what a forward pass costs on this device, learned from the passes that run anyway.

    seconds = bend[rows] * max(streaming * touched[rows], per_row * rows)
              + per_key * cached keys + per_pair * rows * mean cached keys

Weights stream at a fixed rate until arithmetic takes over (the maximum is a soft one).
More rows touch more experts: each is taken to choose its own at random.
A pass of one row measures the first, and a prefill the second, so the knee is known before the first tree.
A Kalman filter tracks the logarithms of all these factors,
and takes neighbouring row counts to bend alike. So the curve follows the context and the machine's load.
"""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from foretree.runtime.bundle.manifest import CacheKind, ModelSpec
from foretree.runtime.engines.base import Engine

SECONDS_PER_PASS = 100e-6
BYTES_PER_WEIGHT = {"int4": 0.52, "int8": 1.02, "none": 4}

KNOTS = np.log([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 128])
KNEE = 4  # the exponent of the soft maximum
# An update takes some tenths of a millisecond with cold caches, so only some passes of a familiar row count are used.
FAMILIAR, SPARSEST = 3, 16
HOPE = 0.95  # a row count that has hardly been tried looks this much cheaper, or it might never be
NOISE = 0.08**2  # variance of the logarithm of one timing
PREFILL_ROWS = 16  # from which a pass is mostly arithmetic on any CPU
# A pass can stall, but never hurry. Until a few trees have run, one that is far too quick shows that others stalled.
FEW_TREES, FAR_QUICKER = 8, 1.8  # at 1.5, jitter alone would often do it
SECOND_ROW = 0.3  # the most that it is hoped to add to a pass until it is tried, lest a stalled prefill rule out trees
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
        self, engine: Engine, spec: ModelSpec, like: "LatencyModel | None" = None, caches: Sequence[CacheKind] = ()
    ) -> None:
        """Until it has measured a rate, a model borrows that of `like`, which runs on the same device.

        `caches` are those of its graph; by default, keys and values in each layer.
        """
        rates, quant, buckets = engine.rates, engine.bundle.manifest.quant, sorted(engine.bundle.manifest.buckets)
        attending = caches.count("kv") + caches.count("window") if caches else spec.layers
        rows, cached, active = np.arange(buckets[-1] + 1), attending * spec.head_dim, spec.active_parameters
        further = (1 - spec.expert_share) - (1 - spec.expert_share) ** np.maximum(rows, 1)
        touched = 1 + spec.expert_parameters * further / active
        # The output matrix is only for the rows that want logits.
        self._output_share = min(0.5, spec.vocabulary * spec.heads * spec.head_dim / active)
        if engine.portable:  # stock operators pay for the whole bucket, the whole cache and every expert
            rows, cached, self._output_share = np.take(buckets, np.searchsorted(buckets, rows)), 0, 0
            active, touched = spec.parameters - spec.table_parameters - spec.encoder_parameters, np.ones(len(rows))
        self._guess = [
            active * BYTES_PER_WEIGHT[quant] / rates.bytes + SECONDS_PER_PASS + spec.layers * rates.layer_seconds,
            active / (rates.float_products if quant == "none" else rates.products),
            cached * spec.kv_heads * 4 / rates.bytes,
            cached * spec.heads * 2 / rates.float_products,
        ]
        self._touched: list[float] = touched.tolist()  # by rows: the weights that are read, over those for one row
        self._paid_rows: list[int] = rows.tolist()
        places = np.interp(np.log(np.maximum(rows, 1)), KNOTS, range(len(KNOTS))).tolist()
        # For each row count: the state's index of the knot below it, and how far it is towards the next.
        self._knots = [(BENDS.start + (knot := min(int(at), len(KNOTS) - 2)), at - knot) for at in places]
        self._window, self._windowed_share = spec.window, caches.count("window") / max(1, attending)
        self.last_seconds = 0.0  # that a pass took, with any work that its tokens need whether drafted or not
        self.learns = True  # or it only notes that
        self._followers: list[LatencyModel] = []
        self._is_warm = False
        self._hoped: list[float] = []  # by rows, once it is asked for
        self._start_over()
        if like:
            like._followers.append(self)

    def _start_over(self) -> None:
        self._unmeasured = [STREAMING, PER_ROW, PER_KEY, PER_PAIR]
        self._seen = [0] * len(self._paid_rows)  # passes of each row count
        self._covariance = PRIOR.copy()
        self._set([0.0] * len(PRIOR))

    def curve(self, lengths: Sequence[int], most_rows: int) -> list[float]:
        """Seconds for a pass of 0 to `most_rows` rows, over sequences with these cache lengths."""
        if len(self._hoped) <= most_rows:
            hoped = [self._weights_seconds(rows) * self._hope(rows) for rows in range(most_rows + 1)]
            if most_rows > 1 and not self._seen[2]:
                hoped[2] = min(hoped[2], hoped[1] * (1 + SECOND_ROW * (self._paid_rows[2] - 1)))
            self._hoped = list(itertools.accumulate(hoped, max))
        keys, per_row = self._attention(lengths)
        return [seconds + keys + per_row * rows for rows, seconds in enumerate(self._hoped[: most_rows + 1])]

    def seconds(self, rows: int, lengths: Sequence[int]) -> float:
        keys, per_row = self._attention(lengths)
        return self._weights_seconds(rows) + keys + per_row * rows

    def prefill_seconds(self, tokens: int) -> float:
        rows = len(self._seen) - 1
        return self.seconds(rows, [tokens // 2]) * tokens / rows

    def observe(self, rows: int, lengths: Sequence[int], seconds: float, picks: int | None = None) -> None:
        """`picks` of the rows got logits; by default all."""
        self.last_seconds = seconds
        if not (self._is_warm and self.learns):
            self._is_warm = True
            return  # the first paid for first touches of memory
        self._seen[rows] = seen = self._seen[rows] + 1
        if seen > FAMILIAR and seen % min(SPARSEST, 4 + seen // 16):
            return
        work = 1 - self._output_share * (0 if picks is None else 1 - picks / rows)
        weights, (keys, per_row) = self._weights_seconds(rows, work), self._attention(lengths)
        total = weights + keys + per_row * rows
        if seconds * FAR_QUICKER < total and rows < PREFILL_ROWS and self._rests_on_few_passes():
            self._start_over()
            self.observe(rows, lengths, seconds, picks)
            return
        waiting = weights / (1 + (self._arithmetic_seconds(rows, work) / self._streaming_seconds(rows)) ** KNEE)
        slopes = [waiting, weights - waiting, keys, per_row * rows, *[0.0] * len(KNOTS)]
        knot, further = self._knots[rows]
        slopes[knot : knot + 2] = weights * (1 - further), weights * further
        self._update([slope / total for slope in slopes], math.log(max(seconds, 1e-9) / total))
        measured = (PER_ROW, PER_PAIR) if rows >= PREFILL_ROWS else (STREAMING, PER_KEY)
        self._unmeasured = [factor for factor in self._unmeasured if factor not in measured]
        for other in self._followers:
            if other._unmeasured:
                other._set([(self if at in other._unmeasured else other)._logs[at] for at in range(len(PRIOR))])

    def _hope(self, rows: int) -> float:
        return 1.0 if rows < 2 else min(1.0, HOPE + (1 - HOPE) * self._seen[rows] / FAMILIAR)

    def _rests_on_few_passes(self) -> bool:
        return STREAMING not in self._unmeasured and sum(self._seen[2:PREFILL_ROWS]) <= FEW_TREES

    def _update(self, jacobian: list[float], innovation: float) -> None:
        """Mostly in plain Python: right after a pass, each kind of NumPy call takes tens of microseconds."""
        self._covariance += DRIFT
        projected = self._covariance.dot(jacobian)  # P H'
        gains = projected.tolist()
        variance = sum(map(operator.mul, jacobian, gains)) + NOISE
        bound = 2 * math.sqrt(variance)  # one stalled pass says little about the next
        step = min(max(innovation, -2 * bound), bound) / variance
        self._covariance -= projected[:, None] * (projected * (1 / variance))
        self._set([log + gain * step for log, gain in zip(self._logs, gains, strict=True)])

    def _set(self, logs: list[float]) -> None:
        self._logs = logs
        self._factors = [guess * math.exp(log) for guess, log in zip(self._guess, logs[FACTORS], strict=True)]
        self._hoped = []

    def _weights_seconds(self, rows: int, work: float = 1.0) -> float:
        (knot, further), logs = self._knots[rows], self._logs
        arithmetic = self._arithmetic_seconds(rows, work)
        bend = math.exp(logs[knot] + further * (logs[knot + 1] - logs[knot]))
        return bend * math.pow(self._streaming_seconds(rows) ** KNEE + arithmetic**KNEE, 1 / KNEE)

    def _streaming_seconds(self, rows: int) -> float:
        return self._factors[STREAMING] * self._touched[rows]

    def _arithmetic_seconds(self, rows: int, work: float) -> float:
        return self._factors[PER_ROW] * self._paid_rows[rows] * work

    def _attention(self, lengths: Sequence[int]) -> tuple[float, float]:
        """Seconds for reading the cache, and for each row's products with it."""
        keys: float = sum(lengths)
        if self._windowed_share:
            keys -= self._windowed_share * sum([max(0, length - self._window) for length in lengths])
        return self._factors[PER_KEY] * keys, self._factors[PER_PAIR] * keys / len(lengths)
