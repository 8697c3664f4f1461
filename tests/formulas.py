"""What the operators for gates, experts and recurrent state compute, in NumPy at double precision.

The recurrent ones are defined over one plain run of tokens from the start of a text. A tree's node is the last of the
run that leads to it.
"""

import numpy as np

from foretree.export.quantize.rounding import hadamard
from foretree.kernels.layout import PANEL


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def rms_norm(x, epsilon):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


def gate(x, gates, gain, first, group, activation, one_for_group, norms_first, epsilon):
    x = np.float64(x).reshape(len(x), -1, group)
    shape = len(x), x.shape[1], 1 if one_for_group else group
    opening = (sigmoid, silu, gelu)[activation](np.float64(gates[:, first : first + shape[1] * shape[2]]))

    def normed(x):
        return x if gain is None else rms_norm(x, epsilon) * gain.reshape(-1, group)

    y = normed(x) * opening.reshape(shape) if norms_first else normed(x * opening.reshape(shape))
    return y.reshape(len(x), -1)


def routes(logits, bias, chosen, uses_sigmoid, renormalises):
    """One row's experts, and their weights."""
    chances = sigmoid(logits) if uses_sigmoid else np.exp(logits - np.logaddexp.reduce(logits))
    best = np.argsort(-(logits if bias is None else chances + bias), kind="stable")[:chosen]
    return best, chances[best] / (chances[best].sum() + 1e-6 * uses_sigmoid if renormalises else 1)


def product(x, values, scales, gain):
    """A row times a packed matrix. For a quantized one, the row is rotated and rounded to int8 by groups."""
    x = np.pad(x, (0, len(gain) - len(x))) * gain
    if scales is None:
        return np.einsum("i,pic->pc", x, values).ravel()
    if values.dtype == np.uint8:
        values = np.concatenate([values & 15, values >> 4], axis=3).astype(np.int8) - 8
    levels = values.swapaxes(1, 2).reshape(len(values), PANEL, scales.shape[1], -1)
    x = x.reshape(levels.shape[2:]) @ hadamard(levels.shape[3]).numpy()
    step = np.maximum(np.abs(x).max(axis=1, keepdims=True), 2.0**-100) / 127
    return np.einsum("gi,pcgi,pgc->pc", np.round(x / step) * step, levels, scales).ravel()


def experts(x, residual, logits, gate_up, down, bias, count, chosen, inner, epsilon, sigmoid, renormalises):
    """`gate_up` and `down` are each the values, scales and gain of all the experts."""

    def own(matrix, expert):
        return (None if part is None else np.split(part, count)[expert] for part in matrix)

    y = np.float64(residual)
    for row, normed in enumerate(rms_norm(np.float64(x), epsilon)):
        for expert, weight in zip(*routes(np.float64(logits[row]), bias, chosen, sigmoid, renormalises), strict=True):
            gates, ups = product(normed, *own(gate_up, expert)).reshape(-1, 2, PANEL // 2).swapaxes(0, 1)
            y[row] += weight * product((silu(gates) * ups).ravel()[:inner], *own(down, expert))[: x.shape[1]]
    return y


def convolve(x, weights, bias, gated):
    """The last token's output, and the tail after it."""
    taps, channels = weights.shape
    first, second, third = (np.float64(x[:, i * channels : (i + 1) * channels]) for i in range(3))
    window = np.pad(first * third if gated else first, ((taps, 0), (0, 0)))[-taps:]
    y = (window * weights).sum(axis=0) + (0 if bias is None else bias)
    return second[-1] * y if gated else silu(y), window[1:]


def recur(x, gates, constants, corrects, key_heads, value_size):
    """The last token's output, and the state after it: Gated DeltaNet if it `corrects`, and otherwise Mamba2."""
    heads = constants.shape[1]
    keys = (x.shape[1] - heads * value_size) // 2
    state = np.zeros((heads, keys // key_heads, value_size))
    for row, row_gates in zip(np.float64(x), np.float64(gates), strict=True):
        q, k = row[: 2 * keys].reshape(2, key_heads, -1).repeat(heads // key_heads, axis=1)
        v, step = row[2 * keys :].reshape(heads, -1), np.logaddexp(0, row_gates[:heads] + constants[1])
        state *= np.exp(constants[0] * step)[:, None, None]
        if corrects:
            q, k = (u / np.sqrt((u * u).sum(axis=1, keepdims=True) + 1e-6) for u in (q, k))
            q /= np.sqrt(q.shape[1])
            change = sigmoid(row_gates[heads:, None]) * (v - np.einsum("hk,hkv->hv", k, state))
        else:
            change = step[:, None] * v
        state += k[:, :, None] * change[:, None]
        y = np.einsum("hk,hkv->hv", q, state) + (0 if corrects else constants[2, :, None] * v)
    strips = np.pad(state, ((0, 0), (0, 0), (0, -value_size % PANEL))).reshape(*state.shape[:2], -1, PANEL)
    return y.ravel(), strips.swapaxes(1, 2)
