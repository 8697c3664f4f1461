"""How hard the export works on int4 weights."""

from typing import NamedTuple


class Effort(NamedTuple):
    tokens: int  # of the model's own text
    most_inputs: int  # of a matrix whose errors may cancel each other; more are cut into parts
    stretches: tuple[float, ...]  # of a group's scale, that are tried
    corrects_drift: bool  # also undoes the errors of earlier layers, which needs a second, exact pass beside the first


EFFORTS = {
    "fast": None,  # each weight goes to its nearest level
    "default": Effort(4096, 4096, (1.0,), False),
    "best": Effort(16384, 16384, (0.92, 0.95, 0.98, 1.01, 1.04, 1.07, 1.1, 1.14), True),
}
