"""Errors in OpenAI's shape."""

import asyncio
import json
import logging
from typing import Any

from fastapi import Response

from foretree.runtime.errors import ContextLengthError, EngineError, ForetreeError

logger = logging.getLogger("foretree")


class ApiError(Exception):
    def __init__(self, status: int, message: object, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": str(message), "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
        return json_response(self.body, self.status, headers.get(self.status))


def refusal_of(error: BaseException, context: int) -> ApiError:
    """A 4xx tells the client not to try again, so it is only for what the client caused."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return ApiError(503, "the server is shutting down")
    if isinstance(error, EngineError):  # the runtime has logged it
        return ApiError(500, error)
    if isinstance(error, ContextLengthError):  # LiteLLM and others know it by OpenAI's words, not by its code
        message = f"This model's maximum context length is {context} tokens: {error}"
        return ApiError(400, message, code="context_length_exceeded")
    if isinstance(error, ForetreeError):
        return ApiError(400, error)
    logger.error("a request failed", exc_info=error)
    return server_fault()


def server_fault() -> ApiError:
    return ApiError(500, "the server failed; its log says why")


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, so that even a lone surrogate from a request can be quoted back."""
    return Response(json.dumps(body), status, headers, "application/json")
