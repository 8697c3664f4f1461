"""Errors in OpenAI's shape."""

import json
from typing import Any

from fastapi import Response


class ApiError(Exception):
    def __init__(self, status: int, message: object, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": str(message), "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
        return json_response(self.body, self.status, headers.get(self.status))


def server_fault() -> ApiError:
    return ApiError(500, "the server failed; its log says why")


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, so that even a lone surrogate from a request can be quoted back."""
    return Response(json.dumps(body), status, headers, "application/json")
