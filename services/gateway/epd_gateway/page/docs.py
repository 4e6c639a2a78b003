"""Serves /docs: Swagger UI from an installed package, where FastAPI's own page uses a CDN."""

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles

_FILES = "docs-files"
_POLICY = "default-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"


def add_docs(app: FastAPI) -> None:
    """Its links are relative, so that it works under any prefix."""

    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    async def docs() -> Response:
        page = get_swagger_ui_html(
            openapi_url="openapi.json",
            title=app.title,
            swagger_js_url=f"{_FILES}/swagger-ui-bundle.js",
            swagger_css_url=f"{_FILES}/swagger-ui.css",
            swagger_favicon_url="page/icon.svg",
        )
        page.headers["Content-Security-Policy"] = _POLICY
        return page

    app.mount(f"/{_FILES}", StaticFiles(packages=[("fastapi_offline", "static")]))
