"""Trees whose tokens are drawn from a drafter's distribution.

Whether a child exists, and its place among its siblings, is settled before its token is drawn. Pruning
or sorting afterwards would bias the output. All chance goes through `Sample`, so tests can enumerate it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Distribution = NDArray[Any]
Path = tuple[int, ...]
Sample = Callable[[Distribution], int]  # an index, in proportion to these weights
DistributionAt = Callable[[Path], Distribution]  # of the token after a path


@dataclass(eq=False)
class Draw:
    path: Path = ()
    children: list["Draw"] = field(default_factory=list)  # in the order drawn; two may hold the same token

    @property
    def token(self) -> int:
        return self.path[-1]


def draw_tree(
    shape: Sequence[int],
    distributions: Callable[[list[Path]], Sequence[Distribution | None]],
    sample: Sample,
    replacement: bool,
) -> Draw:
    """`shape` gives the children of each node by depth. `distributions` is asked once for each level."""
    level = [root := Draw()]
    for branches in shape:
        if not (paths := list(dict.fromkeys(node.path for node in level))):
            break
        by_path = dict(zip(paths, distributions(paths), strict=True))
        for node in level:
            q = by_path[node.path]
            while q is not None and len(node.children) < branches and q.any():
                node.children.append(Draw((*node.path, token := sample(q))))
                q = q if replacement else without(q, token)
        level = [child for node in level for child in node.children]
    return root


def merged(nodes: list[Draw]) -> Draw:
    """Independent paths as a trie, with children in order of first appearance."""
    groups: dict[int, list[Draw]] = {}
    for child in (child for node in nodes for child in node.children):
        groups.setdefault(child.token, []).append(child)
    return Draw(nodes[0].path, list(map(merged, groups.values())))


def without(q: Distribution, token: int) -> Distribution:
    q = q.copy()
    q[token] *= 0
    return q / total if (total := q.sum()) else q


def bernoulli(chance: Any, sample: Sample) -> bool:
    return bool(chance >= 1 or (chance > 0 and sample(np.array([chance, 1 - chance])) == 0))
