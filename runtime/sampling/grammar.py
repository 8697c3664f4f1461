"""Constrained decoding for one request: which tokens its grammar allows next.

llguidance never raises. A matcher that gives up says that it has stopped, and allows only the end token.
"""

import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import llguidance
import numpy as np
from numpy.typing import NDArray

from foretree.runtime.errors import GrammarError

MAX_MESSAGE = 300  # characters of llguidance's
# Every request waits while one's mask is computed, so its CPU time is rationed.
BURST_SECONDS = 1.0
SECONDS_PER_TOKEN, SECONDS_PER_VOCABULARY_ENTRY = 0.05, 1e-6  # whichever is more
SCOUT_SECONDS = 0.05  # for one question, past which guesses go unchecked

T = TypeVar("T")


class Grammar:
    """A `path` is tokens that might follow those accepted so far."""

    def __init__(
        self,
        kind: str,
        matcher: llguidance.LLMatcher,
        scout: llguidance.LLMatcher,
        vocabulary: int,
        on_spent_scout: Callable[[], object],
    ) -> None:
        """Guesses are tried on the `scout`, so that nothing they cause can reach the output."""
        self._kind, self._vocabulary, self._on_spent_scout = kind, vocabulary, on_spent_scout
        self._initial = matcher, scout
        self._seconds_left = BURST_SECONDS
        self.restart([])
        self.allowed()  # what fails at its first token fails now, before it joins other requests

    def restart(self, output: list[int]) -> None:
        """Goes back to the start, and accepts these tokens again."""
        self._matcher, scout = (matcher.deep_copy() for matcher in self._initial)
        for token in output:
            self._matcher.consume_token(token)
            scout.consume_token(token)
        self._scout: llguidance.LLMatcher | None = scout
        self._scouted: list[int] = []
        self._mask: NDArray[np.bool_] | None = None

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def accept(self, token: int) -> None:
        ration = max(SECONDS_PER_TOKEN, SECONDS_PER_VOCABULARY_ENTRY * self._vocabulary)
        self._seconds_left, self._mask = min(BURST_SECONDS, self._seconds_left + ration), None
        self._rationed(lambda: self._matcher.consume_token(token))
        if self._scouted[:1] != [token]:
            self._ask_scout([token], lambda scout: None, None, None)
        del self._scouted[:1]

    def allowed(self, path: Sequence[int] = ()) -> NDArray[np.bool_]:
        """A mask over the vocabulary. It is empty after a path that the grammar cannot go on from."""
        if not path:
            if self._mask is None:
                self._mask = self._to_mask(self._rationed(self._matcher.compute_logit_bias))
            return self._mask
        ahead = self._matcher.deep_copy()
        bias = self._rationed(lambda: (ahead.consume_tokens(list(path)), ahead.compute_logit_bias())[1])
        return self._to_mask(bytes(len(bias)) if ahead.is_error() else bias)

    def forced_after(self, path: list[int]) -> list[int]:
        return self._ask_scout(path, lambda scout: scout.compute_ff_tokens(), [], [])

    def permitted(self, path: list[int], tokens: Collection[int]) -> Collection[int]:
        """Those of the tokens that may follow. It can err on the side of keeping one."""

        def check(scout: llguidance.LLMatcher) -> Collection[int]:
            if forced := scout.compute_ff_tokens():
                return [token for token in tokens if token == forced[0]]
            return [token for token in tokens if scout.validate_tokens([token])]

        return self._ask_scout(path, check, [], tokens)

    def _to_mask(self, bias: bytes) -> NDArray[np.bool_]:
        return np.frombuffer(bias, np.uint8)[: self._vocabulary].astype(np.bool_)

    def _rationed(self, work: Callable[[], T]) -> T:
        start = time.thread_time()
        result = work()
        self._seconds_left -= time.thread_time() - start
        matcher = self._matcher
        if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
            cause = matcher.get_error().partition("\n")[0][:MAX_MESSAGE]
            if not cause or cause.startswith("NoExtension"):
                cause = f"nothing satisfies the {self._kind} from here"
            raise GrammarError(f"the output cannot go on under its grammar: {cause}")
        if self._seconds_left < 0:
            raise GrammarError(f"{self._kind} is too complex: finding the tokens that it allows takes too long")
        return result

    def _ask_scout(self, path: list[int], question: Callable[[llguidance.LLMatcher], T], at_end: T, unknown: T) -> T:
        """The answer after a path; `at_end` if the grammar does not go on from there; `unknown` with no scout."""
        if (scout := self._scout) is None:
            return unknown
        start, scouted = time.thread_time(), self._scouted
        shared = next(
            (at for at, pair in enumerate(zip(scouted, path, strict=False)) if pair[0] != pair[1]),
            min(len(scouted), len(path)),
        )
        if shared < len(scouted):
            scout.rollback(len(scouted) - shared)
        count = scout.try_consume_tokens(path[shared:]) if shared < len(path) else 0
        self._scouted = path[: shared + count]
        answer = question(scout) if len(self._scouted) == len(path) and not scout.is_stopped() else at_end
        if scout.is_error():
            self._scout, answer = None, unknown
            self._on_spent_scout()
        elif time.thread_time() - start > SCOUT_SECONDS:
            self._scout = None
        return answer
