"""Times one gateway process against workers that answer at once.

Usage: python benchmarks/gateway.py [--model NAME] [--tiny]

The client and the workers share the machine with it, so each rate is also given per second of the
gateway's own CPU time. A step gives each stream one token, and each token is an event of its own.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from typing import Any

import httpx
import instant_workers
import numpy as np
import psutil
import uvloop
from launching import service
from PIL import Image

from epd.fleet.channels import Channels, StreamCall
from epd.models.registry import open_model
from epd.settings import DEFAULT_MODEL, FleetSettings
from epd.v1.decode_pb2 import DecodeRequest, Sampling
from epd.v1.decode_pb2_grpc import DecodeServiceStub
from epd.v1.plan_pb2 import Plan
from epd_cli.console import SAMPLE_PICTURE

PROMPT = "Tell a long story about a lighthouse, its keeper and the winter when the lamp went out."


def request(content: Any, tokens: int, salt: int = 0) -> bytes:
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        "cache_salt": str(salt),
    }
    data = json.dumps(body).encode()
    return (
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(data)
    ) + data


async def send(port: int, data: bytes, tokens: int) -> float:
    """Seconds to the first token. An HTTP library would cost more per token than the gateway."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        started = time.perf_counter()
        writer.write(data)
        reply = await reader.readuntil(b"}")
        elapsed_s = time.perf_counter() - started
        reply += await reader.read()
    if b'"completion_tokens":%d,' % tokens not in reply:
        raise SystemExit(f"a reply is not whole: {reply[-400:]!r}")
    return elapsed_s


@contextlib.contextmanager
def rate(name: str, count: int, gateway: psutil.Process) -> Iterator[None]:
    started, cpu_s = time.perf_counter(), sum(gateway.cpu_times()[:2])
    yield
    elapsed_s, cpu_s = time.perf_counter() - started, sum(gateway.cpu_times()[:2]) - cpu_s
    print(
        f"{name}: {count / elapsed_s:,.1f} a second; "
        f"{1e3 * cpu_s / count:.3g} ms of the gateway's CPU time each"
    )


async def first_token_without_gateway(channels: Channels, address: str) -> float:
    start = DecodeRequest.Start(plan=Plan(tokens=range(32)), sampling=Sampling(max_tokens=1))
    started, method = time.perf_counter(), DecodeServiceStub(channels.to(address)).Decode
    call = StreamCall(address, method, channels, DecodeRequest(start=start))
    with contextlib.closing(call):
        while not (await call.receive()).HasField("token"):
            pass
        return time.perf_counter() - started


async def latency(port: int, decoder: str, count: int) -> None:
    channels = Channels(FleetSettings())
    direct_s = statistics.median(
        [await first_token_without_gateway(channels, decoder) for _ in range(count)]
    )
    times_s = [await send(port, request(PROMPT, 1, salt), 1) for salt in range(count)]
    median, p99 = (np.percentile(times_s, [50, 99]) - direct_s) * 1e3
    print(
        f"latency added to a first token: median {median:.2f} ms, p99 {p99:.2f} ms "
        f"(beyond the {direct_s * 1e3:.2f} ms of calling the worker directly)"
    )


async def photos(port: int, gateway: psutil.Process, size: tuple[int, int], count: int) -> None:
    with Image.open(SAMPLE_PICTURE) as sample:
        pixels = np.asarray(sample.resize(size))
    grain = np.random.default_rng(0).integers(-8, 9, pixels.shape, np.int16)
    file = io.BytesIO()
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}]
    requests = [request(content, 1, salt) for salt in range(count)]  # a new salt makes it unseen

    async def sender() -> None:
        while requests:
            await send(port, requests.pop(), 1)

    name = f"unseen {size[0]}x{size[1]} photos of {file.tell() / 1e6:.1f} MB, four at a time"
    with rate(name, count, gateway):
        await asyncio.gather(*(sender() for _ in range(4)))


async def measure(address: str, gateway: psutil.Process, decoder: str, tiny: bool) -> None:
    port = int(address.rpartition(":")[2])
    async with asyncio.timeout(60), httpx.AsyncClient(trust_env=False) as client:
        while not (await client.get(f"http://{address}/health")).is_success:
            await asyncio.sleep(0.05)
    await send(port, request(PROMPT, 8), 8)
    await latency(port, decoder, 3 if tiny else 300)
    streams, tokens = (4, 8) if tiny else (256, 256)
    with rate(f"tokens in {streams} streams", streams * tokens, gateway):
        await asyncio.gather(*(send(port, request(PROMPT, tokens), tokens) for _ in range(streams)))
    await photos(port, gateway, *(((400, 300), 2) if tiny else ((4000, 3000), 24)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer and tiling")
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    options = parser.parse_args()
    config = open_model(options.model, weights=False).checkpoint.config_digest
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    arguments = (options.model, config, sender)
    context.Process(target=instant_workers.serve, args=arguments, daemon=True).start()
    sender.close()
    workers = receiver.recv()
    flags = ("--workers", ",".join(workers), "--grpc-port", "0")
    with service("gateway", options.model, *flags) as gateway:
        uvloop.run(
            measure(gateway.address(), psutil.Process(gateway.pid), workers[-1], options.tiny)
        )


if __name__ == "__main__":
    main()
