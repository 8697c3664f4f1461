"""How hard the export works on int4 weights."""

from typing import NamedTuple


class Effort(NamedTuple):
    tokens: int  # of the model's own text
    rank: int  # how many strong directions of a matrix's inputs its errors are kept out of
    stretches: tuple[float, ...]  # of a group's scale, that are tried
    corrects_drift: bool  # also undoes the errors of earlier layers, which needs a second, exact pass beside the first
    int8_share: float  # of the weights, that the most sensitive matrices may keep at int8


EFFORTS = {
    "fast": None,  # each weight goes to its nearest level
    "default": Effort(2048, 192, (1.0,), False, 0),
    "best": Effort(8192, 512, (0.92, 0.95, 0.98, 1.01, 1.04, 1.07, 1.1, 1.14), True, 0.05),
}
