"""Lists the public surface, one fact a line. A later release may add lines, and lose none."""

import dataclasses
import inspect
import json
import re
import typing

import typer.main
from prometheus_client.parser import text_string_to_metric_families

import epd
from epd import errors
from epd.client.requests import ChatOptions, Options
from epd_cli.main import app
from tests.support.client import eventually
from tests.support.requests import chat, completion, picture
from tests.support.stack import reserve_port

_UNLISTED_ROUTES = ("GET /", "GET /docs", "GET /openapi.json", "HEAD /health")


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for position, parameter in enumerate(command.params):
            if parameter.param_type_name == "argument":
                yield f"{name}: argument {position} {parameter.name}, {parameter.envvar}"
                continue
            flags = "/".join(parameter.opts + parameter.secondary_opts)
            yield f"{name}: {flags}, {parameter.envvar}, default {parameter.default!r}"
            choices = typing.get_args(parameter.type_descriptor.annotation)
            yield from (f"{name}: {flags} {each}" for each in choices if isinstance(each, str))


def python_names():
    for name in epd.__all__:
        yield from _members(f"epd.{name}", getattr(epd, name))
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        for base in kind.__mro__[1:-2]:
            yield f"epd.errors.{name} is a {base.__name__}"
        yield from _members(f"epd.errors.{name}", kind)
    for kind in (Options, ChatOptions):
        yield from (f"{kind.__name__}: {key}" for key in kind.__annotations__)


def _members(path, value):
    yield path
    if inspect.isfunction(value):
        for position, p in enumerate(inspect.signature(value).parameters.values()):
            place = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f" {position}"
            default = "" if p.default is p.empty else f", default {p.default!r}"
            yield f"{path}: {p.kind.description}{place} {p.name}{default}"
    elif inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{path}.{field.name}" for field in fields)
        for name, member in inspect.getmembers(value):
            is_protocol = re.fullmatch(r"__(init|a?enter|a?exit)__", name)
            if not name.startswith("_") or (is_protocol and inspect.isfunction(member)):
                yield from _members(f"{path}.{name}", member)


def served(fleet):
    """Starts a worker of each role and a gateway in `fleet`, which has none, and uses them."""
    ports = {kind: reserve_port() for kind in ("e", "p", "d", "gateway")}
    fleet.admit(*(fleet.start(kind, metrics_port=ports[kind][0]) for kind in "epd"))
    gateway = fleet.add_gateway(metrics_port=ports["gateway"][0])
    eventually(gateway.is_healthy)
    yield from _routes(gateway)
    yield from _replies(gateway)
    for port, _ in ports.values():
        text = gateway.http.get(f"http://127.0.0.1:{port}/metrics").text
        for family in text_string_to_metric_families(text):
            for name, labels, *_ in family.samples:
                if name.startswith("epd:") and labels.pop("le", "+Inf") == "+Inf":
                    yield f"{family.type} {name} {json.dumps(labels, sort_keys=True)}"


def _routes(gateway):
    document = gateway.http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    yield from (r for r in _UNLISTED_ROUTES if gateway.http.request(*r.split()).is_success)
    schemas = document["components"]["schemas"]

    def fields(path, schema):
        if reference := schema.get("$ref"):
            schema = schemas[reference.rpartition("/")[2]]
        for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
            yield from fields(path, inner) if inner else ()
        yield from (f"{path} = {value}" for value in schema.get("enum", ()))
        for name, inner in schema.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from fields(f"{path}.{name}", inner)

    for path, methods in document["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            yield from fields(f"{path} takes ", body["content"]["application/json"]["schema"])


def _replies(gateway):
    body = chat(picture(1), "What is this?", return_token_ids=True)
    streamed = {**body, "cache_salt": "new", "return_progress": True}
    replies = {
        "a chat": gateway.post(body).json(),
        "a stream": list(gateway.events({**streamed, "stream_options": {"include_usage": True}})),
        "a completion": gateway.post(completion("x", return_token_ids=True)).json(),
        "a refusal": gateway.post({**body, "n": 0}).json(),
        "/tokenize": gateway.http.post("/tokenize", json={"prompt": "x"}).json(),
        "/detokenize": gateway.http.post("/detokenize", json={"tokens": [60]}).json(),
    }
    for route in ("/v1/models", "/v1/models/tiny", "/health", "/version", "/cluster"):
        replies[route] = gateway.http.get(route).json()
    for worker in replies["/cluster"].pop("workers"):
        replies[f"/cluster's {worker['roles'][0]}"] = worker
    for name, reply in replies.items():
        yield from _paths(f"{name} has ", reply)


def _paths(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _paths(path, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            is_by_token = path.endswith("logprobs") and key == "top_logprobs"
            yield from () if is_by_token else _paths(f"{path}.{key}", item)
