"""Asks drafters for guesses, merges them into the trees, and keeps each drafter's record.

Drafters are not trusted: a guess that is no token is dropped, and one that raises is dismissed from its request.
"""

import math
import operator
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.noise import Noise
from foretree.runtime.policy.calibration import Calibration, Standing
from foretree.runtime.policy.records import Record
from foretree.runtime.sampler import Logits
from foretree.runtime.sequence import Sequence
from foretree.runtime.tree import MAX_DEPTH, Node

LEAST_CHANCE = 0.005
MAX_GUESSES = 32

T = TypeVar("T")


class Panel:
    def __init__(self, noise: Noise, vocabulary: int) -> None:
        self._noise, self._vocabulary = noise, vocabulary
        self.reset()

    def reset(self) -> None:
        self.records: defaultdict[str, Record] = defaultdict(Record)
        self._standings: dict[str, Standing] = {}
        self._calibration = Calibration(self._noise, self._standings)

    def guarded(
        self, drafter: Drafter, sequences: Iterable[Sequence], call: Callable[..., T], *arguments: Any
    ) -> T | None:
        """The call's result; or None, with the drafter dismissed from these sequences."""
        try:
            return call(*arguments)
        except Exception as error:
            for sequence in sequences:
                sequence.drafters = [other for other in sequence.drafters if other is not drafter]
                sequence.playing = [other for other in sequence.playing if other is not drafter]
            warnings.warn(f"drafter {drafter.name} failed and sits out this request: {error!r}", RuntimeWarning, 1)
            return None

    def lag_seconds(self, drafter: Drafter, sequence: Sequence) -> float:
        lag = self.guarded(drafter, [sequence], lambda: float(drafter.lag_seconds(sequence)))
        return math.inf if lag is None else lag

    def step_seconds(self, drafter: Drafter, nodes: list[Node]) -> float:
        def seconds() -> float:
            stated = drafter.step_seconds(nodes)
            return self.records[drafter.name].step if stated is None else float(stated)

        found = self.guarded(drafter, (node.sequence for node in nodes), seconds)
        return math.inf if found is None else found

    def ask(self, drafter: Drafter, nodes: list[Node]) -> list[Node]:
        """Returns the nodes that are new."""
        name, start, added = drafter.name, time.perf_counter(), []
        offers = self.guarded(drafter, (node.sequence for node in nodes), self._offers, drafter, nodes)
        for node, offer in zip(nodes, offers or [{}] * len(nodes), strict=True):
            node.offers[name] = offer
            if offer:
                rest = max(LEAST_CHANCE, 1 - sum(offer.values()))
                node.log_odds[name] = {token: math.log(chance / rest) for token, chance in offer.items()}
                added += [node.child(token) for token in offer if token not in node.children]
                self._calibration.rate_children(node)
        record, seconds = self.records[name], time.perf_counter() - start
        record.step += 0.2 * (seconds - record.step)
        record.asked, record.spent = True, record.spent + seconds
        return added

    def logits(self, drafter: Drafter, nodes: list[Node]) -> list[Logits | None]:
        def checked() -> list[Logits | None]:
            rows = zip(nodes, drafter.logits(nodes), strict=True)
            return [row if row is None else np.asarray(row, np.float32).reshape(self._vocabulary) for _, row in rows]

        for node in nodes:
            node.offers[drafter.name] = {}
        return self.guarded(drafter, [nodes[0].sequence], checked) or [None] * len(nodes)

    def probes(self, drafter: Drafter, root: Node) -> list[list[int]]:
        def checked() -> list[list[int]]:
            paths = [list(map(operator.index, path[:MAX_DEPTH])) for path in drafter.probes(root)]
            return [path for path in paths if all(0 <= token < self._vocabulary for token in path)]

        return self.guarded(drafter, [root.sequence], checked) or []

    def learn(self, root: Node, emitted: list[int]) -> None:
        sequence = root.sequence
        for node, token in root.follow(emitted):
            if node.doubt > 0.05 or token not in node.children:  # a sure guess that came true teaches little
                self._calibration.learn(node, token)
            for name in node.offers if sequence.options.keyed else ():
                offer = node.offers[name]
                self.records[name].judge(bool(offer) and max(offer, key=offer.__getitem__) == token)
        for drafter in sequence.playing:
            start = time.perf_counter()
            self.guarded(drafter, [sequence], drafter.observe, root, emitted)
            if drafter.needs_top or drafter.name in root.offers:
                self.records[drafter.name].spent += time.perf_counter() - start

    def _offers(self, drafter: Drafter, nodes: list[Node]) -> list[dict[int, float]]:
        if drafter.name not in self._standings:
            self._standings[drafter.name] = Standing(min(max(0.01, float(drafter.trust)), 100.0), drafter.sees_noise)
        return [
            self._valid(node, guesses) if guesses else {}
            for node, guesses in zip(nodes, drafter.guess(nodes), strict=True)
        ]

    def _valid(self, node: Node, guesses: Guesses) -> dict[int, float]:
        offer = {
            operator.index(token): float(chance) if chance < 1 else 1.0
            for token, chance in guesses[:MAX_GUESSES]
            if 0 <= token < self._vocabulary and chance >= LEAST_CHANCE
        }
        if offer and (grammar := node.sequence.grammar):
            kept = grammar.permitted(node.path(), offer)
            left = 1 - sum([chance for token, chance in offer.items() if token not in kept])
            offer = {token: min(1.0, offer[token] / max(left, LEAST_CHANCE)) for token in kept}
        return offer
