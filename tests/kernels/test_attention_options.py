"""Attention's rarer options, and its two halves as operators of their own."""

import numpy as np
import pytest

from nodes import attention_inputs, check, ints, normal, run, same_bits

HEADS, KV_HEADS, SIZE = 6, 2, 21
STORING = {"head_size": SIZE, "epsilon": 0.01}
ATTENDING = STORING | {"heads": HEADS, "scale": 0.2, "cap": 0.0, "window": 0}


def operands(unread=0, gains=2):
    random = np.random.default_rng(gains)
    inputs = attention_inputs(random, np.float32, HEADS, KV_HEADS, SIZE, [14, 0, 3], [60, 5, 0])
    inputs["qkv"] = np.pad(inputs["qkv"], ((0, 0), (0, unread)), constant_values=np.nan)
    return inputs | {"head_gains": normal(random, gains, SIZE), "query_scales": 1 + normal(random, 128) / 4}


@pytest.mark.parametrize("norms_all_heads", [0, 1])
@pytest.mark.parametrize("norms_values", [0, 1])
@pytest.mark.parametrize("unread", [0, 5])
def test_norms_query_scales_and_unread_columns(norms_all_heads, norms_values, unread):
    inputs = operands(unread, HEADS + KV_HEADS if norms_all_heads else 2)
    check("Attention", inputs, **ATTENDING, norms_all_heads=norms_all_heads, norms_values=norms_values)


@pytest.mark.parametrize("window", [0, 5, 30])
def test_rows_may_see_later_rows(window):
    inputs = operands()
    inputs["mask"][:14, :14], inputs["mask"][14:, :3] = True, True
    inputs["mask"][3, 7] = False
    check("Attention", inputs, **ATTENDING | {"window": window})


@pytest.mark.parametrize("norms_all_heads", [0, 1])
def test_store_keys(norms_all_heads):
    inputs = operands(unread=3)
    inputs["qkv"] = inputs["qkv"][:, HEADS * SIZE :].copy()
    inputs["mask"][:] = False
    check("StoreKeys", inputs, **STORING, norms_all_heads=norms_all_heads, norms_values=1)


@pytest.mark.parametrize("window", [0, 17])
@pytest.mark.parametrize("picks", [None, ints(16, 2, 13, 13, 14, 99)])
def test_shared_attention(window, picks):
    inputs = operands() | {"picks": picks}
    inputs["qkv"] = inputs["qkv"][: None if picks is None else 6, : HEADS * SIZE + 2].copy()
    inputs["live"] = ints(len(inputs["qkv"]) - 1)
    inputs["mask"][2] = False  # a row of a drafter has no slot in the cache that it reads
    check("SharedAttention", inputs, **ATTENDING | {"window": window})


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_the_halves_give_the_bits_of_the_whole(dtype):
    inputs, picks = operands(), ints(13, 4, 16)
    inputs["cache"] = np.zeros((3, 4, KV_HEADS, 2, 34 if dtype == np.int8 else 32, 32), dtype)
    whole, cache = run("Attention", inputs, **ATTENDING)
    assert same_bits(run("StoreKeys", inputs | {"qkv": inputs["qkv"][:, HEADS * SIZE :].copy()}, **STORING), [cache])
    picked = {"qkv": inputs["qkv"][picks], "cache": cache, "live": ints(3), "picks": picks}
    assert same_bits(run("SharedAttention", inputs | picked, **ATTENDING), [whole[picks]])


@pytest.mark.parametrize(
    ("op_type", "changed", "complaint"),
    [
        ("Attention", {"head_gains": np.zeros((8, SIZE), np.float32)}, "head gains"),
        ("Attention", {"query_scales": np.zeros(127, np.float32)}, "scales"),
        ("Attention", {"picks": np.zeros(18, np.int32)}, "qkv"),
        ("Attention", {"lengths": ints(60, 127, 0), "sequences": ints(*[1] * 18)}, "own slot"),
        ("StoreKeys", {"qkv": np.zeros((18, 83), np.float32)}, "qkv"),
        ("StoreKeys", {"slots": ints(*[128] * 18)}, "slot"),
        ("SharedAttention", {"qkv": np.zeros((17, 126), np.float32)}, "qkv"),
        ("SharedAttention", {"picks": ints(*[18] * 18)}, "picked row"),
        ("SharedAttention", {"picks": ints(*[17] * 18)}, "position"),
        ("SharedAttention", {"lengths": ints(120, 0, 0)}, "past the cache"),
    ],
)
def test_they_refuse_what_would_leave_their_buffers(op_type, changed, complaint):
    with pytest.raises(Exception, match=complaint):
        run(op_type, operands() | changed, **ATTENDING)
