"""Routes read their own bodies, within the limits, so FastAPI has to be told of them."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_SCHEMAS = "#/components/schemas/{model}"


def takes(body: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def document_bodies(app: FastAPI, bodies: Sequence[type[BaseModel]]) -> None:
    routes_only = app.openapi

    def openapi() -> dict[str, Any]:
        document = routes_only()
        _, schemas = models_json_schema([(b, "validation") for b in bodies], ref_template=_SCHEMAS)
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document

    app.openapi = openapi  # type: ignore[method-assign]
