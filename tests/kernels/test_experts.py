"""Experts, under each instruction set, against its formula."""

import numpy as np
import pytest

import formulas
from foretree.kernels.layout import round_up
from nodes import check, ints, matrix, normal, run, same_bits

PARTS = "values", "scales", "gain"


def mixture(bits, rows, size=70, inner=41, count=7, chosen=3, sigmoid=0, renormalises=1):
    random = np.random.default_rng(rows)
    inputs = {"x": normal(random, rows + 1, size), "residual": normal(random, rows + 1, size) / 1000}
    inputs |= {"logits": 2 * normal(random, rows + 1, count), "live": ints(rows)}
    for name, shape in ("up", (2 * round_up(inner, 16), size)), ("down", (size, inner)):
        matrices = [matrix(random, bits, *shape) for _ in range(count)]
        for part in PARTS:
            parts = [one[part] for one in matrices]
            inputs[f"{name}_{part}"] = None if parts[0] is None else np.concatenate(parts)
        inputs[f"{name}_gain"] *= 8
    settings = {"count": count, "chosen": chosen, "inner": inner, "epsilon": 0.1}
    return inputs | {"bias": None}, settings | {"sigmoid": sigmoid, "renormalises": renormalises}


def check_experts(inputs, settings):
    rows = (inputs[name][: inputs["live"][0]] for name in ("x", "residual", "logits"))
    matrices = ([inputs[f"{name}_{part}"] for part in PARTS] for name in ("up", "down"))
    expected = formulas.experts(*rows, *matrices, inputs["bias"], **settings)
    # An input may round to the next level of int8.
    check("Experts", inputs, 1e-5 if inputs["up_scales"] is None else 3e-3, [np.float32(expected)], **settings)


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize(
    "shape", [(1, 70, 41, 7, 3), (30, 70, 41, 7, 3), (3, 256, 128, 4, 4), (4, 5, 3, 37, 1), (2, 64, 16, 1, 1)]
)
def test_experts(bits, shape):
    check_experts(*mixture(bits, *shape))


@pytest.mark.parametrize("sigmoid", [0, 1])
@pytest.mark.parametrize("renormalises", [0, 1])
@pytest.mark.parametrize("biased", [False, True])
def test_routing(sigmoid, renormalises, biased):
    inputs, settings = mixture(32, 6, 20, 9, 19, 4, sigmoid, renormalises)
    inputs["bias"] = normal(np.random.default_rng(0), 19) / 3 if biased else None
    check_experts(inputs, settings)


def test_ties_go_to_the_lower_expert():
    inputs, settings = mixture(32, 3)
    inputs["logits"][:3] = [[0, 0, 0, 0, 0, 0, 0], [0, 1, 0, 1, 1, 1, 2], [-np.inf, 0, 0, 0, -np.inf, 3, 3]]
    check_experts(inputs, settings)


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_a_row_depends_on_no_other_nor_on_the_threads(bits):
    inputs, settings = mixture(bits, 29, 128, 64)
    together = run("Experts", inputs, threads=1, **settings)[0][:29]
    for threads in 2, 3, 8:
        assert same_bits(run("Experts", inputs, threads=threads, **settings)[0][:29], together)
    for row in 0, 13, 28:
        alone = {name: inputs[name][[row]] for name in ("x", "residual", "logits")} | {"live": ints(1)}
        assert same_bits(run("Experts", inputs | alone, threads=2, **settings)[0], together[[row]])


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_row_cannot_poison_the_others(poison):
    inputs, settings = mixture(4, 3)
    clean = run("Experts", inputs, **settings)[0]
    inputs["x"][1], inputs["logits"][1] = poison, poison
    assert same_bits(run("Experts", inputs, **settings)[0][[0, 2]], clean[[0, 2]])


def test_no_rows_are_no_work():
    inputs, settings = mixture(4, 0)
    assert run("Experts", inputs, threads=2, **settings)[0].shape == (1, 70)


@pytest.mark.parametrize(
    ("operands", "changed", "complaint"),
    [
        ({}, {"chosen": 8}, "chosen is out of range"),
        ({}, {"count": 1025}, "count is out of range"),
        ({}, {"inner": 49}, "do not fit"),
        ({"logits": np.zeros((2, 6), np.float32)}, {}, "logits"),
        ({"logits": np.zeros((2, 6), np.float32)}, {"count": 6}, "do not fit the experts"),
        ({"x": np.zeros((2, 97), np.float32), "residual": np.zeros((2, 97), np.float32)}, {}, "do not fit"),
        ({"residual": np.zeros((1, 70), np.float32)}, {}, "residual"),
        ({"up_gain": np.zeros(96, np.float32)}, {}, "gain"),
        ({"down_scales": None}, {}, "type of weights"),
        ({"bias": np.zeros(6, np.float32)}, {}, "bias"),
        ({"live": ints(3)}, {}, "live"),
    ],
)
def test_experts_refuse_what_would_leave_their_buffers(operands, changed, complaint):
    inputs, settings = mixture(4, 1)
    with pytest.raises(Exception, match=complaint):
        run("Experts", inputs | operands, **settings | changed)
