"""The request log. It holds only numbers and the server's own words, so it can neither leak a text nor be forged."""

import logging
import os
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

NOTES = "foretree.notes"  # a key of the ASGI scope
MAX_WAITING_LINES = 4096
FLUSH_SECONDS = 1

logger = logging.getLogger("foretree.requests")


def note(scope: Scope, **fields: int | str | None) -> None:
    """Adds to the request's line. Never pass it what a client wrote."""
    scope[NOTES].update(fields)


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, notes = time.perf_counter(), scope.setdefault(NOTES, {})

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                notes["status"] = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
            route = getattr(scope.get("route"), "path_format", "-")  # the pattern: the path itself is the client's
            status = notes.pop("status", 500)
            fields = "".join(f" {name}={value}" for name, value in notes.items() if value is not None)
            logger.info("%s %s %d%s seconds=%.3f", method, route, status, fields, time.perf_counter() - start)


class _Backlog(logging.Handler):
    """Writes on a thread of its own, and drops lines rather than wait for a pipe that nobody reads."""

    def __init__(self) -> None:
        super().__init__()
        self._lines, self._dropped = queue.SimpleQueue[str | None](), 0
        self._writer = threading.Thread(target=self._write, name="foretree-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        gap = f"[{self._dropped} lines were dropped, since nothing read them]\n" if self._dropped else ""
        self._lines.put(f"{gap}{self.format(record)}\n")
        self._dropped = 0

    def finish(self) -> None:
        self._lines.put(None)
        self._writer.join(FLUSH_SECONDS)

    def _write(self) -> None:
        """Not through sys.stderr, whose lock a stuck thread would hold when Python exits."""
        while line := self._lines.get():
            data = line.encode(errors="replace")
            with suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


@contextmanager
def logging_to_stderr(requests: bool) -> Iterator[None]:
    """Takes every logger and warning, since once the pipe is full any other write to it would hang the server."""
    handler, root, ours = _Backlog(), logging.getLogger(), logging.getLogger("foretree")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    earlier, ours.handlers = ours.handlers, []
    root.addHandler(handler)
    logger.setLevel(logging.INFO if requests else logging.WARNING)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        root.removeHandler(handler)
        ours.handlers = earlier
        handler.finish()
