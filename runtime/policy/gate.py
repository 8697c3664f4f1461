"""Whether a drafter runs. Every such decision is made here.

They are for a request (`worth_catching_up`), a round (`skips_round`, `active`, `size_block`) and a
drafting step (`worth_a_step`). A request with a fixed `tree` has asked for its drafters, and they always run.
"""

from foretree.runtime.drafters.base import Drafter
from foretree.runtime.drafters.neural.base import NeuralDrafter
from foretree.runtime.drafters.neural.block import BlockDrafter
from foretree.runtime.policy import constants
from foretree.runtime.policy.block_length import BlockLength
from foretree.runtime.policy.latency import LatencyModel
from foretree.runtime.policy.pool import DrafterPool
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node


class DrafterGate:
    def __init__(self, pool: DrafterPool, latency: LatencyModel) -> None:
        self._pool, self._latency = pool, latency
        self._backoff = 0  # rounds in which nobody is asked
        self._balance = constants.ALLOWANCE  # passes that drafting may still lose
        self._forgiven = 0.0  # passes that are to be added to that, out of the reserve
        self._reserve = constants.ALLOWANCE
        self._output_length = float(constants.FIRST_OUTPUT_LENGTH)  # that a request is expected to reach
        self._block_length = BlockLength()  # a bundle has at most one block drafter

    def worth_catching_up(self, drafter: Drafter, sequence: Sequence, lag: float, batch: int) -> bool:
        """Whether the rest of the request should repay the seconds that it needs to read the text."""
        if sequence.options.tree is not None:
            return True
        if self._balance < 0:
            return False
        is_prefill = len(sequence.tokens) == sequence.prompt_length
        if is_prefill and lag < constants.NEGLIGIBLE_LAG * self._latency.prefill_seconds(len(sequence.tokens)):
            return True
        # It has less to add where the others already earn several tokens a round.
        saved = self._seconds_saved(drafter, sequence, batch) / self._pool.drafting[sequence].tokens_per_round ** 2
        expected = max(self._output_length, len(sequence.tokens) - sequence.prompt_length)
        return lag < constants.CATCH_UP_BONUS * saved * min(sequence.room - 1, expected)

    def note_output_length(self, sequence: Sequence) -> None:
        length = len(sequence.tokens) - sequence.prompt_length
        if sequence.finish_reason == "stop":
            change = min(length, constants.MAX_OUTPUT_LENGTH) - self._output_length
            self._output_length += constants.OUTPUT_LENGTH_RATE * change
        elif sequence.finish_reason == "length":
            self._output_length = max(self._output_length, min(length, constants.FIRST_OUTPUT_LENGTH))

    def active(self, sequence: Sequence) -> list[Drafter]:
        """Its drafters that take part in this round: those that the bandit has not suspended."""
        drafting, stats = self._pool.drafting[sequence], self._pool.stats
        drafters, is_fixed = [] if drafting.stopped else drafting.drafters, sequence.options.tree is not None
        if drafting.standby and any(
            isinstance(drafter, NeuralDrafter) and (is_fixed or stats[drafter.name].earning > constants.TABLES_EARN)
            for drafter in drafters
        ):
            drafters = [drafter for drafter in drafters if drafter not in drafting.standby]
        return [drafter for drafter in drafters if is_fixed or stats[drafter.name].reward_bound >= 0]

    def start_request(self) -> None:
        """Another text may go better or worse, so the balance goes half the way back to the allowance.

        A rise comes out of a reserve that rounds fill, or each of many short answers could lose most of a pass.
        """
        change = (constants.ALLOWANCE - self._balance) / 2
        self._balance, self._forgiven = self._balance + min(change, 0), max(change, 0)

    @property
    def on_probation(self) -> bool:
        """After a loss, rounds are kept cheap, so that a few unlucky ones cannot use up the allowance."""
        return self._balance < constants.PROBATION_BALANCE

    def note_surplus(self, passes: float) -> None:
        """What a round saved against plain decoding; negative for a loss."""
        self._balance = min(constants.MOST_BALANCE, self._balance + passes)

    def skips_round(self, sequences: list[Sequence]) -> bool:
        """While drafting is in debt, or backs off. Counts both down."""
        paid = min(self._forgiven, self._reserve)
        self._forgiven -= paid
        self._reserve = min(constants.ALLOWANCE, self._reserve - paid + constants.REFILL)
        self.note_surplus(constants.TOLERANCE + paid)
        if (self._backoff or self._balance < 0) and all(sequence.options.tree is None for sequence in sequences):
            self._backoff = max(0, self._backoff - 1)
            return True
        return False

    def note_fruitless_round(self, roots: list[Node], share: float) -> None:
        """No guess got a row, and planning took this share of a pass. A neural step was weighed, and is no overhead."""
        if not any(
            isinstance(drafter, NeuralDrafter) and drafter.name in root.proposals
            for root in roots
            for drafter in self._pool.drafting[root.sequence].active
        ):
            self._backoff = min(constants.MAX_BACKOFF, round(share / constants.IDLE_SHARE))

    def size_block(self, ready: dict[Node, list[Drafter]], price: float, max_picks: int) -> None:
        """Sets the block's length for the trees of these roots."""
        for drafter in {drafter for own in ready.values() for drafter in own if isinstance(drafter, BlockDrafter)}:
            sequences = [root.sequence for root, own in ready.items() if drafter in own]
            most = 1 if self.on_probation else min(drafter.max_length, max_picks // len(sequences))
            seconds = (drafter.block_seconds(length, sequences) for length in range(1, most + 1))
            self._block_length.fade()
            drafter.length = self._block_length.choose([price * own / len(sequences) for own in seconds])

    def note_block(self, root: Node, emitted: list[int], row_price: float) -> None:
        for drafter in self._pool.drafting[root.sequence].active if root.sequence.options.tree is None else ():
            if isinstance(drafter, BlockDrafter) and drafter.name in root.proposals:
                self._block_length.learn(drafter.name, drafter.length, root, emitted, row_price)

    def worth_a_step(self, drafter: Drafter, nodes: list[Node], price: float, margin: float) -> bool:
        """`price` is the tokens that a second earns, and `margin` the reach that a new node needs to get a row."""
        if (cost := price * self._pool.step_seconds(drafter, nodes)) < constants.NEGLIGIBLE_COST:
            return True
        stats = self._pool.stats[drafter.name]
        if not stats.asked and isinstance(drafter, NeuralDrafter):  # it always proposes something
            cost += price * stats.policy_seconds
        accuracy, gain = stats.top1_accuracy, 0.0
        for node in nodes:
            # A better guess can take the row of a worse one, and settling a doubt lets the tree go deeper.
            has_row = any(child.reach >= margin for child in node.children.values())
            bar = 0.0 if has_row else margin / max(node.reach, 1e-9)
            gain += node.reach * _mean_excess(accuracy * node.miss_probability**constants.MISS_EXPONENT, bar)
        if isinstance(drafter, BlockDrafter):  # its pass also buys the later depths
            cost -= self._block_length.later_gain * sum([node.parent is None for node in nodes])
        return (1 + constants.OPTIMISM * accuracy) * gain > cost

    def _seconds_saved(self, drafter: Drafter, sequence: Sequence, batch: int) -> float:
        """For each token, against plain decoding, if every sequence of the batch got the best short chain."""
        lengths, accuracy = [len(sequence.tokens)] * batch, self._pool.stats[drafter.name].top1_accuracy
        if isinstance(drafter, BlockDrafter):
            depths = {min(depth, drafter.max_length) for depth in constants.CHAIN_DEPTHS}
            drafting = {depth: drafter.block_seconds(depth, [sequence] * batch) for depth in depths}
        else:
            step = self._pool.step_seconds(drafter, [Node.root(sequence)] * batch)
            drafting = {depth: depth * step for depth in constants.CHAIN_DEPTHS}
        plain = self._latency.seconds(batch, lengths)
        chains = [
            (self._latency.seconds((depth + 1) * batch, lengths) + seconds)
            / sum(accuracy**at for at in range(depth + 1))
            for depth, seconds in drafting.items()
        ]
        return (plain - min(plain, *chains)) / batch


def _mean_excess(mean: float, bar: float) -> float:
    """E[max(p - bar, 0)] for a guess's chance p ~ Beta(1, b) with this mean: only good guesses get a row."""
    return float(mean * max(0.0, 1 - bar) ** (1 / max(mean, 1e-3)))
