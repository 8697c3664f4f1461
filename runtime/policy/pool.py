"""The drafter pool: every call to a drafter goes through here, and its guesses merge into the trees.

Drafters are not trusted. A guess that is no token is dropped, and a drafter that fails is dismissed from its request.
"""

import logging
import math
import operator
import time
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from foretree.kernels import Logits
from foretree.runtime.bundle.constants import MAX_TREE
from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.interrupts import is_interrupt
from foretree.runtime.policy import constants
from foretree.runtime.policy.acceptance import AcceptanceModel, DrafterPrior
from foretree.runtime.policy.constants import LEAST_CHANCE, MAX_GUESSES
from foretree.runtime.policy.stats import DrafterStats
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.sampling.noise import Noise
from foretree.runtime.tree import Node

T = TypeVar("T")
logger = logging.getLogger("foretree")


@dataclass
class Drafting:
    """What the policy keeps about one sequence."""

    drafters: list[Drafter]  # that have not been dismissed
    standby: Collection[Drafter] = ()  # those among them that run only while no draft pays well
    active: list[Drafter] = field(default_factory=list)  # in this round
    stopped: bool = False  # since its guesses may be what makes passes fail
    tokens_per_round: float = 1.0  # lately
    lags: dict[str, list[float]] = field(default_factory=dict)  # by drafter: before each catch-up since the last round


class _StatsByName(dict[str, DrafterStats]):
    def __missing__(self, name: str) -> DrafterStats:
        return self.setdefault(name, DrafterStats())


class DrafterPool:
    def __init__(self, noise: Noise, vocabulary: int) -> None:
        self.drafting: dict[Sequence, Drafting] = {}
        self._noise, self._vocabulary = noise, vocabulary
        self.reset()

    def reset(self) -> None:
        self.stats = _StatsByName()  # least recently used first
        self._acceptance = AcceptanceModel(self._noise)

    def start(self, sequence: Sequence, drafters: list[Drafter], standby: Collection[Drafter]) -> None:
        for drafter in drafters:
            self.stats[drafter.name] = stats = self.stats.pop(drafter.name, None) or DrafterStats()
            stats.start_request()
        for name in list(self.stats)[: -constants.MAX_DRAFTER_NAMES]:
            del self.stats[name]
            self._acceptance.forget(name)
        self.drafting[sequence] = Drafting(drafters, standby)

    def finish(self, sequence: Sequence) -> None:
        drafting = self.drafting[sequence]
        while drafting.drafters:
            drafter, *drafting.drafters = drafting.drafters
            self._guarded(drafter, [sequence], drafter.finish, sequence)
        del self.drafting[sequence]

    def lag_seconds(self, drafter: Drafter, sequence: Sequence) -> float:
        lag = self._guarded(drafter, [sequence], lambda: float(drafter.lag_seconds(sequence)))
        return math.inf if lag is None else lag

    def catch_up(self, drafter: Drafter, sequence: Sequence, lag: float) -> None:
        """The sequence waits meanwhile, so a drafter that gets nowhere has failed."""
        lags, patience = self.drafting[sequence].lags.setdefault(drafter.name, []), constants.MAX_STALLED_CATCH_UPS
        lags.append(lag)
        recent = lags[-patience - 1 :]
        if (len(recent) > patience and recent == sorted(recent)) or len(lags) > len(sequence.tokens) + 4 * patience:
            self._dismiss(drafter, [sequence], RuntimeError("catch_up does not work its lag off"))
        else:
            self._guarded(drafter, [sequence], drafter.catch_up, sequence)

    def step_seconds(self, drafter: Drafter, nodes: list[Node]) -> float:
        def seconds() -> float:
            stated = drafter.step_seconds(nodes)
            return self.stats[drafter.name].step_seconds if stated is None else float(stated)

        found = self._guarded(drafter, (node.sequence for node in nodes), seconds)
        return math.inf if found is None else found

    def ask(self, drafter: Drafter, nodes: list[Node]) -> list[Node]:
        """One drafting step. Returns the nodes that are new."""
        name, start, added = drafter.name, time.perf_counter(), []
        proposals = self._guarded(drafter, (node.sequence for node in nodes), self._proposals, drafter, nodes)
        for node, proposal in zip(nodes, proposals or [{}] * len(nodes), strict=True):
            node.proposals[name] = proposal
            if proposal:
                rest = max(LEAST_CHANCE, 1 - sum(proposal.values()))
                node.log_odds[name] = {token: math.log(chance / rest) for token, chance in proposal.items()}
                added += [node.child(token) for token in proposal if token not in node.children]
                self._acceptance.rate_children(node)
        stats, seconds = self.stats[name], time.perf_counter() - start
        stats.step_seconds += constants.STEP_SECONDS_RATE * (seconds - stats.step_seconds)
        stats.asked, stats.spent = True, stats.spent + seconds
        return added

    def logits(self, drafter: Drafter, nodes: list[Node]) -> list[Logits | None]:
        def checked() -> list[Logits | None]:
            rows = zip(nodes, drafter.logits(nodes), strict=True)
            return [row if row is None else np.asarray(row, np.float32).reshape(self._vocabulary) for _, row in rows]

        for node in nodes:
            node.proposals[drafter.name] = {}
        return self._guarded(drafter, [nodes[0].sequence], checked) or [None] * len(nodes)

    def probes(self, drafter: Drafter, root: Node) -> list[list[int]]:
        def checked() -> list[list[int]]:
            paths = [list(map(operator.index, path[:MAX_TREE])) for path in drafter.probes(root)]
            return [path for path in paths if all(0 <= token < self._vocabulary for token in path)]

        return self._guarded(drafter, [root.sequence], checked) or []

    def learn(self, root: Node, emitted: list[int]) -> None:
        sequence, drafting = root.sequence, self.drafting[root.sequence]
        drafting.tokens_per_round += constants.TOKENS_PER_ROUND_RATE * (len(emitted) - drafting.tokens_per_round)
        drafting.lags.clear()
        for node, token in root.follow(emitted):
            self._acceptance.learn(node, token)
            if sequence.options.keyed:
                for name, proposal in node.proposals.items():
                    self.stats[name].judge(bool(proposal) and max(proposal, key=proposal.__getitem__) == token)
        for drafter in drafting.active:
            start = time.perf_counter()
            self._guarded(drafter, [sequence], drafter.observe, root, emitted)
            if drafter.needs_top or drafter.name in root.proposals:
                self.stats[drafter.name].spent += time.perf_counter() - start

    def seconds_spent(self) -> float:
        """In drafters, in this round."""
        return sum([stats.spent for stats in self.stats.values()])

    def _guarded(
        self, drafter: Drafter, sequences: Iterable[Sequence], call: Callable[..., T], *arguments: Any
    ) -> T | None:
        """The call's result; or None, with the drafter dismissed from these sequences."""
        try:
            return call(*arguments)
        except BaseException as error:
            if is_interrupt(error):
                raise
            self._dismiss(drafter, set(sequences), error)
            return None

    def _dismiss(self, drafter: Drafter, sequences: Iterable[Sequence], error: BaseException) -> None:
        message = f"drafter {drafter.name} failed and sits out this request: {error!r}"
        failure = None if isinstance(error, Exception) else error  # such as SystemExit, which ends the request
        if type(drafter).__module__.startswith("foretree."):
            logger.error("%s", message, exc_info=error)
        else:
            logger.warning("%s", message)
            try:
                warnings.warn(message, RuntimeWarning, 1)
            except RuntimeWarning as warning:  # the application has made warnings errors
                failure = warning
        for sequence in sequences:
            drafting = self.drafting[sequence]
            drafting.drafters = [other for other in drafting.drafters if other is not drafter]
            drafting.active = [other for other in drafting.active if other is not drafter]
            sequence.stats.drafter_failures += 1
            sequence.failure = sequence.failure or failure

    def _proposals(self, drafter: Drafter, nodes: list[Node]) -> list[dict[int, float]]:
        if drafter.name not in self._acceptance.priors:
            least, most = constants.TRUST_RANGE
            trust = min(max(least, float(drafter.trust)), most)
            self._acceptance.priors[drafter.name] = DrafterPrior(trust, drafter.sees_noise)
        return [
            self._valid(node, guesses) if guesses else {}
            for node, guesses in zip(nodes, drafter.guess(nodes), strict=True)
        ]

    def _valid(self, node: Node, guesses: Guesses) -> dict[int, float]:
        proposal = {
            operator.index(token): float(chance) if chance < 1 else 1.0
            for token, chance in guesses[:MAX_GUESSES]
            if 0 <= token < self._vocabulary and chance >= LEAST_CHANCE
        }
        if proposal and (sampler := node.sequence.sampler).forbids_tokens:
            kept = sampler.permitted(node.path(), proposal)
            left = 1 - sum([chance for token, chance in proposal.items() if token not in kept])
            proposal = {token: min(1.0, proposal[token] / max(left, LEAST_CHANCE)) for token in kept}
        return proposal
