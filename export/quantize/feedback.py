"""Error feedback (GPTQ): each weight is rounded so as to cancel the errors of those before it, on typical inputs.

With inputs X and a matrix's error E, the outputs' squared error is |X E|^2. A few thousand tokens show only the strong
directions of X, so X'X is taken as a multiple of I + U U', where U has few columns. The errors that are already made
then matter only through U'E, which is small. A matrix is [inputs, outputs], so that a step reads contiguous memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretree.export.quantize.rounding import CHUNK_WEIGHTS

STEP_BLOCK = 16  # inputs whose errors reach each other one at a time; those of earlier blocks come by one product
LEAST_DAMPING, DAMPING = 0.2, 2.0  # the latter for as many tokens as inputs
RIDGE = 1e-3  # of the damping, since the tokens may have fewer directions than are asked for
GAUSSIAN_STEP = 0.335  # standard deviations, for the best 16 even levels
OUTLIER = 3  # times the median norm


class Directions(NamedTuple):
    """The strongest of some inputs X."""

    inputs: Tensor  # U: [inputs, rank]
    regression: Tensor  # [tokens, rank]: U times its transpose is the damped least-squares solver for X


class Step(NamedTuple):
    """For rounding one group, when later groups are rounded and earlier ones can still make up for it."""

    directions: Tensor  # its rows of U
    undoing: Tensor  # from U'E of the later groups, to what this one should take from its weights
    factor: Tensor  # L, where its own errors e cost |L'e|^2


def strong_directions(inputs: Tensor, rank: int) -> Directions:
    """Of [tokens, inputs]. Damping keeps errors small in the directions that these tokens happened not to take."""
    (tokens, count), squares = inputs.shape, torch.linalg.vector_norm(inputs, dim=1).square()
    usual = squares.clamp(max=OUTLIER**2 * squares.median()).sum() / count  # X'X's diagonal, without outlying tokens
    damping = usual * (LEAST_DAMPING + DAMPING * min(1, count / tokens))
    if not (0 < damping < torch.inf and squares.isfinite().all()):  # which leaves plain rounding
        return Directions(inputs.new_zeros(count, 1), inputs.new_zeros(tokens, 1))
    # A randomised range finder. `basis` is orthonormal, and spans most of what the inputs vary in from token to token.
    probes = torch.randn(count, min(rank, tokens, count), generator=torch.Generator().manual_seed(0))
    basis = inputs @ torch.linalg.qr(inputs.T @ (inputs @ probes / damping)).Q / damping.sqrt()
    basis = basis @ torch.linalg.inv(_factor_of_gram(basis, RIDGE)).T.float()
    directions = inputs.T @ basis / damping.sqrt()
    return Directions(
        directions, basis @ (torch.cholesky_inverse(_factor_of_gram(directions, 1)) / damping.sqrt()).float()
    )


def _factor_of_gram(columns: Tensor, ridge: float) -> Tensor:
    columns = columns.double()
    return torch.linalg.cholesky(columns.T @ columns + ridge * torch.eye(columns.shape[1]))  # type: ignore[no-any-return]


def plan_steps(directions: Tensor, group: int) -> list[Step]:
    """A block Cholesky factorisation of I + U U', without ever making it."""
    steps, left = [], torch.eye(directions.shape[1], dtype=torch.float64)  # what earlier groups cannot make up for
    for own in directions.double().split(group):
        reach = own @ left
        factor = torch.linalg.cholesky(torch.eye(group) + reach @ own.T)
        undoing = torch.cholesky_solve(reach, factor)
        left -= reach.T @ undoing
        steps.append(Step(own.float(), undoing.float(), factor.float()))
    return steps


def round_with_feedback(
    weights: Tensor, steps: Sequence[Step], positive: bool, stretches: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Levels [inputs, outputs] and fp16 scales [groups, outputs]. Each group tries its scale times each stretch."""
    (group, rank), outputs = steps[0].directions.shape, weights.shape[1]
    levels, scales = torch.empty(weights.shape, dtype=torch.int8), torch.empty(len(steps), outputs, dtype=torch.float16)
    width = 4 * CHUNK_WEIGHTS // group // len(stretches)
    for columns in (slice(first, first + width) for first in range(0, outputs, width)):
        made = weights.new_zeros(rank, weights[0, columns].numel())  # U'E
        for at, (directions, undoing, factor) in reversed(list(enumerate(steps))):
            own = slice(at * group, (at + 1) * group), columns
            aim = torch.addmm(weights[own], undoing, made, alpha=-1)
            levels[own], scales[at, columns] = nearest, scale = _round_group(aim, factor, positive, stretches)
            made.addmm_(directions.T, nearest.mul_(scale.float()).sub_(weights[own]))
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
