"""Streams for asyncio. One background thread runs the loop for all of a model's."""

import asyncio
import math
import os
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

from foretree.runtime.request.request import Request
from foretree.runtime.request.results import Chunk
from foretree.runtime.scheduler import Scheduler

# Waking the reader, and a client behind it, takes a core from the kernels. So quick rounds are handed over together.
WAKE_SECONDS = 0.03


class AsyncStreams:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._threads: dict[int, ThreadPoolExecutor] = {}  # by process, since a forked child has none of ours

    async def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        loop, news, sequence = asyncio.get_running_loop(), asyncio.Event(), request.sequence

        told = -math.inf

        def tell() -> None:
            nonlocal told
            if sequence.stats.rounds > 1 and not sequence.ended and time.monotonic() < told + WAKE_SECONDS:
                return
            told = time.monotonic()
            try:
                loop.call_soon_threadsafe(news.set)
            except RuntimeError:  # the event loop has closed
                sequence.abandoned = True

        def work() -> None:
            try:
                self._scheduler.work_until_ended(request)
            except BaseException as error:
                sequence.failure = error
                tell()

        request.on_news = tell
        try:
            self._scheduler.submit(request)
            self._threads.setdefault(os.getpid(), ThreadPoolExecutor(1, "foretree-stream")).submit(work)
            while True:
                while not request.report_progress():
                    await news.wait()
                    news.clear()
                yield (chunk := request.take())
                if chunk.finish_reason:
                    return
        finally:
            sequence.abandoned = True
