"""Subtitles, as FFmpeg reads them back."""

import io
import random

import av
import pytest

from foretree.runtime.speech.subtitles import as_srt, as_vtt

AS_SEEN = str.maketrans("｛｝", "{}", "\u2060")
PIECES = [
    "-->",
    "<i>",
    "</b>",
    "<",
    ">",
    "&",
    "&amp;",
    "\n\n",
    "\r",
    " ",
    "1",
    "00:00:01,000 --> 00:00:02,000",
    "é",
    "日",
]


def read_back(document, kind):
    with av.open(io.BytesIO(document.encode()), format=kind) as container:
        return [
            (packet.pts, packet.pts + packet.duration, subtitle.dialogue.decode().translate(AS_SEEN))
            for packet in container.demux()
            if packet.size
            for subtitle in packet.decode()
        ]


def test_the_layout():
    cues = [(0, 1.9996, " Hello."), (2, 3, " \n"), (36061.02, 36061.02, " a < b & c")]
    assert (
        as_srt(cues)
        == "1\n00:00:00,000 --> 00:00:02,000\nHello.\n\n2\n10:01:01,020 --> 10:01:01,021\na <\u2060 b & c\n\n"
    )
    assert as_vtt(cues[2:]) == "WEBVTT\n\n10:01:01.020 --> 10:01:01.021\na &lt; b &amp; c\n\n"
    assert (as_srt([]), as_vtt([])) == ("", "WEBVTT\n\n")


@pytest.mark.parametrize(
    ("write", "kind", "more"), [(as_srt, "srt", [r"{\an8}", r"\N", "{y:i}"]), (as_vtt, "webvtt", [])]
)
def test_text_stays_text(write, kind, more):
    generator = random.Random(0)
    texts = ["a" + "".join(generator.choices(PIECES + more, k=generator.randrange(6))) for _ in range(200)]
    texts += [piece for piece in PIECES + more if piece.strip()]
    cues = [(2 * at, 2 * at + 1.5, text) for at, text in enumerate(texts)]
    assert read_back(write(cues), kind) == [
        (1000 * start, 1000 * end, " ".join(text.split())) for start, end, text in cues
    ]
