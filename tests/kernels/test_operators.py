"""Each operator, under each instruction set, against its definition in standard ONNX."""

import numpy as np
import pytest

from foretree.kernels import layout
from nodes import USUAL, attention_inputs, check, ints, matrix, normal, run


def linear_inputs(random, bits, rows, inputs, columns):
    x = random.integers(-50, 50, (rows + 2, inputs)).astype(np.float32)
    rest = {"picks": None, "live": ints(rows), "bias": None, "residual": None, "shift": None, "panels": None}
    return {"x": x} | matrix(random, bits, columns, inputs) | rest


PLAIN = {"norm": 0, "epsilon": 0.0, "activation": 0}


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize("rows", [1, 2, 5, 7, 9, 12, 13, 37])
@pytest.mark.parametrize(("inputs", "columns"), [(7, 5), (192, 96), (1024, 330)])
def test_linear(bits, rows, inputs, columns):
    check("Linear", linear_inputs(np.random.default_rng(rows), bits, rows, inputs, columns), columns=columns, **PLAIN)


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize("activation", range(len(layout.ACTIVATIONS)))
@pytest.mark.parametrize("norm", range(len(layout.NORMS)))
def test_linear_with_everything_fused(bits, activation, norm):
    random = np.random.default_rng(0)
    packed = 96 if layout.ACTIVATIONS[activation].endswith("glu") else 64
    inputs = linear_inputs(random, bits, 6, 200, packed)
    inputs |= {
        "picks": ints(7, 0, 3, 99),
        "live": ints(3),
        "bias": normal(random, packed),
        "residual": normal(random, 8, 41),
        "shift": normal(random, len(inputs["gain"])) / 64,
        "panels": np.array([False, True]) if layout.ACTIVATIONS[activation] == "softcap" else None,
    }
    inputs["x"] = 20 * normal(random, 8, 200)  # whole numbers would tie between two levels after the norm
    check("Linear", inputs, columns=41, norm=norm, epsilon=100.0, activation=activation, cap=0.5)


@pytest.mark.parametrize("norm", range(len(layout.NORMS)))
@pytest.mark.parametrize("picks", [None, ints(4, 0, 99)])
def test_add_norm(norm, picks):
    random = np.random.default_rng(0)
    inputs = {"x": normal(random, 3, 37) + 1, "residual": normal(random, 5, 37), "live": ints(2), "picks": picks}
    inputs |= {"gain": normal(random, 37) if norm else None, "shift": None}
    check("AddNorm", inputs, norm=norm, epsilon=0.1, gelu=0)
    alone = {"residual": None, "picks": None, "gain": 3 * normal(random, 37), "shift": normal(random, 37)}
    check("AddNorm", inputs | alone, norm=norm, epsilon=0.1, gelu=1)
    check("AddNorm", inputs | {"scale": np.float32([-0.3])}, norm=norm, epsilon=0.1, gelu=0)


@pytest.mark.parametrize(("bits", "level"), [(4, 7), (4, -8), (8, 127), (8, -127)])
@pytest.mark.parametrize(("sign", "rows"), [(1, 3), (-1, 8)])
def test_extreme_products_do_not_saturate(bits, level, sign, rows):
    inputs = linear_inputs(np.random.default_rng(0), bits, rows, 128, 32)
    inputs["values"] = layout.pack_values(np.full((32, 128), level), bits)
    inputs["x"][:] = 0
    inputs["x"][:, 0] = sign  # its transform is the same in all 128 places
    check("Linear", inputs, columns=32, **PLAIN)


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize("size", [20, 192, 256])
def test_embed(bits, size):
    table = matrix(np.random.default_rng(size), bits, 70, size)
    check("Embed", {"tokens": ints(0, 69, 17, 32, -5)} | table | {"live": ints(4)}, columns=size)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs"), [(2, 2, 8, 4), (9, 3, 64, 32), (16, 16, 32, 16), (4, 1, 80, 20)]
)
@pytest.mark.parametrize(("counts", "lengths"), [([1], [0]), ([1], [127]), ([9], [30]), ([40, 0, 3], [64, 5, 17])])
def test_attention(dtype, heads, kv_heads, size, pairs, counts, lengths):
    inputs = attention_inputs(np.random.default_rng(size), dtype, heads, kv_heads, size, counts, lengths, pairs)
    check("Attention", inputs, heads=heads, head_size=size, scale=size**-0.5, **USUAL)


@pytest.mark.parametrize("window", [1, 3, 17, 32, 70, 500])
@pytest.mark.parametrize("rotary", [True, False])
def test_attention_with_a_window_a_cap_and_head_norms(window, rotary):
    random = np.random.default_rng(window)
    inputs = attention_inputs(random, np.float32, 4, 2, 24, [45, 2], [75, 0]) | {"head_gains": normal(random, 2, 24)}
    inputs |= {} if rotary else {"rope": None}
    check("Attention", inputs, heads=4, head_size=24, scale=0.3, epsilon=0.01, cap=2.0, window=window)


def with_empty_int8_cache(inputs, kv_heads, size):
    return inputs | {
        "cache": np.zeros([*inputs["cache"].shape[:2], *layout.cache_shape(kv_heads, size, True)[2:]], np.int8)
    }


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 2, 8), (9, 3, 64), (4, 1, 80), (2, 1, 256)])
def test_attention_at_int8_is_close_to_the_definition_despite_an_outlying_key(heads, kv_heads, size):
    inputs = attention_inputs(np.random.default_rng(size), np.float32, heads, kv_heads, size, [45, 3], [0, 0])
    inputs["qkv"][:, heads * size] += 20
    settings = {"heads": heads, "head_size": size, "scale": 0.3 * size**-0.5, **USUAL}
    expected = run("Attention", inputs, defined=True, **settings)[0]
    ours = run("Attention", with_empty_int8_cache(inputs, kv_heads, size), **settings)[0][:48]
    assert np.linalg.norm(ours - expected) < 0.015 * np.linalg.norm(expected)


@pytest.mark.parametrize("at_int8", [False, True])
def test_a_hidden_row_cannot_poison_the_others(at_int8):
    inputs = attention_inputs(np.random.default_rng(0), np.float16, 2, 2, 8, [3], [5])
    inputs = with_empty_int8_cache(inputs, 2, 8) if at_int8 else inputs
    inputs["mask"][2, 1], inputs["positions"][2] = False, 6
    clean = run("Attention", inputs, heads=2, head_size=8, scale=1.0, **USUAL)[0]
    for poison in np.nan, np.inf, 1e30:
        inputs["qkv"][1] = poison
        assert np.array_equal(
            run("Attention", inputs, heads=2, head_size=8, scale=1.0, **USUAL)[0][[0, 2]], clean[[0, 2]]
        )


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_commit(dtype):
    cache = normal(np.random.default_rng(0), 2, 3, *layout.cache_shape(3, 40)[2:]).astype(dtype)
    moves = np.array([[0, 31, 30], [0, 40, 31], [1, 95, 0], [9, 9, 9]], np.int32)
    (moved,) = check("Commit", {"cache": cache, "moves": moves, "live": ints(3)}, tolerance=0)
    assert not np.array_equal(moved, cache)


def choice_inputs(logits_width, noise_width):
    random = np.random.default_rng(logits_width)
    logits = 4 * normal(random, 4, logits_width)
    logits[0, [2, 4]] = 50  # a tie
    rest = {"noise_rows": ints(0, 2, 1, 77), "temperatures": np.float32([0, 0.7, 5, 1]), "live": ints(3)}
    return {"logits": logits, "noise": random.gumbel(size=(3, noise_width)).astype(np.float32)} | rest


@pytest.mark.parametrize("widths", [(5, 5), (1000, 1000), (300, 257), (257, 300)])
def test_choose_and_rank(widths):
    assert check("Choose", choice_inputs(*widths))[0][0] == 2
    check("Rank", choice_inputs(*widths), ranks=4, sharpness=1.5)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_choices_are_tokens_whatever_the_logits(poison):
    inputs = choice_inputs(100, 100)
    inputs["logits"][:] = poison
    tokens = run("Rank", inputs, ranks=4, sharpness=1.5)[0][:3]
    assert ((tokens >= 0) & (tokens < 100)).all()


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("positions", ints(128, 0), "position"),
        ("slots", ints(128, 0), "slot"),
        ("slots", ints(3, 0), "own slot"),
        ("sequences", ints(1, 0), "sequence"),
        ("lengths", ints(-1), "length"),
        ("live", ints(3), "live"),
        ("mask", np.zeros((2, 48), np.bool_), "own slot"),
        ("qkv", np.zeros((2, 47), np.float32), "qkv"),
        ("rope", np.zeros((128, 2, 5), np.float32), "rotary"),
        ("cache", np.zeros((1, 4, 2, 2, 16, 32), np.float16), "head size"),
        ("cache", np.zeros((1, 4, 2, 2, 32, 32), np.int8), "head size"),
        ("cache", np.zeros((1, 4, 2, 2, 2, 32), np.int8), "head size"),
    ],
)
def test_attention_refuses_what_would_leave_its_buffers(name, value, complaint):
    inputs = attention_inputs(np.random.default_rng(0), np.float16, 2, 2, 8, [1], [5]) | {name: value}
    with pytest.raises(Exception, match=complaint):
        run("Attention", inputs, heads=2, head_size=8, scale=1.0, **USUAL)


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("x", np.zeros((3, 65), np.float32), "do not fit"),
        ("scales", np.zeros((1, 3, 32), np.float16), "group size"),
        ("scales", None, "type of weights"),
        ("gain", np.zeros(63, np.float32), "gain"),
        ("picks", ints(3), "picked row"),
        ("live", ints(-1), "live"),
        ("bias", np.zeros(5, np.float32), "bias"),
        ("residual", np.zeros((2, 32), np.float32), "residual"),
    ],
)
def test_linear_refuses_what_would_leave_its_buffers(name, value, complaint):
    with pytest.raises(Exception, match=complaint):
        run("Linear", linear_inputs(np.random.default_rng(0), 4, 1, 64, 32) | {name: value}, columns=32, **PLAIN)


def test_other_indices_are_checked():
    table = matrix(np.random.default_rng(0), 4, 32, 32)
    with pytest.raises(Exception, match="token is out of range"):
        run("Embed", {"tokens": ints(32)} | table | {"live": ints(1)}, columns=32)
    cache = np.zeros((1, 1, 1, 2, 32, 32), np.float16)
    with pytest.raises(Exception, match="move is out of range"):
        run("Commit", {"cache": cache, "moves": ints(0, 32, 0)[None], "live": ints(1)})
    with pytest.raises(Exception, match="noise row is out of range"):
        run("Choose", choice_inputs(8, 8) | {"live": ints(4)})
