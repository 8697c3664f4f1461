"""Decides what to draft and what to verify, for the most tokens a second.

Time has a price: the tokens that a second earns on average. Rows and drafting steps are bought
while their expected tokens exceed that price, which maximises the rate in the long run.
"""

import math
import time
from collections import defaultdict

from foretree.runtime.costs import PassCosts
from foretree.runtime.drafters.base import Drafter
from foretree.runtime.noise import Noise
from foretree.runtime.policy.growth import Growth, best_purchase
from foretree.runtime.policy.panel import Panel
from foretree.runtime.policy.shapes import add_probes, grow_drawn, grow_fixed
from foretree.runtime.rules.sampled_round import SampledRound
from foretree.runtime.sequence import Sequence
from foretree.runtime.tree import Node

LEAST_ROW_PRICE = 0.02  # in tokens: however flat the measured costs are, a row is not free
READING_BONUS = 1.6  # trees earn more than the chains that are weighed, and a next turn reuses what was read
FIRST_HORIZON = 128  # tokens that a request is expected to emit, until some have ended
MEMORY = 0.98
LEAST_PASS_FOR_TABLES = 0.006  # seconds: keeping tables takes about 0.8 ms a round, more than they earn below this
IDLE_SHARE = 0.02  # of a pass, that may go on rounds in which no guess is worth a row


class Planner:
    def __init__(self, costs: PassCosts, noise: Noise, max_rows: int, vocabulary: int) -> None:
        self.panel = Panel(noise, vocabulary)
        self._costs = costs
        self._max_rows = max_rows
        self.reset()

    def reset(self) -> None:
        self.panel.reset()
        self._plain_seconds = self._spent_seconds = 0.0  # what recent rounds' tokens would have taken, and did take
        self._plain_pass = self._price = self._row_price = self._planning = 0.0  # of this round
        self._rest = 0  # rounds in which nobody is asked
        self._horizon = float(FIRST_HORIZON)

    def start(self, sequence: Sequence) -> None:
        for drafter in sequence.drafters:
            self.panel.records[drafter.name].start_request()

    def catch_up(self, sequence: Sequence, batch: int) -> bool:
        """Lets one drafter read some of what it has missed, if the rest of the request should repay that."""
        panel = self.panel
        for drafter in self._playing(sequence):
            if not 0 < (lag := panel.lag_seconds(drafter, sequence)) < math.inf:
                continue
            if sequence.options.tree is None:
                # It has less to add where the others already earn several tokens a round.
                saved = self._saving(drafter, sequence, batch) / sequence.pace**2
                expected = max(self._horizon, len(sequence.tokens) - sequence.prompt_length)
                if not lag < READING_BONUS * saved * min(sequence.room - 1, expected):
                    continue
            panel.guarded(drafter, [sequence], drafter.catch_up, sequence)
            return True
        return False

    def plan(self, roots: list[Node]) -> dict[Node, SampledRound]:
        """Grows the trees, and marks the nodes that the target shall verify. Returns the rounds under a rule."""
        panel, used, ready, sampled = self.panel, len(roots), {}, {}
        start, self._plain_pass = time.perf_counter(), 0.0
        if self._rest and all(root.sequence.options.tree is None for root in roots):
            self._rest -= 1
            for root in roots:
                root.sequence.playing = []
            return {}
        for root in roots:
            sequence, shape = root.sequence, root.sequence.options.tree
            sequence.playing = self._playing(sequence)
            ready[root] = [drafter for drafter in sequence.playing if not panel.lag_seconds(drafter, sequence)]
            if not ready[root]:
                continue
            if not sequence.options.keyed:
                sampled[root] = grow_drawn(panel, root, ready[root][0], shape or (), self._max_rows - used)
            else:
                if shape is not None:
                    grow_fixed(panel, root, ready[root], shape, self._max_rows - used)
                add_probes(panel, root, ready[root], self._max_rows - used - _guesses(root))
            used += _guesses(root)
        if free := [root for root in roots if root.sequence.options.tree is None and root.sequence.drafters]:
            self._buy(roots, free, ready, used)
            self._planning = time.perf_counter() - start
            if not any(map(_guesses, roots)) and not any(map(_ran_a_graph, roots)):
                self._rest = min(4, round(self._planning / (IDLE_SHARE * self._plain_pass)))
        return sampled

    def learn(self, emitted: dict[Node, list[int]], seconds: float) -> None:
        start = time.perf_counter()
        for root, tokens in emitted.items():
            self.panel.learn(root, tokens)
        rewards: defaultdict[str, float] = defaultdict(float)
        if self._plain_pass:
            mean_tokens = sum(map(len, emitted.values())) / len(emitted)
            self._plain_seconds = self._plain_seconds * MEMORY + mean_tokens * self._plain_pass
            self._spent_seconds = self._spent_seconds * MEMORY + seconds
            for root, tokens in emitted.items():
                self._credit(root, tokens, rewards)
            self._charge_own_time(list(emitted), self._planning + time.perf_counter() - start, rewards)
        for name, record in self.panel.records.items():
            if self._plain_pass:
                record.end_round(rewards[name] - self._price * record.spent)
            record.asked, record.spent = False, 0.0

    def finish(self, sequence: Sequence) -> None:
        if sequence.finish_reason == "stop":
            self._horizon += 0.1 * (min(len(sequence.tokens) - sequence.prompt_length, 512) - self._horizon)
        elif sequence.finish_reason == "length":
            self._horizon = max(self._horizon, min(len(sequence.tokens) - sequence.prompt_length, FIRST_HORIZON))
        for drafter in sequence.drafters:
            self.panel.guarded(drafter, [sequence], drafter.finish, sequence)

    def _playing(self, sequence: Sequence) -> list[Drafter]:
        drafters = sequence.drafters
        if sequence.options.tree is not None:
            return drafters
        light = [drafter for drafter in drafters if not drafter.needs_top]
        if 0 < len(light) < len(drafters) and self._costs.seconds(1, [len(sequence.tokens)]) < LEAST_PASS_FOR_TABLES:
            drafters = light
        return [drafter for drafter in drafters if not self.panel.records[drafter.name].benched]

    def _saving(self, drafter: Drafter, sequence: Sequence, batch: int) -> float:
        """Seconds for each token, with the best short chain for each sequence. In a full pass there are none."""
        lengths, skill = [len(sequence.tokens)] * batch, self.panel.records[drafter.name].skill
        step = self.panel.step_seconds(drafter, [Node.root(sequence)] * batch)
        per_token = [self._costs.seconds(batch, lengths)] + [
            (self._costs.seconds((depth + 1) * batch, lengths) + depth * step)
            / sum(skill**at for at in range(depth + 1))
            for depth in (1, 2, 3)
        ]
        return (per_token[0] - min(per_token)) / batch

    def _buy(self, roots: list[Node], free: list[Node], ready: dict[Node, list[Drafter]], used: int) -> None:
        curve = self._costs.curve([root.position for root in roots], self._max_rows)
        self._plain_pass = curve[len(roots)]
        speedup = max(1.0, self._plain_seconds / self._spent_seconds) if self._spent_seconds else 1.5
        self._price = price = speedup * len(roots) / self._plain_pass
        row_prices = [price * (seconds - curve[used]) + LEAST_ROW_PRICE * n for n, seconds in enumerate(curve[used:])]
        guesses = Growth(self.panel, price, row_prices, self._max_rows).grow(free, ready)
        count = best_purchase([node.reach for node in guesses], row_prices)[0]
        for node in guesses[:count]:
            node.verified = True
        rows = used + count - len(roots)
        self._row_price = price * (curve[used + count] - self._plain_pass) / rows if rows else 0.0

    def _credit(self, root: Node, emitted: list[int], rewards: defaultdict[str, float]) -> None:
        """A drafter pays its share of each row. It earns its share of each token, or all that only it made possible."""
        shares: defaultdict[str, float] = defaultdict(float)
        alone: dict[str, int] = {}
        accepted = {node for node, _ in root.follow(emitted)}
        for node in root.rows():
            if node.parent and (support := node.support()):
                total = sum(support.values())
                for name, chance in support.items():
                    rewards[name] -= self._row_price * chance / total
                    if node in accepted:
                        shares[name] += chance / total
                        if len(support) == 1:
                            alone.setdefault(name, len(emitted) - node.depth)
        for name, share in shares.items():
            rewards[name] += max(share, alone.get(name, 0))

    def _charge_own_time(self, roots: list[Node], seconds: float, rewards: defaultdict[str, float]) -> None:
        """What the policy itself took falls on the drafters whose guesses it had to weigh."""
        own = max(0.0, seconds - sum([record.spent for record in self.panel.records.values()]))
        speakers = {name for root in roots for name in root.log_odds}
        for name in speakers:
            record = self.panel.records[name]
            record.upkeep += 0.1 * (own / len(speakers) - record.upkeep)
            rewards[name] -= self._price * own / len(speakers)


def _guesses(root: Node) -> int:
    return sum(1 for _ in root.rows()) - 1


def _ran_a_graph(root: Node) -> bool:
    """Such a step was weighed against its cost, and is no overhead."""
    return any(drafter.sees_noise and drafter.name in root.offers for drafter in root.sequence.playing)
