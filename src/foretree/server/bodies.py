"""Reads a request's body. A parameter that its class does not list is refused; the runtime checks the values."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from foretree.runtime.errors import brief
from foretree.server.errors import ApiError

FAIL_FAST = Field(fail_fast=True)  # or each of a million bad items would get an error of its own

Json = dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    refused: ClassVar[dict[str, str]] = {}  # what to tell a client that sends one of these

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Addressed(Body):
    model: str | None = None


T = TypeVar("T", bound=Body)


def parse(kind: type[T], data: bytes) -> T:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}") from error
    if not isinstance(document, dict):
        raise ApiError(400, "the body must be a JSON object")
    return validate(kind, document)


def validate(kind: type[T], document: Json) -> T:
    for name, reason in kind.refused.items():
        if document.get(name):
            raise unsupported(name, reason)
    try:
        return kind.model_validate({key: value for key, value in document.items() if key not in kind.refused})
    except ValidationError as error:
        raise _complaint(error, document) from error


def unsupported(name: str, reason: str | None = None) -> ApiError:
    message = f"the parameter {name} is not supported" + (f": {reason}" if reason else "")
    return ApiError(400, message, name, "unsupported_parameter")


def _complaint(error: ValidationError, document: Json) -> ApiError:
    """Each member of a union fails in its own way. The one that got furthest is the one that the client meant."""
    errors = error.errors(include_url=False)
    rivals = [each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]]
    best = max(rivals, key=lambda each: len(each["loc"]))
    path = _path(best["loc"], document, best["type"] == "missing")
    place = ".".join(map(str, path))[:200]
    if best["type"] == "extra_forbidden":
        return unsupported(place)
    reason = best["msg"].removeprefix("Value error, ")[:300]
    if best["type"] == "literal_error":
        reason += f", not {brief(best['input'])}"
    return ApiError(400, f"{place}: {reason}", "".join(map(str, path[:1])) or None)


def _path(location: Sequence[int | str], value: Any, is_missing: bool) -> list[int | str]:
    """Without the names of a union's members, which mean nothing to a client."""
    path = []
    for part in location[: len(location) - is_missing]:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            path.append(part)
            value = value[part]  # type: ignore[index]
    return [*path, location[-1]] if is_missing else path
