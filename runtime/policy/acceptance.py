"""The acceptance model: turns drafters' own estimates into acceptance rates, and learns from each round how.

For each set of drafters that spoke at a node there is an online softmax regression over their guesses and "none
of these". So agreement and contradiction get the weight that they earn, and so does the noise of a position.
"""

import math
from typing import NamedTuple

import numpy as np

from foretree.runtime.policy import constants
from foretree.runtime.policy.constants import LEAST_CHANCE, SUPPORT
from foretree.runtime.sampling.noise import Noise
from foretree.runtime.tree import Node

BIAS, NOISE, FIRST_DRAFTER = 0, 1, 2  # then, for each drafter, its log-odds and whether it proposes the token
MAX_LOG_ODDS = 30


class DrafterPrior(NamedTuple):
    """What a drafter says of itself."""

    trust: float
    sees_noise: bool


class _Case(NamedTuple):
    features: list[list[float]]  # of each guess at a node
    outcome: list[bool]  # marks the right one, if any


class _Regression:
    def __init__(self, trusts: list[float], noise_is_seen: bool, is_filtered: bool) -> None:
        self.weights = [-SUPPORT - constants.CROWDING * (len(trusts) - 1)]
        self.weights.append(constants.SEEN_NOISE_WEIGHT if noise_is_seen else constants.UNSEEN_NOISE_WEIGHT)
        if noise_is_seen and is_filtered:  # a guess that owes its lead to the noise is likely to be filtered out
            self.weights[NOISE] = constants.FILTERED_NOISE_WEIGHT
            self.weights[BIAS] -= constants.FILTERED_NOISE_WEIGHT * constants.WINNING_NOISE
        for trust in trusts:
            self.weights += [math.sqrt(trust / sum(trusts)), SUPPORT]
        for_drafters = [constants.SLOPE_PRECISION, constants.SUPPORT_PRECISION] * len(trusts)
        self._prior_precision = np.diag([constants.BIAS_PRECISION, constants.SLOPE_PRECISION, *for_drafters])
        self._evidence = np.zeros_like(self._prior_precision)
        self._waiting: list[_Case] = []
        self._cases = 0

    def learn(self, case: _Case) -> None:
        """Cases wait for each other once there have been some, since a step costs about the same for one or many."""
        self._waiting.append(case)
        self._cases += 1
        if len(self._waiting) > min(self._cases // constants.CASES_PER_WAITING, constants.MOST_WAITING):
            self._newton_step(self._waiting)
            self._waiting = []

    def _newton_step(self, cases: list[_Case]) -> None:
        features = np.array([row for case in cases for row in case.features])
        members = np.eye(len(cases)).repeat([len(case.features) for case in cases], axis=1)  # [case, guess]
        odds = np.exp(np.minimum(features @ self.weights, MAX_LOG_ODDS))
        chances = odds / ((members @ odds + 1) @ members)
        means = (members * chances) @ features
        self._evidence *= constants.EVIDENCE_MEMORY ** len(cases)
        self._evidence += (features.T * chances) @ features - means.T @ means
        outcome = np.array([right for case in cases for right in case.outcome])
        step = np.linalg.solve(self._prior_precision + self._evidence, (outcome - chances) @ features)
        self.weights = (self.weights + step.clip(-1, 1)).tolist()


class AcceptanceModel:
    def __init__(self, noise: Noise) -> None:
        self.priors: dict[str, DrafterPrior] = {}  # by name
        self._noise = noise
        self._regressions: dict[tuple[object, ...], _Regression] = {}

    def forget(self, name: str) -> None:
        self.priors.pop(name, None)
        self._regressions = {key: own for key, own in self._regressions.items() if name not in key}

    def rate_children(self, node: Node) -> None:
        names = sorted(node.log_odds)
        weights = self._regression(node, names).weights
        scores: dict[int, float] = {}
        for at, name in enumerate(names):
            slope, support = weights[FIRST_DRAFTER + 2 * at], weights[FIRST_DRAFTER + 2 * at + 1]
            for token, log_odds in node.log_odds[name].items():
                scores[token] = scores.get(token, weights[BIAS]) + slope * log_odds + support
        if (noise := self._noise_after(node, names)) is not None:
            for token in scores:
                scores[token] += weights[NOISE] * noise.item(token)
        odds = [math.exp(score if score < MAX_LOG_ODDS else MAX_LOG_ODDS) for score in scores.values()]
        total = sum(odds)
        node.miss_probability = max(LEAST_CHANCE, 1 / (1 + total))
        scale = (1 - node.miss_probability) / total if total else 0.0
        for token, own in zip(scores, odds, strict=True):
            node.children[token].chance = own * scale
        node.update_reach()

    def learn(self, node: Node, next_token: int) -> None:
        if not (names := sorted(node.log_odds)):
            return
        noise = self._noise_after(node, names)
        rows: dict[int, list[float]] = {}
        for at, name in enumerate(names):
            for token, log_odds in node.log_odds[name].items():
                if token not in rows:
                    rows[token] = [1.0, 0.0 if noise is None else noise.item(token)] + [0.0] * (2 * len(names))
                rows[token][FIRST_DRAFTER + 2 * at : FIRST_DRAFTER + 2 * at + 2] = log_odds, 1.0
        self._regression(node, names).learn(_Case(list(rows.values()), [token == next_token for token in rows]))

    def _noise_after(self, node: Node, names: list[str]) -> np.ndarray | None:
        """None where it could only upset the order of guesses that already hold it."""
        if not node.sequence.options.temperature:
            return None
        if not _weighs_filters(node) and all(self.priors[name].sees_noise for name in names):
            return None
        return self._noise.at(node.sequence, node.position + 1)

    def _regression(self, node: Node, names: list[str]) -> _Regression:
        is_filtered = _weighs_filters(node)
        key = (node.sequence.options.temperature > 0, is_filtered, *names)
        if (regression := self._regressions.get(key)) is None:
            own = [self.priors[name] for name in names]
            regression = _Regression([each.trust for each in own], any(each.sees_noise for each in own), is_filtered)
            if len(self._regressions) >= constants.MAX_REGRESSIONS:
                del self._regressions[next(iter(self._regressions))]
            self._regressions[key] = regression
        return regression


def _weighs_filters(node: Node) -> bool:
    """A fixed tree keeps the draft's own order, so that its count of rounds is the same in every release."""
    return node.sequence.options.filters_tokens and node.sequence.options.tree is None
