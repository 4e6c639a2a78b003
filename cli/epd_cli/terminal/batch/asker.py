"""Asks a gateway for one item of a batch, and makes the line of its result.

The line is that of OpenAI's batches, with one more field. `replay` holds what a later comparison
needs, when the workers that answered may be long gone: each choice's tokens, a digest of the
prompts' tokens, and the parts of the `system_fingerprint`.
"""

import asyncio
import json
from collections.abc import Callable

import httpx
from blake3 import blake3

from epd_cli.terminal.batch.items import Item
from epd_cli.terminal.gateway import CommandError, Json, error_message

REPLAY_VERSION = 1

_BUSY_PAUSE_S = 1.0


class Asker:
    def __init__(self, http: httpx.AsyncClient, priority: int) -> None:
        self._http = http
        self._priority = priority
        self._parts: dict[str, Json] = {}  # by system_fingerprint
        self._looking_up = asyncio.Lock()

    async def ask(self, item: Item, amend: Callable[[Json], Json] = dict) -> Json:
        """A fault of the item is its result. One that every item would meet ends the run."""
        result: Json = {"id": item.id, "custom_id": item.custom_id, "response": None, "error": None}
        try:
            route, body = await asyncio.to_thread(item.load)
        except (CommandError, OSError) as error:
            return result | {"error": {"code": "invalid_item", "message": str(error)}}
        fixed = {"stream": False, "return_token_ids": True}
        content = json.dumps({"priority": self._priority} | amend(body) | fixed)
        try:
            response = await self._post(route, content)
        except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
            await self._http.get("/health")  # which ends the run if the gateway is gone
            message = (
                "the gateway closed the connection, as it does if the request's "
                f"{len(content)} bytes are more than its --max-body-bytes"
            )
            return result | {"error": {"code": "connection_closed", "message": message}}
        code, reply = response.status_code, response.json()
        request_id = response.headers.get("x-request-id")
        result["response"] = {"status_code": code, "request_id": request_id, "body": reply}
        if response.is_error:
            return result | {"error": {"code": str(code), "message": error_message(response)}}
        tokens = _take_tokens(reply, leave=bool(body.get("return_token_ids")))
        parts = await self._parts_of(reply.get("system_fingerprint"))
        return result | {"replay": {"version": REPLAY_VERSION, **tokens, "parts": parts}}

    async def _post(self, route: str, content: str) -> httpx.Response:
        while (response := await self._http.post(route, content=content)).status_code == 429:
            await asyncio.sleep(_BUSY_PAUSE_S)
        is_json = response.headers.get("content-type") == "application/json"
        if response.status_code in (401, 503) or not is_json:
            raise CommandError(error_message(response))
        return response

    async def _parts_of(self, fingerprint: str | None) -> Json | None:
        """None if the gateway does not tell, as behind a proxy that passes only /v1."""
        if fingerprint is None:
            return None
        async with self._looking_up:
            if fingerprint not in self._parts:
                response = await self._http.get("/cluster")
                offers = response.json().get("offers", []) if response.is_success else []
                self._parts |= {offer["system_fingerprint"]: offer["parts"] for offer in offers}
        return self._parts.get(fingerprint)


def answer_of(result: Json) -> str:
    """The text of the first choice, of a chat or of a completion."""
    choice = result["response"]["body"]["choices"][0]
    return str((choice["message"]["content"] if "message" in choice else choice["text"]) or "")


def is_cut_off(result: Json) -> bool:
    reply = (result.get("response") or {}).get("body", {})
    return any(choice.get("finish_reason") == "length" for choice in reply.get("choices", []))


def _take_tokens(reply: Json, *, leave: bool) -> Json:
    """They stay in the reply only if its request asked for them."""
    take = dict.get if leave else dict.pop
    choices = reply.get("choices", [])
    prompts = [take(each, "prompt_token_ids", None) for each in (reply, *choices)]
    return {
        "token_ids": [take(choice, "token_ids", None) for choice in choices],
        "prompt": blake3(json.dumps(prompts).encode()).hexdigest(8),
    }
