"""Trees that are not weighed against their cost: fixed shapes, drawn ones, and probes."""

import functools
import itertools
import operator

from foretree.runtime.drafters.base import Drafter
from foretree.runtime.policy.pool import DrafterPool
from foretree.runtime.policy.tree_builder import by_reach, may_grow
from foretree.runtime.sampling.rules.sampled_round import SampledRound
from foretree.runtime.tree import Node


def grow_fixed(pool: DrafterPool, root: Node, drafters: list[Drafter], shape: tuple[int, ...], most: int) -> None:
    """Keeps the likeliest children of every node, level by level."""
    level = [root]
    for branches in shape:
        if not (level := list(filter(may_grow, level))):
            break
        for drafter in drafters:
            if drafter in pool.drafting[root.sequence].active:
                pool.ask(drafter, level)
        ranked = (sorted(node.children.values(), key=by_reach, reverse=True)[:branches] for node in level)
        level = [child for children in ranked for child in children][:most]
        most -= len(level)
        for node in level:
            node.verified = True


def grow_drawn(pool: DrafterPool, root: Node, drafter: Drafter, shape: tuple[int, ...], most: int) -> SampledRound:
    """A shape that does not fit loses whole levels, before anything is drawn."""
    sizes = itertools.accumulate(itertools.accumulate(shape, operator.mul))
    depth = min(sum(size <= most for size in sizes), root.sequence.room - 1)
    sampled = SampledRound(root)
    sampled.draw(shape[:depth], functools.partial(pool.logits, drafter))
    return sampled


def add_probes(pool: DrafterPool, root: Node, drafters: list[Drafter], most: int) -> None:
    for path in (path for drafter in drafters for path in pool.probes(drafter, root)):
        node = root
        for token in path:
            if most <= 0 or not may_grow(node):
                break
            node = node.child(token)
            if not node.verified:
                node.verified, most = True, most - 1
