"""Bounds the work that the server has taken on, and keeps slow work off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from foretree.server.errors import ApiError
from foretree.server.metrics import Metrics

T = TypeVar("T")


@dataclass
class Admission:
    capacity: int  # sequences, running and waiting
    metrics: Metrics
    held: int = 0

    def take(self, count: int) -> None:
        if count > self.capacity:
            raise ApiError(400, f"the request asks for {count} choices, and this server takes {self.capacity}", "n")
        if self.held + count > self.capacity:
            raise ApiError(503, "the queue is full: try again shortly", code="queue_full")
        self.give_back(-count)

    def give_back(self, count: int) -> None:
        self.held -= count
        self.metrics.in_flight.set(self.held)


def on_own_thread(work: Callable[[], T]) -> asyncio.Future[T | Exception]:
    """Tokenizing and compiling can take seconds. In a pool, a few such requests would hold up all others."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T | Exception] = loop.create_future()

    def run() -> None:
        outcome: T | Exception
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # the server has shut down
            loop.call_soon_threadsafe(future.set_result, outcome)

    try:
        threading.Thread(target=run, name="foretree-start", daemon=True).start()
    except RuntimeError as error:  # the system has no thread left
        future.set_result(error)
    return future
