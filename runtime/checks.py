"""Checks of the arguments that users pass, each with a message that names the argument."""

import math
import numbers
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from foretree.runtime.errors import ForetreeError, brief

HUB_NAME = re.compile(r"(?:(?P<owner>\w[\w.-]*)/)?(?P<model>\w[\w.-]*)")


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise ForetreeError(f"{name} must be a whole number {bounds}, not {brief(value)}")


def real_number(name: str, value: object, least: float, most: float, open_below: bool = False) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.nan
        if least <= number <= most and not (open_below and number == least):
            return number
    bounds = f"above {least:g} and at most {most:g}" if open_below else f"from {least:g} to {most:g}"
    raise ForetreeError(f"{name} must be a number {bounds}, not {brief(value)}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ForetreeError(f"{name} must be True or False, not {brief(value)}")
    return value


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ForetreeError(f"{name} must be one of {', '.join(allowed)}, not {brief(value)}")
    return value


def list_of(name: str, value: object, what: str) -> list[object]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) != 1:
        raise ForetreeError(f"{name} must be a list of {what}, not {brief(value)}")
    return list(value)


def token_ids(name: str, value: object, vocabulary: int) -> list[int]:
    return [
        whole_number(f"a token id in {name}", token, 0, vocabulary - 1) for token in list_of(name, value, "token ids")
    ]


def path_of(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ForetreeError(f"{name} must be a path, not {brief(value)}")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
