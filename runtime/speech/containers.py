"""Decodes the sound of a file with FFmpeg, by way of PyAV."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from typing import IO

import av
import numpy as np
from av.container import InputContainer

from foretree.runtime.bundle.speech import SAMPLE_RATE
from foretree.runtime.errors import ForetreeError
from foretree.runtime.speech.spectrogram import Samples

# Playlists and the like name other files and addresses. None of these formats does, and no protocol could open one.
FORMATS = "aac,ac3,aiff,amr,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
CONFINED = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
RATES, MAX_CHANNELS = range(1000, 768001), 64
SLACK_SECONDS = 0.25  # that a whole file may lack: codecs pad, and tags pass for damaged packets
VIDEO_SLACK_SECONDS = 2  # where only the whole film's length is stated, and its last picture may stay a while
UNKNOWN_SIZE = 0x7FFF0000  # a WAV that was written to a pipe states this size or more
SLACK_BYTES = 64  # writers disagree on whether its size counts the header
OGG_PAGE, MAX_OGG_PAGE = b"OggS\0", 65307

logger = logging.getLogger("foretree")


def decode(file: IO[bytes], name: str, block: int) -> Iterator[Samples]:
    """Mono at 16 kHz, about `block` samples at a time."""
    _require_whole(file, name)
    try:
        container = av.open(file, "r", container_options=CONFINED, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:  # the last two if it seeks where a damaged header points
        raise ForetreeError(
            f"{name} is cut short, damaged, or in no known format of sound (such as WAV, MP3, FLAC, M4A, Ogg or WebM)"
        ) from error
    with container:
        if not isinstance(stream := container.streams.best("audio"), av.AudioStream):
            raise ForetreeError(f"{name} has no sound")
        if stream.codec_context is None:
            raise ForetreeError(f"the sound of {name} is in a codec that FFmpeg cannot decode")
        # Subtitles are timed by the film, whose sound may start later.
        if (delay := _seconds(stream.start_time, stream) - (container.start_time or 0) / av.time_base) > SLACK_SECONDS:
            silence = round(delay * SAMPLE_RATE)
            yield from (np.zeros(min(block, silence - at), np.float32) for at in range(0, silence, block))
        try:
            # Recordings that were joined may differ in their rate or their channels.
            for (rate, channels, _), frames in itertools.groupby(_frames(container, stream, name), _form_of):
                if rate not in RATES or channels > MAX_CHANNELS:
                    raise ForetreeError(
                        f"{name} has {channels} channels at {rate} Hz, and the limits are {MAX_CHANNELS} channels "
                        f"and {RATES[0]} to {RATES[-1]} Hz"
                    )
                yield from _mono(_joined(frames, block * rate // SAMPLE_RATE // channels), channels)
        except (av.FFmpegError, ValueError) as error:
            raise ForetreeError(f"{name} is cut short or damaged: {getattr(error, 'strerror', error)}") from error


def _require_whole(file: IO[bytes], name: str) -> None:
    """FFmpeg takes the length of a WAV or an Ogg from what is there, and so cannot tell that one was cut."""
    head, size = file.read(12), file.seek(0, os.SEEK_END)
    file.seek(max(0, size - MAX_OGG_PAGE))
    tail = file.read()
    file.seek(0)
    if not head:
        raise ForetreeError(f"{name} is empty")
    stated = int.from_bytes(head[4:8], "little")
    if (head[:4], head[8:]) == (b"RIFF", b"WAVE") and size + SLACK_BYTES < stated < UNKNOWN_SIZE:
        raise ForetreeError(f"{name} is cut short: it has {size} of its {stated + 8} bytes")
    if head.startswith(OGG_PAGE) and (start := tail.rfind(OGG_PAGE)) >= 0:
        page = tail[start:]  # 26 bytes, the count of its pieces, their sizes, and the pieces
        if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
            raise ForetreeError(f"{name} is cut short: its last page is not whole")


def _frames(container: InputContainer, stream: av.AudioStream, name: str) -> Iterator[av.AudioFrame]:
    length, measured, slack = _stated_length(container, stream)
    reached = lost = 0.0
    for packet in container.demux(measured):
        if packet.pts is not None:
            reached = max(reached, _seconds(packet.pts + (packet.duration or 0), packet.stream))
        if packet.stream is stream:
            try:
                yield from stream.decode(packet)
            except av.FFmpegError as error:
                if (lost := lost + (_seconds(packet.duration, stream) or SLACK_SECONDS / 8)) > SLACK_SECONDS:
                    raise ForetreeError(f"{name} is damaged, at about {reached:.1f} seconds") from error
    if reached + slack < length:
        raise ForetreeError(f"{name} is cut short: it has {reached:.1f} of its {length:.1f} seconds")
    if lost:
        logger.warning("%s has %.2f seconds that cannot be decoded, and they are left out", name, lost)


def _stated_length(container: InputContainer, stream: av.AudioStream) -> tuple[float, list[av.stream.Stream], float]:
    """The seconds that its header states, or 0; the streams that it speaks of; and by how much it may be off."""
    kind = container.format.name.partition(",")[0]
    if kind == "matroska":
        slack = VIDEO_SLACK_SECONDS if len(container.streams) > 1 else SLACK_SECONDS
        return (container.duration or 0) / av.time_base, list(container.streams), slack
    # An MP3's length is a guess from its bit rate, unless it has the header that also gives its encoder's delay.
    is_stated = kind in ("aiff", "flac", "mov", "wv") or (kind == "mp3" and stream.start_time)
    return _seconds(stream.duration, stream) if is_stated else 0.0, [stream], SLACK_SECONDS


def _seconds(ticks: int | None, stream: av.stream.Stream) -> float:
    return (ticks or 0) * float(stream.time_base or 0)


def _form_of(frame: av.AudioFrame) -> tuple[int, int, tuple[str, str]]:
    layout = frame.layout
    return frame.sample_rate, layout.nb_channels, (layout.name, frame.format.name)


def _joined(frames: Iterable[av.AudioFrame], samples: int) -> Iterator[av.AudioFrame]:
    """A codec's frames last some 20 ms. One at a time, calling the resampler would cost more than its work."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # or it would refuse a gap
        queue.write(frame)
        while joined := queue.read(samples):
            yield joined
    if rest := queue.read():
        yield rest


def _mono(frames: Iterable[av.AudioFrame], channels: int) -> Iterator[Samples]:
    """The mean of the channels. FFmpeg's own mix of floats is louder, and needs to know which channel is which."""
    resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
    for frame in itertools.chain(frames, [None]):
        for resampled in resampler.resample(frame):
            yield np.einsum("tc->t", resampled.to_ndarray().reshape(-1, channels)) / np.float32(channels)
