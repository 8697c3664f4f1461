"""The life of one upload: admission, waiting its turn, and transcribing it on a thread of its own."""

import asyncio
import functools
import threading
from contextlib import closing, suppress
from dataclasses import dataclass

from fastapi import Response
from starlette.types import Scope, Send

from foretree.runtime.model import Model
from foretree.runtime.request.results import Chunk
from foretree.runtime.speech.transcript import Segment, Transcript
from foretree.server.admission import Admission, on_own_thread
from foretree.server.audio.replies import Deltas, event, whole_reply
from foretree.server.audio.request import AudioRequest
from foretree.server.connected import ConnectedResponse
from foretree.server.errors import ApiError
from foretree.server.log import note


@dataclass(frozen=True)
class AudioService:
    model: Model
    admission: Admission
    max_seconds: float
    turns: asyncio.Semaphore  # a recording takes far more room decoded, so those that wait stay as they came


class TranscriptResponse(ConnectedResponse):
    def __init__(self, service: AudioService, request: AudioRequest, task: str) -> None:
        super().__init__(service.admission, service.model.context)
        self._service, self._request, self._task = service, request, task
        self._deltas = Deltas()

    async def _answer(self, scope: Scope, send: Send) -> Response:
        with closing(self._request.file.file):
            self._admission.take(1)
            try:
                async with self._service.turns:
                    transcript = await self._transcribe(send)
            finally:
                self._admission.give_back(1)
        stats, tokens = transcript.stats, [token for segment in transcript.segments for token in segment.tokens]
        self._admission.metrics.count(Chunk(transcript.text, tokens, None, transcript.finish_reason, stats))
        note(scope, audio_seconds=round(transcript.duration), completion_tokens=len(tokens))
        if not self._request.stream:
            return whole_reply(transcript, self._request, self._task)
        await self._send_events(send, self._deltas.closing(), last=True)
        return self

    def _failure(self, refusal: ApiError) -> str:
        return event(refusal.body)

    async def _transcribe(self, send: Send) -> Transcript:
        """A stream begins with its first text, so a bad file or option still gets a status of its own."""
        loop, cancel, segments = asyncio.get_running_loop(), threading.Event(), asyncio.Queue[Segment | None]()

        def tell(segment: Segment) -> None:
            with suppress(RuntimeError):  # the server has shut down
                loop.call_soon_threadsafe(segments.put_nowait, segment)

        options = self._request.options()
        options.update(task=self._task, max_seconds=self._service.max_seconds)
        options.update(cancel=cancel, on_segment=tell if self._request.stream else None)
        running = on_own_thread(functools.partial(self._service.model.transcribe, self._request.file.file, **options))
        running.add_done_callback(lambda _: segments.put_nowait(None))
        try:
            while segment := await segments.get():
                await self._send_events(send, self._deltas.after(segment))
        finally:
            cancel.set()
            await asyncio.wait([running])  # it keeps its place for as long as it takes a thread
        if isinstance(outcome := running.result(), Exception):
            raise outcome
        return outcome
