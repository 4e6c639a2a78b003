"""Errors in the shape and the words of the API that was called."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from epd.errors import InvalidRequest, RequestError
from epd.status import ContextExceeded, NotOnOffer, status_of

_ANTHROPIC_PATH = re.compile(r"/v1/messages(?:[/?]|$)")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def is_anthropic(path: str) -> bool:
    """`path` may still have its query, and a proxy's prefix."""
    return bool(_ANTHROPIC_PATH.search(path))


def error_body(error: RequestError) -> dict[str, Any]:
    """OpenAI's."""
    status = status_of(error)
    param = error.param if isinstance(error, InvalidRequest) else None
    fields = {"message": str(error), "type": status.type, "param": param, "code": status.code}
    more = {"offered": error.offered} if isinstance(error, NotOnOffer) else {}
    return {"error": fields | more}


def anthropic_error_body(error: RequestError, status: int | None = None) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status or status_of(error).http, "invalid_request_error")
    # Anthropic's error has no code, so its clients know a full context by these words.
    words = "prompt is too long: " if isinstance(error, ContextExceeded) else ""
    return {"type": "error", "error": {"type": kind, "message": f"{words}{error}"}}


def error_response(error: RequestError, path: str) -> JSONResponse:
    status = status_of(error)
    return JSONResponse(_body_for(path, error, status.http), status.http, status.headers)


def routing_error_response(error: HTTPException, method: str, path: str) -> JSONResponse:
    """For a path or a method that no route has."""
    body = _body_for(path, InvalidRequest(f"{error.detail}: {method} {path}"), error.status_code)
    return JSONResponse(body, error.status_code, error.headers)


@contextlib.contextmanager
def renaming(own_names: Mapping[str, str]) -> Iterator[None]:
    """The pipeline's errors name a chat's fields. These then name the API's own."""
    try:
        yield
    except InvalidRequest as error:
        if (param := error.param or "") not in own_names:
            raise
        name = own_names[param]
        raise type(error)(re.sub(rf"^{param}\b", name, str(error)), name) from None


def _body_for(path: str, error: RequestError, status: int) -> dict[str, Any]:
    return anthropic_error_body(error, status) if is_anthropic(path) else error_body(error)
