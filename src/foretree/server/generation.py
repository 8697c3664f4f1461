"""The life of one request that generates: admission, its choices, and stopping them if the client leaves."""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import Response
from starlette.types import Receive, Scope, Send

from foretree.runtime.request.results import Result, result_of
from foretree.server.admission import Admission, on_own_thread
from foretree.server.choices import Choice
from foretree.server.errors import json_response, refusal_of
from foretree.server.log import note
from foretree.server.replies import Reply, Usage

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@dataclass(frozen=True)
class Job:
    start: Callable[[threading.Event], list[Choice]]  # may take seconds; the event cancels it
    reply: Reply
    stream: bool
    choices_per_prompt: int = 1
    prompts: int = 1


class GenerationResponse(Response):
    def __init__(self, job: Job, admission: Admission, context: int) -> None:
        super().__init__()
        self._job, self._admission, self._context = job, admission, context
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._while_connected(scope, receive, send)
            status = 499 if response is None else 200
        except (Exception, asyncio.CancelledError) as error:
            refusal = refusal_of(error, self._context)
            status, response = refusal.status, refusal.response()
            note(scope, code=refusal.code)
            if self._streaming:
                await _send_events(send, self._job.reply.failure(refusal), last=True)
        note(scope, status=status)
        self._admission.metrics.requests.labels(status).inc()
        if response and not self._streaming:
            await response(scope, receive, send)

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> Response | None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._admission.take(count := self._job.prompts * self._job.choices_per_prompt)
        cancel = threading.Event()
        starting = on_own_thread(functools.partial(self._job.start, cancel))
        answer, left = asyncio.create_task(self._answer(starting, scope, send)), asyncio.create_task(departure())
        try:
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        finally:
            cancel.set()
            answer.cancel()
            left.cancel()
            if starting.done():
                self._admission.give_back(count)
            else:  # it counts against the queue for as long as it takes a thread
                starting.add_done_callback(lambda _: self._admission.give_back(count))

    async def _answer(self, starting: asyncio.Future[list[Choice] | Exception], scope: Scope, send: Send) -> Response:
        if isinstance(choices := await asyncio.shield(starting), Exception):
            raise choices
        job, reply = self._job, self._job.reply
        if job.stream:
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            self._streaming = True
            await _send_events(send, reply.opening(choices))

        async def read(index: int, choice: Choice) -> Result:
            chunks = []
            async with aclosing(choice.chunks):
                async for chunk in choice.chunks:
                    self._admission.metrics.count(chunk)
                    chunks.append(chunk)
                    if job.stream and (events := reply.progress(index, chunk)):
                        await _send_events(send, events)
            return result_of(chunks)

        results = await _all([read(index, choice) for index, choice in enumerate(choices)])
        usage = Usage.of(results, job.choices_per_prompt)
        note(scope, prompt_tokens=usage.prompt, cached_tokens=usage.cached, completion_tokens=usage.completion)
        if not job.stream:
            return json_response(reply.whole(choices, results, usage))
        await _send_events(send, reply.closing(usage), last=True)
        return self


async def _all(work: list[Awaitable[Result]]) -> list[Result]:
    """The first failure ends the rest."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _send_events(send: Send, events: str, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": events.encode(), "more_body": not last})
