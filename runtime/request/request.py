"""A request: a sequence, what the scheduler knows of it, and the side on which it is read."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from foretree.runtime.chat.reply import ReplyParser
from foretree.runtime.drafters.base import Drafter
from foretree.runtime.request.results import Chunk
from foretree.runtime.request.sequence import Sequence


@dataclass(eq=False)
class Request:
    """Its methods run on the reader's thread, so that parsers and callbacks hold no other request up."""

    sequence: Sequence
    drafters: list[Drafter]
    standby: list[Drafter]  # those that run only while no draft pays well
    parser: ReplyParser | None = None  # of a chat's reply
    parse_answer: Callable[[str], Any] | None = None  # under a schema
    progress: Callable[[int, int], object] | None = None
    read_ahead: int | None = None  # None if it never pauses
    on_news: Callable[[], object] | None = None  # called when it has news, on any thread
    failed_steps: int = 0
    on_trial: bool = False  # since a step failed, it runs alone and without drafting, until it has a token
    process: int = field(default_factory=os.getpid)
    _reported: int = 0  # tokens of the prompt
    _text: str = ""

    def has_news(self) -> bool:
        sequence = self.sequence
        return bool(sequence.unread or sequence.failure or (self.progress and sequence.prefilled > self._reported))

    def report_progress(self) -> bool:
        """Returns whether there is a chunk or a failure to take."""
        sequence = self.sequence
        is_ready = bool(sequence.unread or sequence.failure)
        if self.progress and sequence.prefilled > self._reported:
            self._reported = sequence.prefilled
            self.progress(self._reported, sequence.prompt_length)
        return is_ready

    def take(self) -> Chunk:
        chunk, pieces, _ = self.sequence.take()
        if self.parser:
            chunk = self.parser.read(chunk, pieces)
        if not self.parse_answer:
            return chunk
        self._text += chunk.text
        if chunk.finish_reason != "stop" or not self.sequence.is_whole or (self.parser and self.parser.has_calls):
            return chunk
        return dataclasses.replace(chunk, parsed=self.parse_answer(self.parser.answer if self.parser else self._text))
