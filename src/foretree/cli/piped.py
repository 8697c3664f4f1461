"""Reads standard input, and tells input that is meant for us from a stream that was merely inherited."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress

from foretree.cli.screen import note
from foretree.runtime.errors import ForetreeError
from foretree.runtime.text.reading import decode_text
from foretree.runtime.text.tokenizer import MAX_CHARACTERS

WAIT_SECONDS = 3.0  # for a pipe's first byte

if sys.platform == "win32":
    import _winapi
    import msvcrt
    import time

    def _arrives(descriptor: int) -> bool:
        """There, select takes only sockets."""
        deadline = time.monotonic() + WAIT_SECONDS
        with suppress(BrokenPipeError):  # its end has arrived
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)
        return True

else:
    import select

    def _arrives(descriptor: int) -> bool:
        return _in_typed_pipeline() or bool(select.select([descriptor], [], [], WAIT_SECONDS)[0])

    def _in_typed_pipeline() -> bool:
        """An interactive shell gives the terminal to a new process group, which the pipeline's first command leads."""
        with suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:  # noqa: PTH123
            group = os.getpgrp()
            return os.tcgetpgrp(terminal.fileno()) == group and group not in (os.getpid(), os.getpgid(os.getppid()))
        return False


def is_typed() -> bool:
    return _is_open() and sys.stdin.isatty()


def is_piped() -> bool:
    """Or redirected from a file."""
    return _is_open() and not sys.stdin.isatty()


def has_input() -> bool:
    """Whether to read it unasked. A program may have left us a pipe that nobody will ever write to, or close."""
    if not is_piped() or not sys.stdin.readable():
        return False
    try:
        descriptor = sys.stdin.fileno()
    except OSError:  # the caller of `main` has put its own text there
        return True
    with suppress(OSError):
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode):
            # Otherwise the file feeds a loop or a script that we are part of.
            if (position := os.lseek(descriptor, 0, os.SEEK_CUR)) in (0, os.fstat(descriptor).st_size):
                return position == 0
            note("another program is reading standard input, so it is left alone: --stdin reads the rest")
        elif stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            if _arrives(descriptor):
                return True
            note(f"no input came in {WAIT_SECONDS:g} s, so none is used: --stdin waits for it, --no-stdin does not")
    return False


def read_input() -> str:
    if not _is_open():
        raise ForetreeError("standard input is closed")
    try:
        data = getattr(sys.stdin, "buffer", sys.stdin).read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise ForetreeError(f"cannot read standard input: {error.strerror or error}") from error
    if len(data) > MAX_CHARACTERS:
        raise ForetreeError(f"standard input has more than the limit of {MAX_CHARACTERS} bytes")
    return data if isinstance(data, str) else decode_text(data, "standard input")


def read_lines() -> Iterator[str]:
    for line in sys.stdin.buffer if _is_open() else []:
        yield decode_text(line, "standard input").strip()


def _is_open() -> bool:
    return sys.stdin is not None and not sys.stdin.closed
