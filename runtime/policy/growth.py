"""Grows a round's trees a step at a time, for as long as some drafter's next step pays."""

import operator

from foretree.runtime.drafters.base import Drafter
from foretree.runtime.policy.panel import Panel
from foretree.runtime.tree import MAX_DEPTH, Node

LEAST_REACH = 0.1  # of a node whose children are worth guessing
LEAST_PROMISE = 0.04  # of a node's reach that its children do not yet account for
NODES_PER_STEP = 6  # for each sequence
NEGLIGIBLE = 0.01  # tokens: a step that costs less is taken without weighing it
OPTIMISM = 0.35  # for each unit of skill: a step also finds second guesses, and opens the way for further steps

by_reach = operator.attrgetter("reach")
by_depth = operator.attrgetter("depth")


def may_grow(node: Node) -> bool:
    """A round emits one token more than the depth that it accepts."""
    return node.depth < MAX_DEPTH and node.depth + 1 < node.sequence.room


def best_purchase(reaches: list[float], row_prices: list[float]) -> tuple[int, float]:
    """How many of these nodes, likeliest first, to verify; and their expected tokens less their price."""
    best, best_profit, tokens = 0, 0.0, 0.0
    for count, reach in enumerate(reaches[: len(row_prices) - 1], 1):
        tokens += reach
        if tokens - row_prices[count] > best_profit:
            best, best_profit = count, tokens - row_prices[count]
    return best, best_profit


def _mean_excess(mean: float, bar: float) -> float:
    """Of a guess's chance over `bar`. Chances vary about their mean, as Beta(1, b), and only good ones get a row."""
    return float(mean * max(0.0, 1 - bar) ** (1 / max(mean, 1e-3)))


class Growth:
    """`price` is the tokens that a second earns, and `row_prices` what each count of further rows costs in tokens."""

    def __init__(self, panel: Panel, price: float, row_prices: list[float], max_rows: int) -> None:
        self._panel, self._price, self._row_prices, self._max_rows = panel, price, row_prices, max_rows
        self._guesses: list[Node] = []

    def grow(self, roots: list[Node], ready: dict[Node, list[Drafter]]) -> list[Node]:
        """Always asks the cheapest drafter whose step pays. Returns the guessed nodes, likeliest first."""
        panel, guesses = self._panel, self._guesses
        readers = {root.sequence: ready[root] for root in roots}
        order = list(dict.fromkeys(drafter for root in roots for drafter in ready[root]))
        order.sort(key=lambda drafter: panel.records[drafter.name].step)
        frontier, most = [root for root in roots if may_grow(root)], min(NODES_PER_STEP * len(roots), self._max_rows)
        while len(guesses) < 8 * self._max_rows:
            floor = max(LEAST_REACH, margin := self._margin())
            promising = [node for node in frontier if node.reach >= floor and node.reach * node.doubt >= LEAST_PROMISE]
            promising.sort(key=lambda node: -node.reach * node.doubt)
            for drafter in order:
                name = drafter.name
                nodes = [node for node in promising if name not in node.offers and drafter in readers[node.sequence]]
                if (nodes := self._with_ancestors(nodes[:most], drafter)) and self._pays(drafter, nodes, margin):
                    break
            else:
                break
            added = panel.ask(drafter, nodes)
            guesses += added
            frontier += filter(may_grow, added)
            for sequence, own in readers.items():
                if drafter in own and drafter not in sequence.playing:
                    own.remove(drafter)
        return sorted(guesses, key=by_reach, reverse=True)

    def _margin(self) -> float:
        """The reach that a new node needs to get a row: by paying for one more, or by displacing the least likely."""
        reaches, prices = sorted([node.reach for node in self._guesses], reverse=True), self._row_prices
        count = best_purchase(reaches, prices)[0]
        # Where costs rise in steps, the rows of one step share its price.
        further = enumerate(prices[count + 1 : count + 5], 1)
        next_row = min([(price - prices[count]) / rows for rows, price in further], default=1.0)
        return min(next_row, reaches[count - 1] if count else 1.0)

    def _with_ancestors(self, nodes: list[Node], drafter: Drafter) -> list[Node]:
        """A drafter is always asked about a parent before its child."""
        name, chosen = drafter.name, dict[Node, None]()
        for node in nodes:
            path: list[Node] = []
            above: Node | None = node
            while above and name not in above.offers and (drafter.by_level or above not in chosen):
                path.append(above)
                above = above.parent
            path = path[-1:] if drafter.by_level else path
            if len(chosen) + len(path) <= self._max_rows:
                chosen.update(dict.fromkeys(path))
        return sorted(chosen, key=by_depth)

    def _pays(self, drafter: Drafter, nodes: list[Node], margin: float) -> bool:
        if (cost := self._price * self._panel.step_seconds(drafter, nodes)) < NEGLIGIBLE:
            return True
        record = self._panel.records[drafter.name]
        if drafter.sees_noise and not record.asked:  # such a drafter always speaks
            cost += self._price * record.upkeep
        skill, gain = record.skill, 0.0
        for node in nodes:
            # A better guess can take the row of a worse one, and settling a doubt lets the tree go deeper.
            has_row = any(child.reach >= margin for child in node.children.values())
            gain += node.reach * _mean_excess(
                skill * node.doubt**0.75, 0.0 if has_row else margin / max(node.reach, 1e-9)
            )
        return (1 + OPTIMISM * skill) * gain > cost
