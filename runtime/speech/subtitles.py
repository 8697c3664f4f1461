"""Writes timed text as SubRip or WebVTT. Whatever the text holds, a player shows it as text."""

import html
import re
from collections.abc import Iterable, Iterator

Cue = tuple[float, float, str]  # its start and its end in seconds, and its text

CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")  # a blank line would end the cue
SUBRIP_MARKUP = re.compile(r"(?<=--)(?=>)|(?<=<)(?=\s*[/a-zA-Z])|(?<=\\)(?=[nNh])")
WIDE_BRACES = str.maketrans("{}", "｛｝")  # players hide whatever is between plain ones


def as_srt(cues: Iterable[Cue]) -> str:
    """SubRip has no escapes, so an invisible character breaks up what would pass for a timing or a tag."""
    return "".join(
        f"{number}\n{timing}\n{SUBRIP_MARKUP.sub(chr(0x2060), text).translate(WIDE_BRACES)}\n\n"
        for number, (timing, text) in enumerate(_lines(cues, ","), 1)
    )


def as_vtt(cues: Iterable[Cue]) -> str:
    body = "".join(f"{timing}\n{html.escape(text, quote=False)}\n\n" for timing, text in _lines(cues, "."))
    return f"WEBVTT\n\n{body}"


def _lines(cues: Iterable[Cue], point: str) -> Iterator[tuple[str, str]]:
    for start, end, text in cues:
        if line := CONTROLS.sub(" ", text).strip():
            first = round(1000 * start)
            last = max(round(1000 * end), first + 1)  # both formats ask that a cue ends after it starts
            yield f"{_clock(first, point)} --> {_clock(last, point)}", line


def _clock(milliseconds: int, point: str) -> str:
    seconds = milliseconds // 1000
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds % 1000:03}"
