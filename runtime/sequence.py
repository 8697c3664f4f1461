"""One request while it runs: its tokens, and the rules that end it."""

import dataclasses
import threading
import time
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING

from foretree.runtime.errors import ForetreeError
from foretree.runtime.options import Options
from foretree.runtime.results import Chunk, FinishReason, Logprobs, Stats
from foretree.runtime.sampler import Sampler
from foretree.runtime.text.stream import TextStream

if TYPE_CHECKING:
    from foretree.runtime.drafters.base import Drafter
    from foretree.runtime.grammar import Grammar


class Sequence:
    """Drafters may read `tokens` (the prompt, then the output), `prompt_length` and `options`."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        drafters: "list[Drafter]",
        text: TextStream,
        end_tokens: Collection[int],
        context: int,
        grammar: "Grammar | None" = None,
        cancel: threading.Event | None = None,
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.options = options
        self.drafters = drafters
        self.playing: list[Drafter] = []  # those that take part in this round
        self.grammar = grammar
        self.sampler = Sampler(options, prompt, grammar)
        self.pace = 1.0  # tokens a round, lately
        self.abandoned = False
        self.lane = -1
        self.stats = Stats(prompt_tokens=len(prompt))
        self.chunks: deque[Chunk] = deque()
        self.finish_reason: FinishReason | None = None
        self.failure: BaseException | None = None
        self._text, self._cancel = text, cancel
        self._stop_tokens = options.stop_token_ids | frozenset(() if options.ignore_eos else end_tokens)
        self._limit = context if options.max_tokens is None else min(context, len(prompt) + options.max_tokens)
        self._reported = len(prompt)
        self._logprobs: Logprobs = []
        self._start = time.perf_counter()
        if self.room == 0:
            self.finish_reason = "length"
        elif grammar and grammar.complete:
            self.finish_reason = "stop"
        if self.finish_reason:
            self._report()

    @property
    def room(self) -> int:
        """How many more tokens may be emitted."""
        return self._limit - len(self.tokens)

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.failure is not None

    def emit(self, token: int, logprobs: dict[int, float] | None) -> None:
        """Every token passes through here alone, so a round of several ends where plain decoding would."""
        if self.grammar:
            try:
                self.grammar.accept(token)
            except ForetreeError as error:
                self.failure = error
                return
        self.tokens.append(token)
        self.sampler.note(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        if token in self._stop_tokens or self._text.add(token) or (self.grammar and self.grammar.complete):
            self.finish_reason = "stop"
        elif self.room == 0:
            self.finish_reason = "length"
        if self.finish_reason and self._text.finish():
            self.finish_reason = "stop"

    def end_if_cancelled(self) -> None:
        if not self.ended and (self.abandoned or (self._cancel and self._cancel.is_set())):
            self.finish_reason = "cancelled"
            self._text.finish()
            self._report()

    def end_round(self, drafted: int) -> None:
        stats = self.stats
        stats.rounds += 1
        stats.drafted += drafted
        stats.accepted += len(self.tokens) - self._reported - 1
        self.pace += 0.3 * (max(1, len(self.tokens) - self._reported) - self.pace)
        stats.seconds = time.perf_counter() - self._start
        stats.first_token_seconds = stats.first_token_seconds or stats.seconds
        self._report()

    def _report(self) -> None:
        logprobs = None if self.options.logprobs is None else self._logprobs
        tokens, stats = self.tokens[self._reported :], dataclasses.replace(self.stats)
        self.chunks.append(Chunk(self._text.take(), tokens, logprobs, self.finish_reason, stats))
        self._reported, self._logprobs = len(self.tokens), []
