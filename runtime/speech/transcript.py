"""What `transcribe` returns."""

from dataclasses import dataclass

from foretree.runtime.request.results import FinishReason, Stats
from foretree.runtime.speech.subtitles import as_srt, as_vtt


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    end: float
    text: str  # with the space that parts it from the one before
    tokens: list[int]  # with its timestamps
    window_start: float  # of the window that it was heard in
    avg_logprob: float | None = None  # of its tokens
    no_speech_prob: float | None = None  # of its window


@dataclass(frozen=True)
class Transcript:
    segments: list[Segment]
    language: str | None  # None if it was cancelled before that was detected
    duration: float  # seconds
    finish_reason: FinishReason
    stats: Stats  # summed over the windows

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def srt(self) -> str:
        return as_srt((segment.start, segment.end, segment.text) for segment in self.segments)

    @property
    def vtt(self) -> str:
        return as_vtt((segment.start, segment.end, segment.text) for segment in self.segments)
