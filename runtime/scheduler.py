"""Continuous batching: requests from any number of threads join and leave the loop between its steps.

There is no thread of its own: whichever caller needs a chunk runs steps for everyone. A stream that is not being
read pauses, and may be preempted. A failure ends the request that caused it, and an interrupt the one
whose thread it hit.
"""

import logging
import os
from collections.abc import Callable, Generator
from typing import TypeVar

from foretree.runtime.errors import EngineError, ForetreeError
from foretree.runtime.interrupts import is_interrupt
from foretree.runtime.loop import Loop
from foretree.runtime.request.request import Request
from foretree.runtime.request.results import Chunk
from foretree.runtime.request.turns import Turns

FIRST_READ_AHEAD, MAX_READ_AHEAD = 8, 64  # unread chunks at which a stream pauses
CLOSED = "the model is closed"

T = TypeVar("T")
logger = logging.getLogger("foretree")


class Scheduler:
    def __init__(self, loop: Loop) -> None:
        self._loop: Loop | None = loop
        self._turns = Turns()
        self._requests: dict[Request, None] = {}  # oldest first. Any thread adds; the one whose turn it is removes
        self._cut_off: list[Request] = []  # those of a step that has not ended

    def run(self, request: Request) -> list[Chunk]:
        chunks = list[Chunk]()
        try:
            self.submit(request)
            if request.progress:
                self._work_until_chunk(request)
            self.work_until_ended(request)
            while not (chunks and chunks[-1].finish_reason):
                chunks.append(request.take())
        except BaseException:
            self.abandon(request)
            raise
        return chunks

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        request.read_ahead = FIRST_READ_AHEAD
        try:
            self.submit(request)
            while True:
                self._work_until_chunk(request)
                yield (chunk := request.take())
                if chunk.finish_reason:
                    return
        finally:
            self.abandon(request)

    def submit(self, request: Request) -> None:
        request.process = os.getpid()
        self._requests[request] = None

    def work_until_ended(self, request: Request) -> None:
        self._turns.work_until(lambda: request not in self._requests, self._step)

    def abandon(self, request: Request) -> None:
        """Its reader has left. This never waits."""
        request.sequence.abandoned = True
        if request in self._requests:
            self._turns.work_if_free(self._retire)

    def between_steps(self, work: Callable[[], T]) -> T:
        """Calls `work` with no step running."""
        results: list[T] = []

        def call() -> None:
            self._retire()
            if self._loop is None:
                raise ForetreeError(CLOSED)
            results.append(work())

        self._turns.work_until(lambda: results, call, urgent=True)
        return results[0]

    def close(self, release: Callable[[], object]) -> None:
        """Fails the requests that are left, and calls `release`. Any number of threads may do so at once."""

        def close() -> None:
            self._retire()
            for request in list(self._requests):
                request.sequence.failure = ForetreeError(CLOSED)
            self._retire()
            release()
            self._loop = None

        self._turns.work_until(lambda: self._loop is None, close, urgent=True)

    def _work_until_chunk(self, request: Request) -> None:
        while True:
            self._turns.work_until(request.has_news, self._step)
            if request.report_progress():
                return

    def _step(self) -> None:
        if self._retire() or not (loop := self._loop):  # the caller's own may be among those that ended
            return
        self._cut_off = batch = self._batch(len(loop.kv_cache.sequences))
        rounds = sum(request.sequence.stats.rounds for request in batch)
        try:
            for request in batch:
                loop.planner.start(request.sequence, request.drafters, request.standby)
            on_trial = any(request.on_trial for request in batch)
            loop.step([request.sequence for request in batch], drafting=not on_trial)
        except BaseException as error:
            if is_interrupt(error):
                raise
            self._find_fault(loop, batch, error)
        else:
            self._cut_off = []
            if on_trial and batch[0].sequence.stats.rounds > rounds:
                batch[0].on_trial = False
        self._retire()

    def _batch(self, size: int) -> list[Request]:
        """The oldest requests that want tokens. Those that have a cache keep it."""
        wanting = [
            request
            for request in list(self._requests)
            if not request.sequence.ended
            and (request.read_ahead is None or request.sequence.unread < request.read_ahead)
        ]
        if on_trial := [request for request in wanting if request.on_trial]:
            return on_trial[:1]
        batch = sorted(wanting, key=lambda request: not request.sequence.has_cache)[:size]
        for request in batch:
            if request.read_ahead and request.sequence.stats.rounds and not request.sequence.has_cache:
                # It was preempted. Streams that are read in turn get longer turns, and so are swapped less often.
                request.read_ahead = min(2 * request.read_ahead, MAX_READ_AHEAD)
        return batch

    def _find_fault(self, loop: Loop, batch: list[Request], error: BaseException) -> None:
        """A request fails only if plain decoding of it alone does. Its neighbours and its guesses prove nothing."""
        loop.kv_cache.scrub()
        for request in batch:
            if request.on_trial:
                logger.error("a request failed: %r", error, exc_info=None if isinstance(error, EngineError) else error)
                request.sequence.failure = _as_engine_error(error)
            else:
                logger.info("a step failed, so its requests are tried alone: %r", error)
                request.on_trial, request.failed_steps = True, request.failed_steps + 1
                if request.failed_steps > 1:  # or every other round might fail
                    loop.planner.stop_drafting(request.sequence)

    def _retire(self) -> bool:
        """Rolls back a step that was cut off, lets ended requests go, and tells readers. Returns whether any went."""
        for request in self._cut_off:
            request.sequence.roll_back()
        self._cut_off = []
        retired = False
        for request in list(self._requests):
            sequence = request.sequence
            if self._loop is None and not sequence.ended:
                sequence.failure = ForetreeError(CLOSED)
            if request.read_ahead is None and request.process != os.getpid():  # its reader is in the parent
                sequence.abandoned, request.on_news = True, None
            self._cut_off = [request]
            sequence.end_if_cancelled()
            self._cut_off = []
            if sequence.ended and self._loop:
                self._loop.planner.finish(sequence)
            if request.on_news and request.has_news():
                request.on_news()
            if sequence.ended:
                del self._requests[request]
                retired = True
        return retired


def _as_engine_error(error: BaseException) -> EngineError:
    if isinstance(error, EngineError):
        return error
    failure = EngineError(f"the request failed inside Foretree: {error!r}")
    failure.__cause__ = error
    return failure
