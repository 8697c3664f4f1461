"""Muon, which learns from fewer tokens than Adam. torch's own iterates in bf16, which most CPUs only emulate."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
BLOCK = 384  # rows that are orthogonalised together: the cost grows with it, and the gain hardly does


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: float, decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "decay": decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                if not (state := self.state[matrix]):
                    state["momentum"] = torch.zeros_like(matrix)
                direction = matrix.grad.lerp_(state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM)
                matrix.mul_(1 - group["lr"] * group["decay"])
                blocks = -(-len(matrix) // min(BLOCK, matrix.shape[1]))
                for rows, change in zip(matrix.chunk(blocks), direction.chunk(blocks), strict=True):
                    rows.addmm_(_inverse_root(change @ change.T), change, alpha=-group["lr"])


def _inverse_root(gram: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(gram / (size := gram.trace().clamp(min=1e-30)))
    return (vectors * ((values.clamp(min=0) + 1e-6) * size).rsqrt()) @ vectors.T  # type: ignore[no-any-return]
