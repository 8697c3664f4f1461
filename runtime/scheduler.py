"""Shares one loop among requests, from any number of threads, with no thread of its own.

Whichever caller needs a chunk drives the loop for everyone. A stream that is not being read pauses,
and gives up its lane if another request needs one; should it be read again, its tokens are prefilled anew.
"""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager

from foretree.runtime.errors import ForetreeError
from foretree.runtime.loop import Loop
from foretree.runtime.results import Chunk
from foretree.runtime.sequence import Sequence

READ_AHEAD = 8  # unread chunks at which a stream pauses


class Scheduler:
    def __init__(self, loop: Loop) -> None:
        self._loop: Loop | None = loop
        self._changed = threading.Condition()
        self._driver: int | None = None  # the thread that is inside the loop
        self._claims = 0  # callers of `exclusive` that are waiting for it
        self._requests: list[Sequence] = []  # oldest first
        self._eager: set[Sequence] = set()

    def run(self, sequence: Sequence, may_pause: bool) -> Generator[Chunk, None, None]:
        try:
            with self._changed:
                self._requests.append(sequence)
                if not may_pause:
                    self._eager.add(sequence)
            while True:
                chunk = self._next_chunk(sequence)
                yield chunk
                if chunk.finish_reason:
                    return
        finally:
            # No lock: the garbage collector may close an abandoned stream on any thread, at any moment.
            sequence.failure = sequence.failure or GeneratorExit()

    @contextmanager
    def exclusive(self) -> Iterator[Loop]:
        """The loop between two steps, with no sequence seated."""
        with self._changed:
            self._refuse_reentry()
            self._claims += 1
            try:
                self._changed.wait_for(lambda: self._driver is None)
            finally:
                self._claims -= 1
                self._changed.notify_all()
            with self._driving() as loop:
                for sequence in list(self._requests):
                    sequence.lane = -1
                yield loop

    def close(self) -> None:
        if self._loop is not None:
            with self.exclusive():
                self._loop = None

    def _next_chunk(self, sequence: Sequence) -> Chunk:
        with self._changed:
            self._refuse_reentry()
            while not sequence.chunks:
                if isinstance(sequence.failure, ForetreeError):
                    raise sequence.failure
                if sequence.failure:
                    raise ForetreeError(f"the request was interrupted by {sequence.failure!r}") from sequence.failure
                if self._driver is None and not self._claims:
                    for request in self._requests:
                        request.end_if_cancelled()
                    self._requests = [request for request in self._requests if not request.ended]
                    self._eager.intersection_update(self._requests)
                    requests = list(self._requests)
                    with self._driving() as loop:
                        loop.step(self._seated(loop, requests))
                else:
                    self._changed.wait()
            return sequence.chunks.popleft()

    def _refuse_reentry(self) -> None:
        if self._driver == threading.get_ident():
            raise ForetreeError("a drafter cannot call the model that it is drafting for")

    @contextmanager
    def _driving(self) -> Iterator[Loop]:
        """Entered with the lock, which is free while the block runs."""
        if self._loop is None:
            raise ForetreeError("the model is closed")
        self._driver = threading.get_ident()
        self._changed.release()
        try:
            yield self._loop
        finally:
            self._changed.acquire()
            self._driver = None
            self._changed.notify_all()

    def _seated(self, loop: Loop, requests: list[Sequence]) -> list[Sequence]:
        """Seats the oldest requests that want tokens, and returns those."""
        wanting = [request for request in requests if request in self._eager or len(request.chunks) < READ_AHEAD]
        for sequence in wanting:
            if sequence.lane < 0:
                holders = {request.lane: request for request in requests if request.lane >= 0}
                empty = [lane.index for lane in loop.target.lanes if lane.index not in holders]
                if not (free := empty or [lane for lane, holder in holders.items() if holder not in wanting]):
                    break
                for lane in holders.keys() & free[:1]:
                    holders[lane].lane = -1
                loop.seat(sequence, empty or free[:1])
        return [sequence for sequence in wanting if sequence.lane >= 0]
