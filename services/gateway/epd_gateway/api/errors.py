"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from epd.errors import InvalidRequest, RequestError
from epd.status import status_of


def error_body(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    param = error.param if isinstance(error, InvalidRequest) else None
    fields = {"message": str(error), "type": status.type, "param": param, "code": status.code}
    return {"error": fields}


def error_response(error: RequestError) -> JSONResponse:
    status = status_of(error)
    return JSONResponse(error_body(error), status.http, status.headers)


def routing_error_response(error: HTTPException, route: str) -> JSONResponse:
    """For a path or a method that no route has."""
    body = error_body(InvalidRequest(f"{error.detail}: {route}"))
    return JSONResponse(body, error.status_code, error.headers)
