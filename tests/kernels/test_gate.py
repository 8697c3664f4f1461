"""Gate, under each instruction set, against its formula."""

import numpy as np
import pytest

import formulas
from nodes import check, ints, normal, run

SETTINGS = {"first": 3, "group": 37, "activation": 0, "one_for_group": 0, "norms_first": 0, "epsilon": 0.1}


def gate_inputs(rows, size, gates):
    random = np.random.default_rng(size)
    x, gates = normal(random, rows + 1, size), 4 * normal(random, rows + 1, gates)
    gates[0, 3:5] = -200, 200
    return {"x": x, "gates": gates, "live": ints(rows), "gain": normal(random, size)}


@pytest.mark.parametrize("activation", range(3))
@pytest.mark.parametrize("norm", ["none", "before", "after"])
@pytest.mark.parametrize(("rows", "groups", "group", "one_for_group"), [(2, 3, 37, 0), (3, 5, 7, 1), (33, 1, 128, 0)])
def test_gate(activation, norm, rows, groups, group, one_for_group):
    inputs = gate_inputs(rows, groups * group, 3 + groups * (1 if one_for_group else group))
    inputs |= {"gain": None} if norm == "none" else {}
    settings = SETTINGS | {"group": group, "activation": activation, "one_for_group": one_for_group}
    settings["norms_first"] = int(norm == "before")
    expected = formulas.gate(inputs["x"], inputs["gates"], inputs["gain"], **settings)
    check("Gate", inputs, 1e-6, [np.float32(expected[:rows])], **settings)


@pytest.mark.parametrize(
    ("operands", "settings", "complaint"),
    [
        ({}, {"first": 4}, "do not fit"),
        ({}, {"group": 36}, "do not fit"),
        ({}, {"group": 0}, "group is out of range"),
        ({}, {"first": 76, "one_for_group": 1}, "do not fit"),
        ({}, {"activation": 3}, "activation is out of range"),
        ({"gates": np.zeros((1, 77), np.float32)}, {}, "gates"),
        ({"gain": np.zeros(37, np.float32)}, {}, "gain"),
        ({"live": ints(3)}, {}, "live"),
    ],
)
def test_gate_refuses_what_would_leave_its_buffers(operands, settings, complaint):
    with pytest.raises(Exception, match=complaint):
        run("Gate", gate_inputs(1, 74, 77) | operands, **SETTINGS | settings)
