"""The planner: decides each round's trees, for the most tokens a second.

Time has a price: the tokens that a second earns on average. Rows and drafting steps are taken while their expected
tokens exceed that price, which maximises the rate in the long run.
"""

import bisect
import math
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from foretree.runtime.drafters.base import Drafter
from foretree.runtime.policy import constants
from foretree.runtime.policy.credit import add_rewards
from foretree.runtime.policy.fixed_trees import add_probes, grow_drawn, grow_fixed
from foretree.runtime.policy.gate import DrafterGate
from foretree.runtime.policy.latency import LatencyModel
from foretree.runtime.policy.pool import DrafterPool
from foretree.runtime.policy.tree_builder import TreeBuilder, best_tree_size
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.sampling.noise import Noise
from foretree.runtime.sampling.rules.sampled_round import SampledRound
from foretree.runtime.tree import Node


@dataclass
class Plan:
    """A round's trees, with `verified` set on the nodes that get a row."""

    roots: list[Node] = field(default_factory=list)
    sampled: dict[Node, SampledRound] = field(default_factory=dict)  # of the roots that are under a `verify` rule
    needs_top: bool = False
    began: float = 0.0
    planning_seconds: float = 0.0
    plain_seconds: float = 0.0  # of a pass with no guesses; 0 if no tree was weighed against its cost
    price: float = 0.0  # tokens a second
    row_price: float = 0.0  # tokens
    row_seconds: float = 0.0  # that its guesses add to the pass


class Planner:
    def __init__(self, latency: LatencyModel, noise: Noise, max_picks: int, vocabulary: int) -> None:
        self.pool = DrafterPool(noise, vocabulary)
        self._latency, self._max_picks = latency, max_picks
        self.reset()

    def reset(self) -> None:
        self.pool.reset()
        self._gate = DrafterGate(self.pool, self._latency)
        self._plain_seconds = self._spent_seconds = 0.0  # what recent rounds' tokens would have taken, and did take
        # The least that verifying, committing and emitting have taken of late. Plain decoding pays that too.
        self._plain_host_seconds = 0.0

    def start(self, sequence: Sequence, drafters: list[Drafter], standby: Collection[Drafter] = ()) -> None:
        if sequence not in self.pool.drafting:
            self.pool.start(sequence, drafters, standby)
            self._gate.start_request()

    def finish(self, sequence: Sequence) -> None:
        if sequence in self.pool.drafting:
            self._gate.note_output_length(sequence)
            self.pool.finish(sequence)

    def stop_drafting(self, sequence: Sequence) -> None:
        if drafting := self.pool.drafting.get(sequence):
            drafting.stopped = True

    def rests(self, sequences: list[Sequence]) -> bool:
        """Whether this round of decoding is plain. The policy then spends no time on it at all."""
        has_drafters = any(self.pool.drafting[sequence].drafters for sequence in sequences)
        return not has_drafters or self._gate.skips_round(sequences)

    def catch_up(self, sequence: Sequence, batch: int) -> bool:
        """Lets one drafter read a chunk of what it has missed, if that is worth it. Returns whether one did."""
        for drafter in self._gate.active(sequence):
            lag = self.pool.lag_seconds(drafter, sequence)
            if 0 < lag < math.inf and self._gate.worth_catching_up(drafter, sequence, lag, batch):
                self.pool.catch_up(drafter, sequence, lag)
                return True
        return False

    def plan(self, roots: list[Node], spare_picks: int) -> Plan:
        """`spare_picks` rows with logits are left for others."""
        pool, plan = self.pool, Plan(roots, began=time.perf_counter())
        for root in roots:
            pool.drafting[root.sequence].active = self._gate.active(root.sequence)
        used, most, ready = len(roots), self._max_picks - spare_picks, {}
        for root in roots:
            active = pool.drafting[root.sequence].active
            ready[root] = [drafter for drafter in active if not pool.lag_seconds(drafter, root.sequence)]
            if ready[root]:
                self._grow_unweighed(plan, root, ready[root], most - used)
                used += _guesses(root)
        free = [root for root in roots if root.sequence.options.tree is None and pool.drafting[root.sequence].drafters]
        if free:
            self._select_nodes(plan, free, ready, used, most)
            plan.planning_seconds = time.perf_counter() - plan.began
            if not any(map(_guesses, roots)):
                self._gate.note_fruitless_round(roots, plan.planning_seconds / plan.plain_seconds)
        plan.needs_top = any(drafter.needs_top for root in roots for drafter in pool.drafting[root.sequence].active)
        return plan

    def prefill_rows(self, roots: list[Node], cached: int, max_rows: int) -> int:
        """How many rows a prompt gets beside these trees: the fewest that read it nearly as fast as a full pass."""
        if not roots:
            return max_rows
        used, lengths = sum(_guesses(root) + 1 for root in roots), [cached, *(root.position for root in roots)]
        bound = constants.PREFILL_SLOWDOWN * self._latency.seconds(max_rows, lengths) / max_rows
        for chunk in constants.PREFILL_CHUNKS:
            if (rows := used + chunk) < max_rows and self._latency.seconds(rows, lengths) <= bound * rows:
                return chunk
        return max_rows - used

    def learn(self, plan: Plan, had_prefill: bool) -> None:
        """A round that also read a prompt says nothing about the speed of decoding."""
        pool, start = self.pool, time.perf_counter()
        emitted = {root: tokens for root in plan.roots if (tokens := root.sequence.tokens[root.position + 1 :])}
        for root, tokens in emitted.items():
            pool.learn(root, tokens)
        if plan.plain_seconds and emitted:
            if not had_prefill:
                plain = plan.plain_seconds * sum(map(len, emitted.values())) / len(emitted)
                self._plain_seconds = self._plain_seconds * constants.SPEEDUP_MEMORY + plain
                self._spent_seconds = self._spent_seconds * constants.SPEEDUP_MEMORY + start - plan.began
            rewards: defaultdict[str, float] = defaultdict(float)
            for root, tokens in emitted.items():
                add_rewards(root, tokens, plan.row_price, rewards)
                self._gate.note_block(root, tokens, plan.row_price)
            around = max(0.0, start - plan.began - plan.planning_seconds - self._latency.last_seconds)
            self._plain_host_seconds = min(around, self._plain_host_seconds * constants.PLAIN_HOST_GROWTH or around)
            further = 0.0 if had_prefill else around - self._plain_host_seconds
            host_seconds = plan.planning_seconds + further + time.perf_counter() - start
            self._charge_own_time(plan, host_seconds, rewards)
            gained = (sum(map(len, emitted.values())) - len(emitted)) / len(emitted)
            self._gate.note_surplus(gained - (host_seconds + plan.row_seconds) / plan.plain_seconds)
            for name, stats in pool.stats.items():
                stats.end_round(rewards[name] - plan.price * stats.spent)
        for stats in pool.stats.values():
            stats.asked, stats.spent = False, 0.0

    def _grow_unweighed(self, plan: Plan, root: Node, drafters: list[Drafter], most: int) -> None:
        """The nodes that the request or a drafter asks for, whatever they cost."""
        shape = root.sequence.options.tree
        if not root.sequence.options.keyed:
            plan.sampled[root] = grow_drawn(self.pool, root, drafters[0], shape or (), most)
            return
        if shape is not None:
            grow_fixed(self.pool, root, drafters, shape, most)
        add_probes(self.pool, root, drafters, most - _guesses(root))

    def _select_nodes(
        self, plan: Plan, free: list[Node], ready: dict[Node, list[Drafter]], used: int, most: int
    ) -> None:
        """Grows the trees of the `free` roots, and gives rows to the nodes that earn more than they cost."""
        sequences = len(plan.roots)
        curve = self._latency.curve([root.position for root in plan.roots], most)
        speedup = constants.FIRST_SPEEDUP
        if self._spent_seconds:
            speedup = max(1.0, self._plain_seconds / self._spent_seconds)
        plan.plain_seconds = curve[sequences]
        plan.price = price = speedup * sequences / plan.plain_seconds
        row_prices = [
            price * (seconds - curve[used]) + constants.LEAST_ROW_PRICE * rows
            for rows, seconds in enumerate(curve[used:])
        ]
        if self._gate.on_probation:
            affordable = bisect.bisect_right(curve, curve[used] + constants.PROBATION_ROW_COST * plan.plain_seconds)
            del row_prices[max(affordable - used, len(free) + 1) :]
        self._gate.size_block({root: ready[root] for root in free}, price, self._max_picks)
        guesses = TreeBuilder(self.pool, self._gate, price, row_prices, self._max_picks).grow(free, ready)
        count = best_tree_size([node.reach for node in guesses], row_prices)
        for node in guesses[:count]:
            node.verified = True
        if rows := used + count - sequences:
            plan.row_price = price * (curve[used + count] - plan.plain_seconds) / rows
            lengths = [root.position for root in plan.roots]  # the curve flatters row counts that are new
            plan.row_seconds = self._latency.seconds(used + count, lengths) - self._latency.seconds(sequences, lengths)

    def _charge_own_time(self, plan: Plan, seconds: float, rewards: defaultdict[str, float]) -> None:
        """What the policy itself took falls on the drafters whose guesses it had to weigh."""
        own = max(0.0, seconds - self.pool.seconds_spent())
        proposers = {name for root in plan.roots for name in root.log_odds}
        for name in proposers:
            stats = self.pool.stats[name]
            stats.policy_seconds += constants.POLICY_SECONDS_RATE * (own / len(proposers) - stats.policy_seconds)
            rewards[name] -= plan.price * own / len(proposers)


def _guesses(root: Node) -> int:
    return sum(1 for _ in root.rows()) - 1
