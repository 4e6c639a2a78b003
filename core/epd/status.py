"""How each error is reported, over gRPC and over HTTP."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from grpc import StatusCode
from grpc.aio import AioRpcError

from epd import errors
from epd.errors import RequestError

ANSWERED = ("epd-answered", "1")
"""Trails a status that a servicer chose. gRPC uses the same codes for a broken connection."""


class TooLarge(errors.InvalidRequest):
    """The body is over the limit."""


class HeadersTooLarge(errors.InvalidRequest):
    """The request's line and headers are over the limit."""


class TooSlow(errors.InvalidRequest):
    """The client has stopped sending its request, or reading the reply."""


class ForeignOrigin(errors.InvalidRequest):
    """The request comes from a web page that may not call the API."""


class UnknownModel(errors.InvalidRequest):
    """The request names a model that is not served here."""


class ContextExceeded(errors.InvalidRequest):
    """Frameworks know it by its code or by OpenAI's words, and then shorten the chat."""

    @classmethod
    def of(cls, max_model_len: int, reason: str, param: str | None = None) -> Self:
        limit = f"This model's maximum context length is {max_model_len} tokens"
        return cls(f"{limit}. However, {reason}", param)


class NotOnOffer(errors.InvalidRequest):
    """The request is pinned to a `system_fingerprint` that no workers have."""

    @classmethod
    def of(cls, offered: Sequence[str]) -> Self:
        message = f"that system_fingerprint is not on offer. These are: {', '.join(offered)}"
        return cls(message, "system_fingerprint")

    @property
    def offered(self) -> list[str]:
        """The preferred one is first. They are read from the message, which every API carries."""
        return re.findall(r"fp_[0-9a-f]+", str(self))


_MARKS: dict[type[RequestError], tuple[str, str]] = {
    TooLarge: ("epd-too-large", "1"),
    NotOnOffer: ("epd-not-on-offer", "1"),
}
"""Trailers for errors that no retry can help, whose gRPC codes are also those of some that can."""


@dataclass(frozen=True)
class Status:
    grpc: StatusCode
    http: int = 500
    type: str = "server_error"  # this and `code` are fields of OpenAI's error object
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


_INVALID = "invalid_request_error"

# A subclass stands before its base.
_STATUSES: dict[type[RequestError], Status] = {
    TooLarge: Status(
        StatusCode.RESOURCE_EXHAUSTED, 413, _INVALID, "request_too_large", {"Connection": "close"}
    ),
    HeadersTooLarge: Status(StatusCode.RESOURCE_EXHAUSTED, 431, _INVALID, "headers_too_large"),
    TooSlow: Status(StatusCode.DEADLINE_EXCEEDED, 408, _INVALID, "request_timeout"),
    ForeignOrigin: Status(StatusCode.PERMISSION_DENIED, 403, _INVALID, "origin_not_allowed"),
    UnknownModel: Status(StatusCode.INVALID_ARGUMENT, 404, _INVALID, "model_not_found"),
    NotOnOffer: Status(
        StatusCode.FAILED_PRECONDITION,
        409,
        _INVALID,
        "system_fingerprint_not_on_offer",
        {"X-Should-Retry": "false"},  # OpenAI's and Anthropic's SDKs would retry a 409
    ),
    ContextExceeded: Status(StatusCode.INVALID_ARGUMENT, 400, _INVALID, "context_length_exceeded"),
    errors.InvalidRequest: Status(StatusCode.INVALID_ARGUMENT, 400, _INVALID),
    errors.Unauthenticated: Status(
        StatusCode.UNAUTHENTICATED,
        401,
        "authentication_error",
        "invalid_api_key",
        {"WWW-Authenticate": "Bearer"},
    ),
    errors.Overloaded: Status(
        StatusCode.RESOURCE_EXHAUSTED, 429, "rate_limit_error", "overloaded", {"Retry-After": "1"}
    ),
    errors.Unavailable: Status(
        StatusCode.UNAVAILABLE, 503, "server_error", "unavailable", {"Retry-After": "5"}
    ),
    errors.Refused: Status(StatusCode.FAILED_PRECONDITION),
    errors.Preempted: Status(StatusCode.ABORTED),
    errors.Miss: Status(StatusCode.NOT_FOUND),
    RequestError: Status(StatusCode.INTERNAL),
}
_KINDS = {status.grpc: kind for kind, status in _STATUSES.items()}  # the last for each code


def status_of(error: RequestError) -> Status:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def reportable(error: Exception, subject: str) -> RequestError:
    """An unexpected error is reported by its type alone, since its message may quote a user."""
    if isinstance(error, RequestError):
        _drop_frames(error)
        return error
    return RequestError(f"{subject} failed with {type(error).__name__}")


def _drop_frames(error: BaseException | None) -> None:
    """They and the error refer to each other, and would keep the request until a collection."""
    if error is not None:
        earlier = [error.__context__, error.__cause__]
        error.__traceback__ = error.__context__ = error.__cause__ = None
        for each in earlier:
            _drop_frames(each)


def trailers_of(error: RequestError) -> list[tuple[str, str]]:
    return [ANSWERED, *(mark for kind, mark in _MARKS.items() if isinstance(error, kind))]


def error_from(rpc_error: AioRpcError) -> RequestError:
    code, details = rpc_error.code(), rpc_error.details() or ""
    if ANSWERED in (trailers := tuple(rpc_error.trailing_metadata() or ())):
        marked = (kind for kind, mark in _MARKS.items() if mark in trailers)
        return next(marked, _KINDS[code])(details)
    return errors.Unavailable(f"{code.name}: {details}")
