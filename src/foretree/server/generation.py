"""The life of one request that generates: admission, its choices, and stopping them if the client leaves."""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import Response
from starlette.types import Scope, Send

from foretree.runtime.request.results import Result, result_of
from foretree.server.admission import Admission, on_own_thread
from foretree.server.choices import Choice
from foretree.server.connected import ConnectedResponse
from foretree.server.errors import ApiError, json_response
from foretree.server.log import note
from foretree.server.replies import Reply, Usage


@dataclass(frozen=True)
class Job:
    start: Callable[[threading.Event], list[Choice]]  # may take seconds; the event cancels it
    reply: Reply
    stream: bool
    choices_per_prompt: int = 1
    prompts: int = 1


class GenerationResponse(ConnectedResponse):
    def __init__(self, job: Job, admission: Admission, context: int) -> None:
        super().__init__(admission, context)
        self._job = job

    async def _answer(self, scope: Scope, send: Send) -> Response:
        self._admission.take(count := self._job.prompts * self._job.choices_per_prompt)
        cancel = threading.Event()
        starting = on_own_thread(functools.partial(self._job.start, cancel))
        try:
            if isinstance(choices := await asyncio.shield(starting), Exception):
                raise choices
            return await self._reply(choices, scope, send)
        finally:
            cancel.set()
            if starting.done():
                self._admission.give_back(count)
            else:  # it counts against the queue for as long as it takes a thread
                starting.add_done_callback(lambda _: self._admission.give_back(count))

    def _failure(self, refusal: ApiError) -> str:
        return self._job.reply.failure(refusal)

    async def _reply(self, choices: list[Choice], scope: Scope, send: Send) -> Response:
        job, reply = self._job, self._job.reply
        if job.stream:
            await self._send_events(send, reply.opening(choices))

        async def read(index: int, choice: Choice) -> Result:
            chunks = []
            async with aclosing(choice.chunks):
                async for chunk in choice.chunks:
                    self._admission.metrics.count(chunk)
                    chunks.append(chunk)
                    if job.stream and (events := reply.progress(index, chunk)):
                        await self._send_events(send, events)
            return result_of(chunks)

        results = await _all([read(index, choice) for index, choice in enumerate(choices)])
        usage = Usage.of(results, job.choices_per_prompt)
        note(scope, prompt_tokens=usage.prompt, cached_tokens=usage.cached, completion_tokens=usage.completion)
        if not job.stream:
            return json_response(reply.whole(choices, results, usage))
        await self._send_events(send, reply.closing(usage), last=True)
        return self


async def _all(work: list[Awaitable[Result]]) -> list[Result]:
    """The first failure ends the rest."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
