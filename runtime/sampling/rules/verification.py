"""Rejection sampling over a drawn tree, given the target's distribution `p` and the drafter's `q`.

Each rule returns the tokens to emit. They use only field arithmetic, so that tests can run them on fractions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from foretree.runtime.sampling.rules.draws import (
    Distribution,
    DistributionAt,
    Draw,
    Path,
    Sample,
    bernoulli,
    merged,
    without,
)

Verify = Callable[[Draw, DistributionAt, DistributionAt, Sample], Path]


def _excess(p: Distribution, q: Distribution) -> Distribution:
    return np.maximum(p - q, 0)  # type: ignore[no-any-return]


def rejection(
    root: Draw, p: DistributionAt, q: DistributionAt, sample: Sample, replacement: bool = True, pooled: bool = True
) -> Path:
    """Tries the children in turn against what is left of p. On a chain this is the token-wise rule.

    If `pooled`, the children of all draws that share the accepted path are candidates.
    """
    path, candidates = root.path, root.children
    while candidates:
        left, drawn_from = p(path), q(path)
        for child in candidates:
            if bernoulli(left[child.token] / drawn_from[child.token], sample):
                break
            excess = _excess(left, drawn_from)
            left = excess / total if (total := excess.sum()) else left  # only rounding can leave nothing
            drawn_from = drawn_from if replacement else without(drawn_from, child.token)
        else:
            return (*path, sample(left))
        same = [other for other in candidates if other.path == child.path] if pooled else [child]
        path, candidates = child.path, [below for other in same for below in other.children]
    return (*path, sample(p(path)))


def recursive(root: Draw, p: DistributionAt, q: DistributionAt, sample: Sample) -> Path:
    return rejection(root, p, q, sample, replacement=False)


def block(root: Draw, p: DistributionAt, q: DistributionAt, sample: Sample) -> Path:
    """Judges a chain as a whole: the longest prefix whose coin comes up is accepted."""
    chain, weights = [root], [1]
    while chain[-1].children:
        path, child = chain[-1].path, chain[-1].children[0]
        weights.append(min(1, weights[-1] * p(path)[child.token] / q(path)[child.token]))
        chain.append(child)
    if bernoulli(weights[-1], sample):
        return (*chain[-1].path, sample(p(chain[-1].path)))
    for node, weight in zip(chain[-2::-1], weights[-2::-1], strict=True):
        excess = _excess(weight * p(node.path), q(node.path))
        if (total := excess.sum()) and bernoulli(total / (total + 1 - weight), sample):
            return (*node.path, sample(excess))
    return (sample(p(root.path)),)  # only rounding leads here


def traversal(root: Draw, p: DistributionAt, q: DistributionAt, sample: Sample, replacement: bool = False) -> Path:
    """The block rule for trees: a node is judged only after all its descendants have failed."""

    def visit(node: Draw, weight: Any) -> Path | None:
        if not weight:
            return None
        left = p(node.path)
        drawn_from = q(node.path) if node.children else left
        for child in node.children:
            if found := visit(child, min(1, weight * left[child.token] / drawn_from[child.token])):
                return found
            excess = _excess(weight * left, drawn_from)
            if not (total := excess.sum()):
                return None
            weight, left = total / (total + 1 - weight), excess / total
            drawn_from = drawn_from if replacement else without(drawn_from, child.token)
        return (*node.path, sample(left)) if bernoulli(weight, sample) else None

    return visit(root, 1) or (sample(p(root.path)),)  # only rounding leaves no result


def delayed(root: Draw, p: DistributionAt, q: DistributionAt, sample: Sample) -> Path:
    """For a trunk with independent branches."""
    return traversal(merged([root]), p, q, sample)


def multipath(root: Draw, p: DistributionAt, q: DistributionAt, sample: Sample) -> Path:
    """Chooses the best of several independent paths, and runs the block rule on that path's true distribution."""
    count, distributions, candidates = len(root.children), dict[Path, Distribution](), root.children
    below: Any = 0  # the draft's mass of the paths that rank below this prefix
    mass: Any = 1  # and of the prefix
    chain = end = Draw()
    while candidates:
        drawn_from = q(end.path)
        possible = np.flatnonzero(drawn_from)
        with np.errstate(over="ignore"):
            ranked = possible[np.argsort(p(end.path)[possible] / drawn_from[possible], kind="stable")]
        shares = drawn_from[ranked]
        high = below + mass * np.cumsum(shares)
        low = np.concatenate([[below], high[:-1]])
        # (high^count - low^count) / mass, in a form that does not cancel.
        chosen = shares * sum(high**power * low ** (count - 1 - power) for power in range(count))
        distributions[end.path] = distribution = drawn_from * 0
        distribution[ranked] = chosen / chosen.sum()
        rank = max(int(np.flatnonzero(ranked == child.token)[0]) for child in candidates)
        end.children.append(Draw((*end.path, int(ranked[rank]))))
        end, below, mass = end.children[0], low[rank], mass * shares[rank]
        candidates = [next_one for child in candidates if child.path == end.path for next_one in child.children]
    return block(chain, p, distributions.__getitem__, sample)


@dataclass(frozen=True)
class Rule:
    verify: Verify
    shape: tuple[int, ...]  # the default
    replacement: bool = True
    single_from: int | None = None  # the depth from which a node may have only one child


RULES = {
    "token": Rule(rejection, (1, 1, 1), single_from=0),
    "block": Rule(block, (1, 1, 1), single_from=0),
    "specinfer": Rule(rejection, (2, 1, 1)),
    "recursive": Rule(recursive, (2, 1, 1), replacement=False),
    "traversal": Rule(traversal, (2, 1, 1), replacement=False),
    "multipath": Rule(multipath, (2, 1, 1), single_from=1),
    "delayed": Rule(delayed, (1, 2, 1)),
}
