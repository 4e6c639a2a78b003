"""--root-path: the prefix under which a proxy shows the gateway."""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class RootPathMiddleware:
    """Takes the prefix off a path if the proxy has not, so that all within see one form.

    ASGI's own `root_path` leaves it in the path, by which the key and the error's shape are chosen.
    """

    def __init__(self, app: ASGIApp, root: str) -> None:
        self._app = app
        self._root = root

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path == self._root:  # the page's links are relative to a folder
            await RedirectResponse(f"{self._root}/")(scope, receive, send)
            return
        if path.startswith(f"{self._root}/"):
            scope["path"] = path.removeprefix(self._root)
        await self._app(scope, receive, self._with_prefix(send) if path.endswith("/") else send)

    def _with_prefix(self, send: Send) -> Send:
        """The router redirects `/docs/` to `/docs`, which the proxy may not show."""

        async def redirect(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] == 307:
                headers = MutableHeaders(scope=message)
                target = urlsplit(headers["location"])._replace(scheme="", netloc="")
                headers["location"] = self._root + target.geturl()
            await send(message)

        return redirect
