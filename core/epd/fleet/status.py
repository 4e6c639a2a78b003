"""How errors cross a gRPC call."""

import grpc
from grpc.aio import AioRpcError

from epd import errors

_CODES: dict[type[errors.RequestError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.Refused: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Preempted: grpc.StatusCode.ABORTED,
    errors.Miss: grpc.StatusCode.NOT_FOUND,
    errors.RequestError: grpc.StatusCode.INTERNAL,
}
_KINDS = {code: kind for kind, code in _CODES.items()}

ANSWERED = ("epd-answered", "1")
"""Trails a status that a servicer chose. gRPC uses the same codes for a broken connection."""


def status_code(error: errors.RequestError) -> grpc.StatusCode:
    return next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)


def error_from(rpc_error: AioRpcError) -> errors.RequestError:
    code, details = rpc_error.code(), rpc_error.details() or ""
    if ANSWERED in tuple(rpc_error.trailing_metadata() or ()):
        return _KINDS[code](details)
    return errors.Unavailable(f"{code.name}: {details}")
