"""Serves the page's files. They need no API key: the page asks for it, and holds no data."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "media-src data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse a string as HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def page_router() -> APIRouter:
    router = APIRouter()
    static = {
        file.name: (file.read_bytes(), media_type)
        for file in (files("epd_gateway.page") / "static").iterdir()
        if (media_type := _TYPES.get(PurePath(file.name).suffix))
    }

    @router.api_route("/page/{name}", methods=["GET", "HEAD"])
    async def asset(name: str) -> Response:
        if name not in static:
            raise HTTPException(404)
        content, media_type = static[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await asset("index.html")

    return router
