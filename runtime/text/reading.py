"""Reads text as people save it."""

import codecs
from pathlib import Path

from foretree.runtime.errors import ForetreeError


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or UTF-16 with its byte-order mark; any line endings."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError as error:
        raise ForetreeError(f"{source} is not UTF-8 text: {error}") from error


def read_text(path: Path, most_bytes: int) -> str:
    return decode_text(read_bytes(path, most_bytes), str(path))


def read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise ForetreeError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > most_bytes:
        raise ForetreeError(f"{path} has more than the limit of {most_bytes} bytes")
    return data
