"""The life of one request that generates: admission, its choices, and stopping them if the client leaves."""

import asyncio
import functools
import json
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from foretree.runtime.errors import ContextLengthError, EngineError, ForetreeError
from foretree.server.choices import Choice, Delta
from foretree.server.errors import ApiError, json_response, server_fault
from foretree.server.metrics import Metrics
from foretree.server.replies import CompletionReply, usage_of
from foretree.server.requests import Generation

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

T = TypeVar("T")
logger = logging.getLogger("foretree")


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


class GenerationResponse(Response):
    def __init__(
        self,
        request: Generation,
        count: int,
        start: Callable[[threading.Event], list[Choice]],
        reply: CompletionReply,
        admission: Admission,
    ) -> None:
        super().__init__()
        self._request, self._count, self._start, self._reply, self._admission = request, count, start, reply, admission
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._while_connected(receive, send)
            status = 499 if response is None else 200
        except (Exception, asyncio.CancelledError) as error:
            refusal = _refusal(error)
            status, response = refusal.status, refusal.response()
            if self._streaming:
                await _send_event(send, json.dumps(refusal.body), last=True)
        self._admission.metrics.requests.labels(status).inc()
        if response and not self._streaming:
            await response(scope, receive, send)

    async def _while_connected(self, receive: Receive, send: Send) -> Response | None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._admission.take(self._count)
        cancel = threading.Event()
        starting = _on_own_thread(functools.partial(self._start, cancel))
        answer, left = asyncio.create_task(self._answer(starting, send)), asyncio.create_task(departure())
        try:
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        finally:
            cancel.set()
            answer.cancel()
            left.cancel()
            if starting.done():
                self._admission.give_back(self._count)
            else:  # it counts against the queue for as long as it takes a thread
                starting.add_done_callback(lambda _: self._admission.give_back(self._count))

    async def _answer(self, starting: asyncio.Future[list[Choice] | Exception], send: Send) -> Response:
        if isinstance(choices := await asyncio.shield(starting), Exception):
            raise choices
        request, reply, wholes = self._request, self._reply, [Delta() for _ in choices]
        if request.stream:
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            self._streaming = True
            for index in range(len(choices)):  # clients expect the choices to open in order
                await _send_event(send, json.dumps(reply.event(index, Delta())))

        async def read(index: int) -> None:
            async with aclosing(choices[index]) as deltas:
                async for delta in deltas:
                    self._admission.metrics.count(delta)
                    wholes[index].extend(delta)
                    if request.stream and (delta.text or delta.logprobs or delta.finish_reason):
                        await _send_event(send, json.dumps(reply.event(index, delta)))

        await _all(list(map(read, range(len(choices)))))
        usage = usage_of(wholes, request.n)
        if not request.stream:
            return json_response(reply.whole(wholes, usage))
        if request.stream_options.include_usage:
            await _send_event(send, json.dumps(reply.usage_event(usage)))
        await _send_event(send, "[DONE]", last=True)
        return self


def _refusal(error: BaseException) -> ApiError:
    """A 4xx tells the client not to try again, so it is only for what the client caused."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return ApiError(503, "the server is shutting down")
    if isinstance(error, EngineError):  # the runtime has logged it
        return ApiError(500, error)
    if isinstance(error, ForetreeError):
        return ApiError(400, error, code="context_length_exceeded" if isinstance(error, ContextLengthError) else None)
    logger.error("a request failed", exc_info=error)
    return server_fault()


def _on_own_thread(work: Callable[[], T]) -> asyncio.Future[T | Exception]:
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
