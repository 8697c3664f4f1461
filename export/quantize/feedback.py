"""Error feedback (GPTQ): each weight is rounded so as to cancel the errors of those before it, on typical inputs.

With inputs X and a matrix's error E, the outputs' squared error is |E L|^2, where L L' = X'X. Column j of E L holds
only the columns of E from j on. So the columns are rounded from last to first, each to make its own term small.
Here a matrix is [inputs, outputs], so that one step reads contiguous memory.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from foretree.export.quantize.rounding import CHUNK_WEIGHTS

STEP_BLOCK = 16  # inputs whose errors reach each other one at a time; those of earlier blocks come by one product
GRAM_BLOCK = 256
LEAST_DAMPING, DAMPING = 0.05, 0.3  # the latter for as many tokens as inputs
GAUSSIAN_STEP = 0.335  # standard deviations, for the best 16 even levels
OUTLIER = 3  # times the median norm


def gram(inputs: Tensor) -> Tensor:
    """The lower triangle of X'X, from X', which is all that a Cholesky factorisation reads."""
    result = inputs.new_zeros(len(inputs), len(inputs))
    for start in range(0, len(result), GRAM_BLOCK):
        end = start + GRAM_BLOCK
        result[start:end, :end] = inputs[start:end] @ inputs[:end].T
    return result


def damped_cholesky(inputs: Tensor) -> Tensor:
    """L for these inputs [inputs, tokens]. The identity, which means plain rounding, if they allow nothing better.

    Damping keeps errors small in the directions that these tokens happened not to take. Fewer tokens need more of it.
    """
    (count, tokens), products = inputs.shape, gram(inputs)
    squares = torch.stack([rows.square().sum(0) for rows in inputs.split(64)]).sum(0)
    usual = squares.clamp(max=OUTLIER**2 * squares.median()).sum() / count  # a diagonal entry, without outlying tokens
    damping = usual * (LEAST_DAMPING + DAMPING * count / tokens)
    for _ in range(3):
        products.diagonal().add_(damping)
        factor, failed = torch.linalg.cholesky_ex(products)
        if not failed and factor.diagonal().isfinite().all():
            return factor  # type: ignore[no-any-return]
        damping *= 10
    return torch.eye(count)


def round_with_feedback(
    weights: Tensor, factor: Tensor, group: int, positive: bool, stretches: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Levels [inputs, outputs] and fp16 scales [groups, outputs]. Each group tries its scale times each stretch."""
    errors, levels = torch.empty_like(weights), torch.empty(weights.shape, dtype=torch.int8)
    scales = torch.empty(len(weights) // group, weights.shape[1], dtype=torch.float16)
    for start in reversed(range(0, len(weights), group)):
        own, later = slice(start, start + group), slice(start + group, None)
        # What this group would best hold, given the errors that are already made.
        undoing = torch.linalg.solve_triangular(factor[own, own].T, factor[later, own].T, upper=True)
        aim = torch.addmm(weights[own], undoing, errors[later], alpha=-1)
        width = 4 * CHUNK_WEIGHTS // group // len(stretches)
        for first in range(0, weights.shape[1], width):
            columns = slice(first, first + width)
            rounded = _round_group(aim[:, columns], factor[own, own], positive, stretches)
            levels[own, columns], scales[start // group, columns] = rounded
        errors[own].copy_(levels[own]).mul_(scales[start // group].float()).sub_(weights[own])
    return levels, scales


def _likely_scales(groups: Tensor, positive: bool) -> Tensor:
    """Feedback moves the weights before they are rounded, so a search for the scale that fits them gains little.

    Rotated weights are close to Gaussian. On simulated ones, this mix of their range and their spread lost the least.
    """
    above, below = groups.amax(0).clamp(min=0), -groups.amin(0).clamp(max=0)
    flipped = (above > below) & (not positive)  # the largest weight gets the level -8
    reaching = torch.where(flipped, torch.maximum(above / 8, below / 7), torch.maximum(above / 7, below / 8))
    spread = GAUSSIAN_STEP * groups.square().mean(0).sqrt()
    return torch.where(flipped, -0.91, 0.91) * reaching**0.8 * spread**0.2


def _round_group(aim: Tensor, factor: Tensor, positive: bool, stretches: Sequence[float]) -> tuple[Tensor, Tensor]:
    size, outputs = aim.shape
    scales = (_likely_scales(aim, positive) * torch.tensor(stretches)[:, None]).clamp(-65504, 65504).half()
    steps = scales.float()
    exact = (aim[:, None] / steps.where(steps != 0, 1)).flatten(1)  # in levels, with the tries side by side
    shares = (factor / factor.diagonal()).T.contiguous()  # [input, later input]
    levels, errors = torch.empty_like(exact), torch.empty_like(exact)
    for start in reversed(range(0, size, STEP_BLOCK)):
        end = start + STEP_BLOCK
        wanted = torch.addmm(exact[start:end], shares[start:end, end:], errors[end:], alpha=-1)
        for at in reversed(range(start, end)):
            nearest = torch.addmv(wanted[at - start], errors[at + 1 : end].T, shares[at, at + 1 : end], alpha=-1)
            torch.sub(torch.clamp(nearest.round_(), -8, 7, out=levels[at]), exact[at], out=errors[at])
    if len(stretches) == 1:
        return levels, scales[0]
    losses = (factor.T @ errors).square_().sum(0).view(steps.shape) * steps.square()
    best, columns = losses.argmin(0), torch.arange(outputs)
    return levels.view(size, -1, outputs)[:, best, columns], scales[best, columns]
