"""What an answer looks like in a terminal. Output that is piped gets none of this."""

import os
import sys
import time

from foretree.runtime.request.results import Chunk

NOTICEABLE_SECONDS = 1.0
DIM, UNDIM = "\033[2m", "\033[22m"
# A terminal would obey control characters, so a model's are shown as their pictures.
HARMLESS = {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"}
HARMLESS |= dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}") | {ord("\r"): ""}


def note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr)


def is_terminal(stream: object) -> bool:
    """A standard stream is None if it was closed at the start, and a caller of `main` may put any writer there."""
    return hasattr(stream, "isatty") and bool(stream.isatty())


class Painter:
    """Renders the chunks of one answer."""

    def __init__(self) -> None:
        # Windows' older console, which names itself in neither variable, would print the codes.
        able = os.environ.get("TERM", "dumb") != "dumb" or "WT_SESSION" in os.environ
        self._dims = able and not os.environ.get("NO_COLOR")
        self._thinking = False

    def paint(self, chunk: Chunk) -> str:
        if not self._dims:
            return chunk.text.translate(HARMLESS)  # its tags set the thought apart
        painted = ""
        if chunk.reasoning:
            painted, self._thinking = DIM + chunk.reasoning.translate(HARMLESS) + UNDIM, True
        if chunk.content:
            painted += "\n\n" * self._thinking + chunk.content.translate(HARMLESS)
            self._thinking = False
        return painted


class Progress:
    """A line on standard error, while a long prompt is read. It is the option `progress`."""

    def __init__(self) -> None:
        self._start, self._width = time.monotonic(), 0

    def __call__(self, read: int, total: int) -> None:
        if read < total and time.monotonic() - self._start >= NOTICEABLE_SECONDS:
            line = f"Reading the prompt: {read:,} of {total:,} tokens"
            self._width = len(line)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def restart(self) -> None:
        self._start = time.monotonic()

    def erase(self) -> None:
        if self._width:
            print(f"\r{' ' * (self._width)}\r", end="", file=sys.stderr, flush=True)
            self._width = 0
