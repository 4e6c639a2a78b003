"""Drives an encoder, a prefill and a decode worker through their own stubs, as a gateway does.

python examples/three_stages.py cat.jpg [127.0.0.1:50051] [MODEL]

It is written for SmolVLM, and runs where the cluster's token is: as the user who started
`epd serve`. The gateway only lists the workers and tokenises.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from queue import Queue

import grpc
from PIL import Image

from epd import keys, wire
from epd.fleet.credentials import cluster_token
from epd.models.layout import Preprocessing
from epd.models.registry import open_model
from epd.settings import FleetSettings
from epd.v1 import gateway_pb2, plan_pb2, worker_pb2
from epd.v1.decode_pb2 import DecodeRequest, Sampling
from epd.v1.decode_pb2_grpc import DecodeServiceStub
from epd.v1.encoder_pb2 import EncodeRequest
from epd.v1.encoder_pb2_grpc import EncoderServiceStub
from epd.v1.gateway_pb2_grpc import GatewayServiceStub
from epd.v1.prefill_pb2 import PrefillRequest
from epd.v1.prefill_pb2_grpc import PrefillServiceStub

QUESTION = "Describe this picture."


class Call:
    """A two-way call. What it pins on its worker stays pinned until it is closed."""

    def __init__(self, worker, stub, method, first):
        self._outbox = Queue()
        self._channel = grpc.insecure_channel(worker.address)
        token = [("authorization", f"Bearer {cluster_token(FleetSettings())}")]
        requests = iter(self._outbox.get, None)
        self.responses = getattr(stub(self._channel), method)(requests, metadata=token)
        self.send = self._outbox.put
        self.send(first)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._channel.close()
        self._outbox.put(None)


def generate(encoder, prefill, decode, plan, pixels) -> Iterator[int]:
    """Reservations are made in one order: decode, prefill, encoder."""
    start = DecodeRequest.Start(plan=plan, sampling=Sampling(max_tokens=20))
    with Call(decode, DecodeServiceStub, "Decode", DecodeRequest(start=start)) as decoding:
        if next(decoding.responses).reserved.needs_prefill:
            first = PrefillRequest(start=PrefillRequest.Start(plan=plan))
            with Call(prefill, PrefillServiceStub, "Prefill", first) as prefilling:
                for key in next(prefilling.responses).reserved.needed_units:
                    encode(encoder, key, pixels, prefilling)
                prompt = len(plan.tokens) - 1  # decode runs the last token itself
                next(step for step in prefilling.responses if step.finished_tokens == prompt)
                source = plan_pb2.PrefixSource(address=prefill.address, tokens=prompt)
                decoding.send(DecodeRequest(pull=source))
                next(decoding.responses)  # `running`: decode has its own copy of the KV
        yield from (step.token.token for step in decoding.responses if step.HasField("token"))


def encode(encoder, key, pixels, prefilling) -> None:
    fingerprint = keys.fingerprint_digest(encoder.vision.fields)
    start = EncodeRequest.Start(fingerprint=fingerprint, key=key, shape=pixels.shape)
    with Call(encoder, EncoderServiceStub, "Encode", EncodeRequest(start=start)) as encoding:
        if next(encoding.responses).HasField("send_pixels"):
            for chunk in wire.chunks(pixels.tobytes()):
                encoding.send(EncodeRequest(pixels=chunk))
            next(encoding.responses)  # `ready`
        ready = PrefillRequest.UnitReady(key=key, address=encoder.address)
        prefilling.send(PrefillRequest(unit_ready=ready))
        next(step for step in prefilling.responses if step.unit_pulled == key)


def main(picture: str, address: str = "127.0.0.1:50051", model: str | None = None) -> None:
    gateway = GatewayServiceStub(grpc.insecure_channel(address))
    key = {"metadata": [("authorization", f"Bearer {os.environ.get('EPD_API_KEY', 'none')}")]}
    workers = [w.worker for w in gateway.GetCluster(gateway_pb2.GetClusterRequest(), **key).workers]
    encoder, prefill, decode = (
        next(worker for worker in workers if role in worker.roles)
        for role in (worker_pb2.ROLE_ENCODER, worker_pb2.ROLE_PREFILL, worker_pb2.ROLE_DECODE)
    )
    model = model or gateway.GetModel(gateway_pb2.GetModelRequest(), **key).root
    opened = open_model(model, weights=False)
    image_token = opened.checkpoint.config["image_token_id"]

    # In low detail the picture is one tile, which is one unit, named by its content.
    low = Preprocessing(context_tokens=decode.max_model_len, detail="low")
    _, (pixels,) = opened.vision.cut(Image.open(picture).convert("RGB"), low)
    vision = keys.fingerprint_digest(encoder.vision.fields)
    unit_key = keys.unit_key(vision, "", pixels.shape, pixels.data.cast("B"))

    image = gateway_pb2.Image(data=Path(picture).read_bytes(), detail="low")
    parts = [gateway_pb2.Part(image=image), gateway_pb2.Part(text=QUESTION)]
    chat = gateway_pb2.ChatRequest(messages=[gateway_pb2.Message(role="user", parts=parts)])
    tokens = list(gateway.Tokenize(gateway_pb2.TokenizeRequest(chat=chat), **key).tokens)
    start, rows = tokens.index(image_token), tokens.count(image_token)
    plan = plan_pb2.Plan(
        fingerprint=keys.fingerprint_digest(decode.language.fields),
        tokens=tokens,
        spans=[
            plan_pb2.Span(start=start, length=rows, units=[plan_pb2.Unit(key=unit_key, rows=rows)])
        ],
    )
    answer = list(generate(encoder, prefill, decode, plan, pixels))
    print(gateway.Detokenize(gateway_pb2.DetokenizeRequest(tokens=answer), **key).text)


if __name__ == "__main__":
    main(*sys.argv[1:])
