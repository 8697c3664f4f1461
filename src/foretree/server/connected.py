"""A response that takes a while: it stops when its client leaves, and its outcome is logged and counted."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from foretree.server.admission import Admission
from foretree.server.errors import ApiError, refusal_of
from foretree.server.log import note

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class ConnectedResponse(Response, ABC):
    def __init__(self, admission: Admission, context: int) -> None:
        super().__init__()
        self._admission, self._context = admission, context
        self._streaming = False

    @abstractmethod
    def _answer(self, scope: Scope, send: Send) -> Coroutine[Any, Any, Response]:
        """It is cancelled if the client leaves. After a stream, what it returns is not sent."""

    @abstractmethod
    def _failure(self, refusal: ApiError) -> str:
        """The events that end a stream which has failed."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answer, left = asyncio.create_task(self._answer(scope, send)), asyncio.create_task(departure())
        try:
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            status, response = (200, answer.result()) if answer.done() else (499, None)
        except (Exception, asyncio.CancelledError) as error:
            refusal = refusal_of(error, self._context)
            status, response = refusal.status, refusal.response()
            note(scope, code=refusal.code)
            if self._streaming:
                answer.cancel()
                await self._send_events(send, self._failure(refusal), last=True)
        finally:
            answer.cancel()
            left.cancel()
        note(scope, status=status)
        self._admission.metrics.requests.labels(status).inc()
        if response and not self._streaming:
            await response(scope, receive, send)

    async def _send_events(self, send: Send, events: str, last: bool = False) -> None:
        """The first call begins the stream."""
        if not self._streaming:
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            self._streaming = True
        await send({"type": "http.response.body", "body": events.encode(), "more_body": not last})
