"""Drafts by copying what followed the longest earlier occurrence of the text's ending (SAM, SuffixDecoding)."""

import math
import time
import weakref
from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.archives import Arrays, checked
from foretree.runtime.drafters.base import Drafter, Guesses, LearningDrafter
from foretree.runtime.drafters.lookup.automaton import Match, SuffixAutomaton, new_automaton
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node

BRANCHES = 2
BOUNDARY = -1  # between two outputs of the history
MAX_HISTORY = 32768  # tokens; past it, the older half is forgotten
LEAD = 4  # tokens of a prompt that are kept with its output
LONGEST_HISTORY_MATCH = 32
SHORTEST_HISTORY_MATCH = 3  # shorter ones are mostly chance
MOST_INLINE_TOKENS, CATCH_UP_TOKENS = 64, 1024  # of a prompt that a drafting step may index; of one catching up
FIRST_TOKEN_SECONDS = 5e-6  # to index, until it has been timed


class AutomatonDrafter(Drafter):
    even_odds_length: float  # of a match, in a text that has copied nothing lately
    shortest = 1

    def __init__(self) -> None:
        self._matches: dict[Node, tuple[SuffixAutomaton, Match]] = {}  # of this round
        self._fidelity: weakref.WeakKeyDictionary[Sequence, float] = weakref.WeakKeyDictionary()

    @abstractmethod
    def _start(self, root: Node) -> tuple[SuffixAutomaton, Match]: ...

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        return [self._guess_after(node) for node in nodes]

    def observe(self, root: Node, emitted: list[int]) -> None:
        self._matches.clear()
        fidelity = self._fidelity.get(root.sequence, 0.0)  # the share of recent tokens that it guessed
        for node, token in root.follow(emitted):
            if (proposal := node.proposals.get(self.name)) is not None:
                fidelity += 0.04 * ((token in proposal) - fidelity)
        self._fidelity[root.sequence] = fidelity

    def _guess_after(self, node: Node) -> Guesses:
        if node.parent is None:
            automaton, match = self._start(node)
        else:
            automaton, match = self._matches[node.parent]
            match = automaton.advance(match, node.token)
        self._matches[node] = automaton, match
        if match.length < self.shortest:
            return []
        # A text that is mostly a copy soon goes back to copying after an edit.
        doubt = self.even_odds_length * (1.05 - self._fidelity.get(node.sequence, 0.0) ** 2)
        confidence = match.length / (match.length + doubt)
        return [(token, confidence * share) for token, share in automaton.continuations(match, BRANCHES)]


class SuffixDrafter(AutomatonDrafter):
    """Looks in the request's own prompt and output."""

    name = "suffix"
    even_odds_length = 3.5

    def __init__(self) -> None:
        super().__init__()
        self._automata: weakref.WeakKeyDictionary[Sequence, SuffixAutomaton] = weakref.WeakKeyDictionary()
        self._token_seconds = FIRST_TOKEN_SECONDS
        self._last: tuple[list[int], SuffixAutomaton] | None = None  # a chat's next turn goes on from it

    def lag_seconds(self, sequence: Sequence) -> float:
        """A prompt is indexed beside its prefill, and not in a drafting step, whose cost would then look huge."""
        unread = len(sequence.tokens) - self._automaton_of(sequence).length
        most = MOST_INLINE_TOKENS if len(sequence.tokens) == sequence.prompt_length else CATCH_UP_TOKENS
        return unread * self._token_seconds if unread > most else 0.0

    def catch_up(self, sequence: Sequence) -> None:
        automaton, start = self._automaton_of(sequence), time.perf_counter()
        automaton.extend(unread := sequence.tokens[automaton.length :][:CATCH_UP_TOKENS])
        self._token_seconds = (time.perf_counter() - start) / len(unread) or self._token_seconds

    def finish(self, sequence: Sequence) -> None:
        if automaton := self._automata.pop(sequence, None):
            self._last = sequence.tokens[: automaton.length], automaton

    def reset(self) -> None:
        self._last = None

    def _automaton_of(self, sequence: Sequence) -> SuffixAutomaton:
        automaton = self._automata.get(sequence)
        if automaton is None and self._last and sequence.tokens[: len(self._last[0])] == self._last[0]:
            automaton, self._last = self._last[1], None
            self._automata[sequence] = automaton
        if automaton is None or not automaton.is_whole:
            automaton = self._automata[sequence] = new_automaton()
        return automaton

    def _start(self, root: Node) -> tuple[SuffixAutomaton, Match]:
        automaton = self._automaton_of(root.sequence)
        automaton.extend(root.sequence.tokens[automaton.length :])
        return automaton, automaton.ending()


class HistoryDrafter(AutomatonDrafter, LearningDrafter):
    """Looks in the outputs of earlier requests."""

    name = "history"
    even_odds_length = 6.0
    shortest = SHORTEST_HISTORY_MATCH

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def lag_seconds(self, sequence: Sequence) -> float:
        return 0.0 if self._tokens else math.inf

    def finish(self, sequence: Sequence) -> None:
        if len(sequence.tokens) > sequence.prompt_length:
            self._remember([*sequence.tokens[max(0, sequence.prompt_length - LEAD) :], BOUNDARY])

    def reset(self) -> None:
        self._automaton = new_automaton()
        self._tokens: list[int] = []

    def state(self) -> dict[str, NDArray[Any]]:
        return {"tokens": np.array(self._tokens, np.int32)}

    def restore(self, state: Arrays) -> None:
        self._remember(checked(state["tokens"], np.int32, None).tolist())

    def _remember(self, tokens: list[int]) -> None:
        if len(self._tokens) + len(tokens) > MAX_HISTORY:
            tokens = (self._tokens + tokens)[-MAX_HISTORY // 2 :]
            self.reset()
        self._tokens += tokens
        self._index()

    def _index(self) -> None:
        if not self._automaton.is_whole:
            self._automaton = new_automaton()
        self._automaton.extend(self._tokens[self._automaton.length :])

    def _start(self, root: Node) -> tuple[SuffixAutomaton, Match]:
        self._index()
        match = Match(0, 0)
        for token in root.ending(LONGEST_HISTORY_MATCH):
            match = self._automaton.advance(match, token)
        return self._automaton, match
