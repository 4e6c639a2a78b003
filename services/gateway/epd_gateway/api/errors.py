"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from epd.errors import InvalidRequest, Overloaded, RequestError, Unauthenticated, Unavailable


class TooLarge(InvalidRequest):
    """The body is over the limit."""


class UnknownModel(InvalidRequest):
    """The request names a model that is not served here."""


# status, type, code and headers; the most specific class first
_KINDS: dict[type[Exception], tuple[int, str, str | None, dict[str, str]]] = {
    TooLarge: (413, "invalid_request_error", "request_too_large", {"Connection": "close"}),
    UnknownModel: (404, "invalid_request_error", "model_not_found", {}),
    InvalidRequest: (400, "invalid_request_error", None, {}),
    Unauthenticated: (
        401,
        "authentication_error",
        "invalid_api_key",
        {"WWW-Authenticate": "Bearer"},
    ),
    Overloaded: (429, "rate_limit_error", "overloaded", {"Retry-After": "1"}),
    Unavailable: (503, "server_error", "unavailable", {"Retry-After": "5"}),
    Exception: (500, "server_error", None, {}),
}


def describe(error: Exception) -> tuple[int, dict[str, Any], dict[str, str]]:
    """The status, body and headers that report `error`."""
    status, kind, code, headers = next(v for k, v in _KINDS.items() if isinstance(error, k))
    message = str(error)
    if isinstance(error, HTTPException):
        status, kind, message = error.status_code, "invalid_request_error", error.detail
        headers = dict(error.headers or {})
    elif not isinstance(error, RequestError):
        message = f"the gateway failed with {type(error).__name__}"
    param = error.param if isinstance(error, InvalidRequest) else None
    return (
        status,
        {"error": {"message": message, "type": kind, "param": param, "code": code}},
        headers,
    )


def error_response(error: Exception) -> JSONResponse:
    status, body, headers = describe(error)
    return JSONResponse(body, status, headers)
