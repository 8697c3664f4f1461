"""Dynamic draft trees: grows them best first, a drafting step at a time, for as long as some step pays."""

import operator

from foretree.runtime.bundle.constants import MAX_TREE
from foretree.runtime.drafters.base import Drafter
from foretree.runtime.policy.constants import GUESSES_PER_ROW, LEAST_PROMISE, LEAST_REACH, NODES_PER_STEP, ROWS_AHEAD
from foretree.runtime.policy.gate import DrafterGate
from foretree.runtime.policy.pool import DrafterPool
from foretree.runtime.tree import Node

by_reach = operator.attrgetter("reach")
by_depth = operator.attrgetter("depth")


def may_grow(node: Node) -> bool:
    """A round emits one token more than the depth that it accepts."""
    return node.depth < MAX_TREE and node.depth + 1 < node.sequence.room


def best_tree_size(reaches: list[float], row_prices: list[float]) -> int:
    """How many of these nodes, likeliest first, to verify: the count whose expected tokens most exceed its price."""
    best, best_profit, tokens = 0, 0.0, 0.0
    for count, reach in enumerate(reaches[: len(row_prices) - 1], 1):
        tokens += reach
        if tokens - row_prices[count] > best_profit:
            best, best_profit = count, tokens - row_prices[count]
    return best


class TreeBuilder:
    """`price` is the tokens that a second earns, and `row_prices` what each count of further rows costs in tokens."""

    def __init__(
        self, pool: DrafterPool, gate: DrafterGate, price: float, row_prices: list[float], max_rows: int
    ) -> None:
        self._pool, self._gate = pool, gate
        self._price, self._row_prices, self._max_rows = price, row_prices, max_rows
        self._guesses: list[Node] = []

    def grow(self, roots: list[Node], ready: dict[Node, list[Drafter]]) -> list[Node]:
        """Always asks the cheapest drafter whose step pays. Returns the guessed nodes, likeliest first."""
        pool, guesses = self._pool, self._guesses
        askable = {root.sequence: ready[root] for root in roots}
        order = list(dict.fromkeys(drafter for root in roots for drafter in ready[root]))
        order.sort(key=lambda drafter: pool.stats[drafter.name].step_seconds)
        frontier, most = [root for root in roots if may_grow(root)], min(NODES_PER_STEP * len(roots), self._max_rows)
        while len(guesses) < GUESSES_PER_ROW * self._max_rows:
            floor = max(LEAST_REACH, margin := self._margin())
            promising = [node for node in frontier if node.reach >= floor and _promise(node) >= LEAST_PROMISE]
            promising.sort(key=_promise, reverse=True)
            for drafter in order:
                name = drafter.name
                nodes = [node for node in promising if name not in node.proposals and drafter in askable[node.sequence]]
                nodes = self._with_ancestors(nodes[:most], drafter)
                if nodes and self._gate.worth_a_step(drafter, nodes, self._price, margin):
                    break
            else:
                break
            added = pool.ask(drafter, nodes)
            guesses += added
            if not self._gate.on_probation:
                frontier += filter(may_grow, added)
            for sequence, own in askable.items():
                if drafter in own and drafter not in pool.drafting[sequence].active:  # it has just failed
                    own.remove(drafter)
        return sorted(guesses, key=by_reach, reverse=True)

    def _margin(self) -> float:
        """The reach that a new node needs to get a row: by paying for one more, or by displacing the least likely."""
        reaches, prices = sorted([node.reach for node in self._guesses], reverse=True), self._row_prices
        count = best_tree_size(reaches, prices)
        # Where costs rise in steps, the rows of one step share its price.
        further = enumerate(prices[count + 1 : count + 1 + ROWS_AHEAD], 1)
        next_row = min([(price - prices[count]) / rows for rows, price in further], default=1.0)
        return min(next_row, reaches[count - 1] if count else 1.0)

    def _with_ancestors(self, nodes: list[Node], drafter: Drafter) -> list[Node]:
        """A drafter is always asked about a parent before its child; one that goes by level, in an earlier step."""
        name, chosen = drafter.name, dict[Node, None]()
        for node in nodes:
            unasked = [node]
            while (parent := unasked[-1].parent) and name not in parent.proposals:
                unasked.append(parent)
            needed = unasked[-1:] if drafter.by_level else [each for each in unasked if each not in chosen]
            if len(chosen) + len(needed) <= self._max_rows:
                chosen.update(dict.fromkeys(needed))
        return sorted(chosen, key=by_depth)


def _promise(node: Node) -> float:
    """The chance that the text gets to this node, and goes on with none of its children."""
    return node.reach * node.miss_probability
