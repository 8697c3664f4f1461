"""The operators of encoders and of cross-attention, against NumPy."""

import numpy as np
import pytest
from scipy.special import softmax

from foretree.kernels import layout
from nodes import assert_close, check, ints, matrix, normal, on_every_set, run, same_bits

HEADS = 3


def attended(queries, keys, values, scale, added=0):
    """Each is [rows, heads, size]."""
    weights = softmax(np.einsum("qhd,khd->hqk", queries, keys, dtype=np.float64) * scale + added, axis=2)
    return np.einsum("hqk,khd->qhd", weights, values).reshape(len(queries), -1).astype(np.float32)


def full_attention(qkv, live, bits, biases=None, **options):
    settings = {"heads": HEADS, "head_size": qkv.shape[3], "scale": 0.2, "bits": bits}
    inputs = {"qkv": qkv.reshape(len(qkv), -1), "live": ints(live), "biases": biases}
    return [run("FullAttention", inputs, **settings, **options)[0][:live]]


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-5), (16, 2e-3), (8, 3e-2)])
@pytest.mark.parametrize(("rows", "size"), [(1, 5), (13, 72), (128, 64), (301, 32), (131, 128)])
def test_full_attention(bits, tolerance, rows, size):
    qkv = normal(np.random.default_rng(rows), rows + 2, 3, HEADS, size)
    qkv[rows:] = np.nan
    (output,) = on_every_set(lambda: full_attention(qkv, rows, bits))
    assert_close(output, attended(*qkv[:rows].swapaxes(0, 1), 0.2), tolerance)
    assert same_bits(full_attention(qkv, rows, bits, threads=3), [output])


def test_at_int8_common_offsets_and_one_dominant_key_cost_little():
    """Real encoders have both. Beside the dominant key, the weights of its whole group round to 0."""
    qkv = normal(np.random.default_rng(0), 256, 3, HEADS, 64)
    qkv[:, 0, :, 0], qkv[7, 1, :, 0] = 4, 9
    qkv[:, 1:, :, 1:9] += 300
    expected = attended(*qkv.swapaxes(0, 1), 0.2)
    assert np.abs(full_attention(qkv, 256, 8)[0] - expected).mean() < 0.03


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_at_int8_all_instruction_sets_survive_any_number(bad):
    qkv = normal(np.random.default_rng(0), 40, 3, HEADS, 32)
    good = full_attention(qkv, 40, 8)[0]
    qkv[3, :, 0, 5] = bad
    assert same_bits(on_every_set(lambda: [full_attention(qkv, 40, 8)[0][:, 32:]]), [good[:, 32:]])


def test_relative_biases_end_at_their_reach():
    random, rows, reach = np.random.default_rng(0), 90, 11
    qkv, table = normal(random, rows, 3, HEADS, 24), normal(random, HEADS, 2 * reach + 1)
    added = table[:, (np.arange(rows) - np.arange(rows)[:, None]).clip(-reach, reach) + reach]
    biases = np.pad(table, ((0, 0), (layout.BIAS_MARGIN,) * 2), "edge")
    (output,) = on_every_set(lambda: full_attention(qkv, rows, 32, biases))
    assert_close(output, attended(*qkv.swapaxes(0, 1), 0.2, added))


def cross_inputs(dtype=np.float32, size=40, lengths=(70, 33)):
    random, shape = np.random.default_rng(0), layout.cache_shape(HEADS, size, dtype == np.int8)[2:]
    sources = [normal(random, length, 2, HEADS, size) for length in lengths]
    stored = [
        run(
            "StoreCross",
            {"kv": kv.reshape(len(kv), -1), "cache": np.zeros((1, 3, *shape), dtype), "live": ints(len(kv))},
            head_size=size,
        )[0]
        for kv in sources
    ]
    inputs = {"queries": normal(random, 17, HEADS * size), "cache": np.concatenate(stored)}
    return inputs | {"sequences": ints(*[1] * 14, 0, 0, -1), "lengths": ints(*lengths), "live": ints(16)}, sources


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3), (np.int8, 3e-2)])
def test_each_row_attends_to_the_cross_cache_of_its_sequence(dtype, tolerance):
    inputs, sources = cross_inputs(dtype)
    queries = inputs["queries"].reshape(17, HEADS, -1)
    parts = [
        attended(rows, *kv.swapaxes(0, 1), 0.2)
        for rows, kv in [(queries[:14], sources[1]), (queries[14:16], sources[0])]
    ]
    check("CrossAttention", inputs, tolerance, [np.concatenate(parts)], heads=HEADS, head_size=40, scale=0.2)


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [({"lengths": ints(97, 1)}, "length"), ({"live": ints(17)}, "sequence"), ({"lengths": ints(1)}, "lengths")],
)
def test_cross_attention_refuses_what_would_leave_its_cache(changed, complaint):
    with pytest.raises(Exception, match=complaint):
        run("CrossAttention", cross_inputs()[0] | changed, heads=HEADS, head_size=40, scale=0.2)


def test_a_source_that_is_longer_than_the_cache_is_refused():
    with pytest.raises(Exception, match="slot"):
        cross_inputs(lengths=[97])


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize("threads", [1, 3])
def test_many_rows_get_the_bits_that_each_would_get_alone(bits, threads):
    random, rows = np.random.default_rng(0), 403
    x, residual, weights = normal(random, rows, 70), normal(random, rows, 45), matrix(random, bits, 45, 70)

    def linear(own):
        inputs = {
            "x": x[own],
            **weights,
            "picks": None,
            "live": ints(len(x[own])),
            "bias": None,
            "residual": residual[own],
        }
        return run("Linear", inputs, threads=threads, columns=45, norm=1, epsilon=0.1, activation=0)[0]

    assert same_bits([linear(slice(None))], [np.concatenate([linear(slice(at, at + 31)) for at in range(0, rows, 31)])])
