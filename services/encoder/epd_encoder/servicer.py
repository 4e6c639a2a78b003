"""EncoderService: takes a unit's pixels if they are needed, and pins its embedding."""

import asyncio
import math
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epd import keys, wire
from epd.errors import InvalidRequest, Miss, Refused
from epd.fleet.server import expect
from epd.models.family import Model
from epd.v1 import encoder_pb2
from epd.v1.encoder_pb2 import EncodeRequest, EncodeResponse
from epd_encoder.encoder import Encoder, Job

SERVICE = encoder_pb2.DESCRIPTOR.services_by_name["EncoderService"]

_PIXELS_TIMEOUT_S = 60.0
"""A caller that is asked for pixels holds a place in the next step."""


class EncoderServicer:
    def __init__(self, encoder: Encoder, model: Model, fingerprint: bytes) -> None:
        self._encoder = encoder
        self._model = model
        self._fingerprint = fingerprint

    async def Encode(self, requests: AsyncIterator[EncodeRequest], context: Any) -> None:
        start = (await expect(requests, "start")).start
        if start.fingerprint != self._fingerprint:
            raise Refused("the unit is for another vision fingerprint")
        if len(start.key) != keys.KEY_BYTES:
            raise InvalidRequest(f"a key has {keys.KEY_BYTES} bytes")
        vision, shape = self._model.vision, tuple(start.shape)
        assert vision is not None
        job = Job(
            ticket=wire.ticket_from_proto(start.ticket),
            key=start.key,
            embedding_bytes=self._model.embedding_bytes(vision.rows(shape)),
            patches=vision.patches(shape),
            request_units=start.request_units,
        )
        receive = partial(_receive_pixels, start, requests, context)
        async with self._encoder.pinned(job, receive) as encoded:
            await context.write(EncodeResponse(ready=EncodeResponse.Ready(encoded=encoded)))
            await anext(requests, None)


async def _receive_pixels(
    start: EncodeRequest.Start, requests: AsyncIterator[EncodeRequest], context: Any
) -> Tensor:
    await context.write(EncodeResponse(send_pixels=EncodeResponse.SendPixels()))
    pixels, size = bytearray(), math.prod(start.shape)
    try:
        async with asyncio.timeout(_PIXELS_TIMEOUT_S):
            while len(pixels) < size:
                pixels += (await expect(requests, "pixels")).pixels
    except TimeoutError:
        raise Miss("the pixels did not arrive in time") from None
    key = keys.unit_key(start.fingerprint, start.cache_salt, start.shape, memoryview(pixels))
    if len(pixels) != size or key != start.key:
        raise InvalidRequest("the pixels do not match the unit's key")
    return torch.frombuffer(pixels, dtype=torch.uint8).view(*start.shape)
