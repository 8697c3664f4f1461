"""The life of one request that generates: admission, its choices, and stopping them if the client leaves."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import Response
from starlette.types import Receive, Scope, Send

from foretree.runtime.errors import ForetreeError
from foretree.server.choices import Choice, Piece
from foretree.server.errors import ApiError, json_response
from foretree.server.metrics import Metrics
from foretree.server.replies import CompletionReply, usage_of
from foretree.server.requests import Generation

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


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


class Exchange(Response):
    def __init__(
        self,
        request: Generation,
        count: int,
        start: Callable[[], list[Choice]],
        reply: CompletionReply,
        admission: Admission,
    ) -> None:
        super().__init__()
        self._request, self._count, self._start, self._reply, self._admission = request, count, start, reply, admission
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 499
        try:
            response = await self._while_connected(receive, send)
            status = 499 if response is None else 200
        except (ApiError, ForetreeError, asyncio.CancelledError) as error:
            refusal = _refusal(error)
            status, response = refusal.status, refusal.response()
            if self._streaming:
                await _send_event(send, json.dumps(refusal.body), last=True)
        finally:
            self._admission.metrics.requests.labels(status).inc()
        if response and not self._streaming:
            await response(scope, receive, send)

    async def _while_connected(self, receive: Receive, send: Send) -> Response | None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._admission.take(self._count)
        answer, left = asyncio.create_task(self._answer(send)), asyncio.create_task(departure())
        try:
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        finally:
            answer.cancel()
            left.cancel()
            self._admission.give_back(self._count)

    async def _answer(self, send: Send) -> Response:
        choices = await asyncio.to_thread(self._start)  # tokenizing and compiling a grammar can take a while
        request, reply, wholes = self._request, self._reply, [Piece() for _ in choices]
        if request.stream:
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            self._streaming = True
            for index in range(len(choices)):  # clients expect the choices to open in order
                await _send_event(send, json.dumps(reply.event(index, Piece())))

        async def read(index: int) -> None:
            async with aclosing(choices[index]) as pieces:
                async for piece in pieces:
                    self._admission.metrics.count(piece)
                    wholes[index].extend(piece)
                    if request.stream and (piece.text or piece.logprobs or piece.finish_reason):
                        await _send_event(send, json.dumps(reply.event(index, piece)))

        await _all(list(map(read, range(len(choices)))))
        usage = usage_of(wholes, request.n)
        if not request.stream:
            return json_response(reply.whole(wholes, usage))
        if request.stream_options.include_usage:
            await _send_event(send, json.dumps(reply.usage_event(usage)))
        await _send_event(send, "[DONE]", last=True)
        return self


def _refusal(error: BaseException) -> ApiError:
    if isinstance(error, ForetreeError):
        return ApiError(400, error, code="context_length_exceeded" if "more than the context" in str(error) else None)
    return error if isinstance(error, ApiError) else ApiError(503, "the server is shutting down")


async def _all(work: list[Awaitable[None]]) -> None:
    """The first failure ends the rest."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _send_event(send: Send, data: str, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not last})
