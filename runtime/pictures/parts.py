"""The content parts that hold a picture, in OpenAI's shapes and in transformers'."""

import base64
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from foretree.runtime.checks import choice, path_of
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.text.reading import read_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 64 << 20
TYPES = ("image", "image_url", "input_image")
HOLDERS = ("image", "image_url", "url", "path", "base64")  # the keys under which a part has its picture
HINTS = ("prompt_cache_breakpoint", "cache_control")  # for other servers' caches: they cannot change an answer
DETAILS = ("auto", "low", "high", "original")
UNNAMED = "the picture"
DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
ADDRESS = re.compile(r"\s*[a-z][a-z0-9+.-]{1,30}://", re.IGNORECASE)
URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class Picture:
    """A part that has been read. It may stand in a message in that part's place."""

    name: str  # for errors
    content: "bytes | Image" = field(repr=False)  # a file's bytes, or upright RGB
    digest: bytes = field(repr=False)
    detail: str


Part = Picture | Mapping[str, Any]


def is_picture(part: object) -> bool:
    return isinstance(part, Picture) or (isinstance(part, Mapping) and part.get("type") in TYPES)


def read_picture(part: Part, reads_files: bool = True) -> Picture:
    if isinstance(part, Picture):
        return part
    holder, given, detail = _fields(part)
    name, text = UNNAMED, given if isinstance(given, str) else ""
    if isinstance(given, bytes | bytearray | memoryview):
        data = bytes(given)
    elif text[:5].lower() == "data:":
        if not (header := DATA_URL.match(text)):
            raise ForetreeError(f"a data URL must begin like data:image/png;base64, and not {brief(text[:60])}")
        data = _from_base64(text[header.end() :])
    elif text and holder == "base64":
        data = _from_base64(text)
    elif not reads_files:
        raise ForetreeError(
            f"this server takes only text and pictures in data URLs: it neither fetches nor opens {brief(given)}"
        )
    elif ADDRESS.match(text):
        raise ForetreeError(f"nothing is fetched from an address: give the file or the bytes of {brief(text[:60])}")
    elif isinstance(given, str | os.PathLike):
        if len(text) > 4096:
            raise ForetreeError(f"{brief(text[:60])} is no path: a data URL begins like data:image/png;base64,")
        name, data = str(path := path_of("a picture", given)), read_bytes(path, MAX_BYTES)
    else:
        from foretree.runtime.pictures.decoding import snapshot

        image = snapshot(given, name)
        # Longer than a file's digest, so that no file can pass for it.
        return Picture(name, image, hashlib.sha256(image.tobytes()).digest() + image.width.to_bytes(4), detail)
    if not 0 < len(data) <= MAX_BYTES:
        raise ForetreeError(f"{name} has more than the limit of {MAX_BYTES} bytes" if data else f"{name} is empty")
    return Picture(name, data, hashlib.sha256(data).digest(), detail)


def with_data_url(picture: Picture) -> dict[str, Any]:
    """A part in OpenAI's shape, which can be saved as JSON, and stays as it is when its file changes."""
    from foretree.runtime.pictures.decoding import as_file

    media_type, data = as_file(picture.content, picture.name)
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": picture.detail}}


def _fields(part: Mapping[str, Any]) -> tuple[str, object, str]:
    """The key that holds the picture, its value, and the detail."""
    items = list(part.items())
    if isinstance(nested := part.get("image_url"), Mapping):
        items = [*(item for item in items if item[0] != "image_url"), *nested.items()]
    items = [(key, value) for key, value in items if value is not None]
    if unknown := [key for key, _ in items if key not in ("type", "detail", *HOLDERS, *HINTS)]:
        raise ForetreeError(f"{brief(unknown[0])} is not supported in a picture's part")
    if len(held := [item for item in items if item[0] in HOLDERS]) != 1:
        raise ForetreeError(f"a picture's part needs exactly one of {', '.join(HOLDERS)}")
    return *held[0], choice("a picture's detail", dict(items).get("detail", "auto"), DETAILS)


def _from_base64(text: str) -> bytes:
    """Encoders differ in alphabet, line breaks and padding."""
    try:
        digits = text.encode("ascii").translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise ForetreeError(f"{UNNAMED} is not valid base64: {error}") from error
