"""Credit assignment: what each drafter earned in a round, and what it cost, both in tokens."""

from collections import defaultdict

from foretree.runtime.tree import Node


def add_rewards(root: Node, emitted: list[int], row_price: float, rewards: defaultdict[str, float]) -> None:
    """A drafter pays its share of each row. It earns its share of each token, or all that only it made possible."""
    shares: defaultdict[str, float] = defaultdict(float)
    alone: dict[str, int] = {}
    accepted = {node for node, _ in root.follow(emitted)}
    for node in root.rows():
        if node.parent and (support := node.support()):
            total = sum(support.values())
            for name, chance in support.items():
                rewards[name] -= row_price * chance / total
                if node in accepted:
                    shares[name] += chance / total
                    if len(support) == 1:
                        alone.setdefault(name, len(emitted) - node.depth)
    for name, share in shares.items():
        rewards[name] += max(share, alone.get(name, 0))
