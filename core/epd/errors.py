"""The ways in which a request or a start-up can fail. Each message names its cause."""


class StartupError(Exception):
    """A process cannot start with the model or the flags that it was given."""


class RequestError(Exception):
    """One request failed, and no other is affected."""

    worker: str | None = None
    """The address of the worker whose call failed, where one did."""


class InvalidRequest(RequestError):
    """The request is wrong, and would fail again. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class Unauthenticated(RequestError):
    """The caller's key or token is missing or wrong."""


class Overloaded(RequestError):
    """A queue is full."""


class Unavailable(RequestError):
    """Nobody is there to serve the request."""


class Refused(RequestError):
    """This worker is draining or has another fingerprint. Another one may serve the request."""


class Preempted(RequestError):
    """The sequence lost its blocks. It resumes when it is sent again with its tokens appended."""


class Miss(RequestError):
    """A pull did not deliver what its key names, so it has to be computed."""


class AdapterRefused(StartupError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"the adapter {name!r} (--lora-modules) cannot be served: {cause}")
