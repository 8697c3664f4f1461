"""A transcript in each of OpenAI's formats."""

import json
import math
import zlib

from fastapi import Response
from fastapi.responses import PlainTextResponse

from foretree.runtime.speech.transcript import Segment, Transcript
from foretree.runtime.speech.transcription import FRAME_RATE
from foretree.server.audio.request import AudioRequest
from foretree.server.bodies import Json
from foretree.server.errors import json_response


def whole_reply(transcript: Transcript, request: AudioRequest, task: str) -> Response:
    body: Json = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
    match request.response_format:
        case "text":
            return PlainTextResponse(transcript.text + "\n")
        case "srt":
            return PlainTextResponse(transcript.srt)
        case "vtt":
            return PlainTextResponse(transcript.vtt, media_type="text/vtt")
        case "verbose_json":
            segments = [_segment(*numbered, request.temperature) for numbered in enumerate(transcript.segments)]
            body |= {"task": task, "language": transcript.language, "duration": transcript.duration}
            body |= {"segments": segments}
    return json_response(body)


def event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


class Deltas:
    """A stream's events. Their pieces add up to the transcript's text, which has no space at either end."""

    def __init__(self) -> None:
        self._text, self._sent = "", 0

    def after(self, segment: Segment) -> str:
        self._text += segment.text
        delta = self._text.strip()[self._sent :]
        self._sent += len(delta)
        return event({"type": "transcript.text.delta", "delta": delta}) if delta else ""

    def closing(self) -> str:
        return event({"type": "transcript.text.done", "text": self._text.strip()}) + "data: [DONE]\n\n"


def _segment(index: int, segment: Segment, temperature: float) -> Json:
    text = segment.text.encode()
    return {
        "id": index,
        "seek": round(segment.window_start * FRAME_RATE),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.tokens,
        "temperature": temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": len(text) / len(zlib.compress(text)),
        "no_speech_prob": segment.no_speech_prob,
    }
