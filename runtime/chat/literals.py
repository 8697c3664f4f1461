"""Reads a value as models write one in a call: JSON, a Python literal, or Gemma's notation with bare keys."""

import ast
import json
import re
import sys
from typing import Any

GEMMA_QUOTES = ('<|"|>', "<escape>")
LARGEST = sys.float_info.max
MAX_DEPTH = 50  # so that a call fits in a later message
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
CLOSERS = {"{": "}", "[": "]", "(": ")"}

_SPACE = re.compile(r"\s*")
_RAW_STRING = re.compile(f"({'|'.join(map(re.escape, GEMMA_QUOTES))})(.*?)\\1", re.DOTALL)
_STRING = re.compile(r"""("{3}|'{3}|"(?!"")|'(?!''))(?:[^\\"']++|\\.|(?!\1)["'])*+\1""", re.DOTALL)
_WORD = re.compile(r"""[^\s,:=(){}\[\]<"']+""")


def skip_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def read_value(text: str, at: int, depth: int = 0) -> tuple[Any, int]:
    """The value that starts here, and where it ends. Raises ValueError if it is malformed or not yet whole."""
    at = skip_space(text, at)
    if closer := CLOSERS.get(text[at : at + 1]):
        items, end = read_items(text, at + 1, closer, ":" if closer == "}" else "", depth + 1)
        if closer != "}":
            return [value for _, value in items], end
        if any(key is None for key, _ in items):
            raise ValueError("a value has no key")
        return dict(items), end
    if found := _RAW_STRING.match(text, at):
        return found[2], found.end()
    if found := _STRING.match(text, at):
        return _unescaped(found[0]), found.end()
    if not (found := _WORD.match(text, at)):
        raise ValueError("no value")
    if found[0] in CONSTANTS:
        return CONSTANTS[found[0]], found.end()
    if not found[0][-1].isdigit():  # such as NaN, which JSON lacks
        raise ValueError("no number")
    number = json.loads(found[0])
    # A grammar allows 1e999, and the call must still go into JSON.
    return max(-LARGEST, min(LARGEST, number)) if isinstance(number, float) else number, found.end()


def read_items(text: str, at: int, closer: str, sign: str, depth: int = 0) -> tuple[list[tuple[str | None, Any]], int]:
    """Values with commas between, up to the closer. Each may follow a key and the `sign`."""
    if depth > MAX_DEPTH:
        raise ValueError("nested too deeply")
    items: list[tuple[str | None, Any]] = []
    while not text.startswith(closer, at := skip_space(text, at)):
        key = None
        found = sign and (_RAW_STRING.match(text, at) or _STRING.match(text, at) or _WORD.match(text, at))
        if found and text.startswith(sign, after := skip_space(text, found.end())):
            key, at = found[0] if found.re is _WORD else read_value(text, at)[0], after + 1
        value, at = read_value(text, at, depth)
        items.append((key, value))
        if text.startswith(",", at := skip_space(text, at)):
            at += 1
        elif not text.startswith(closer, at):
            raise ValueError("no comma")
    return items, at + 1


def _unescaped(literal: str) -> str:
    try:
        value = json.loads(literal, strict=False)
    except ValueError:
        try:
            value = ast.literal_eval(literal.replace("\n", "\\n"))
        except SyntaxError as error:
            raise ValueError(error) from error
    value.encode()  # half a surrogate pair could not go back into a prompt
    return str(value)
