"""A stream for asyncio."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator

from foretree.runtime.results import Chunk


async def relay(chunks: Iterator[Chunk], abandon: Callable[[], object]) -> AsyncGenerator[Chunk, None]:
    """Reads the chunks on a thread of their own: in a shared pool, waiting requests would starve running ones."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[Chunk | BaseException]()

    def send(item: Chunk | BaseException) -> None:
        try:
            loop.call_soon_threadsafe(queue.put_nowait, item)
        except RuntimeError:  # the event loop has closed
            abandon()

    def read() -> None:
        try:
            for chunk in chunks:
                send(chunk)
        except BaseException as error:
            send(error)

    threading.Thread(target=read, name="foretree-stream").start()
    try:
        while True:
            if isinstance(item := await queue.get(), BaseException):
                raise item
            yield item
            if item.finish_reason:
                return
    finally:
        abandon()
