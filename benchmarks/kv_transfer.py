"""Times a decode worker's pull of a prompt's KV from a prefill worker, at 1 and 10 times a size.

Usage: python benchmarks/kv_transfer.py [--model NAME] [--tokens N] [--transport nixl]

Both are real processes, which read the EPD_* variables that are set. It then prints how long pulls
of a large model's blocks and states stall the event loop: see loop_stalls.py.
"""

import argparse
import os
import statistics
import sys
import time
from contextlib import closing

import loop_stalls
import uvloop
from launching import service

from epd.fleet.channels import Channels, StreamCall
from epd.keys import fingerprint_digest
from epd.models.registry import open_model
from epd.settings import DEFAULT_MODEL, FleetSettings
from epd.v1.decode_pb2 import DecodeRequest, Sampling
from epd.v1.decode_pb2_grpc import DecodeServiceStub
from epd.v1.plan_pb2 import Plan, PrefixSource
from epd.v1.prefill_pb2 import PrefillRequest
from epd.v1.prefill_pb2_grpc import PrefillServiceStub
from epd.v1.worker_pb2 import DescribeRequest
from epd.v1.worker_pb2_grpc import WorkerServiceStub

ROUNDS = 9


async def pull_s(channels: Channels, decoder: str, plan: Plan, source: PrefixSource) -> float:
    start = DecodeRequest.Start(plan=plan, sampling=Sampling(max_tokens=1))
    method = DecodeServiceStub(channels.to(decoder)).Decode
    with closing(StreamCall(decoder, method, channels, DecodeRequest(start=start))) as decode:
        reserved = (await decode.receive()).reserved
        if reserved.cached_tokens or not reserved.needs_prefill:
            raise SystemExit("decode would not pull the whole prompt")
        started = time.perf_counter()
        decode.send(DecodeRequest(pull=source))
        await decode.receive()
        elapsed_s = time.perf_counter() - started
        await decode.receive()  # its step must not overlap the next pull
    return elapsed_s


async def measure(prefiller: str, decoder: str, tokens: int, values_per_token: int) -> None:
    channels = Channels(FleetSettings())
    stub = WorkerServiceStub(channels.to(decoder))
    fields = (
        await stub.Describe(DescribeRequest(), metadata=channels.metadata)
    ).worker.language.fields
    token_bytes = values_per_token * (4 if fields["dtype"] == "float32" else 2)
    medians_s = []
    for length in (tokens, 10 * tokens):
        plan = Plan(fingerprint=fingerprint_digest(fields), tokens=[5] * (length + 1))
        method = PrefillServiceStub(channels.to(prefiller)).Prefill
        start = PrefillRequest(start=PrefillRequest.Start(plan=plan))
        with closing(StreamCall(prefiller, method, channels, start)) as prefill:
            while (await prefill.receive()).finished_tokens < length:
                pass
            source = PrefixSource(address=prefiller, tokens=length)
            times_s = [await pull_s(channels, decoder, plan, source) for _ in range(ROUNDS)]
        medians_s.append(median_s := statistics.median(times_s))
        size = length * token_bytes
        print(
            f"{length} tokens, {size / 1e6:.1f} MB: median {median_s * 1e3:.1f} ms "
            f"({median_s / medians_s[0]:.1f}x), {size / median_s / 1e9:.2f} GB/s"
        )


def time_workers(model: str, tokens: int, fleet: FleetSettings) -> None:
    values = open_model(model).language.kv_values_per_token
    way = ("--transport", fleet.transport, *(() if fleet.cuda_ipc else ("--no-cuda-ipc",)))
    always_pull = ("--no-enable-prefix-caching", "--max-local-prefill-tokens", "0")
    with (
        service("prefill", model, *way) as prefill,
        service("decode", model, *way, *always_pull) as decode,
    ):
        uvloop.run(measure(prefill.address(), decode.address(), tokens, values))
    sys.stdout.flush()  # other processes print next


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=352, help="default: a photo of five tiles")
    parser.add_argument(
        "--transport", choices=("grpc", "nixl"), default=os.getenv("EPD_TRANSPORT", "grpc")
    )
    parser.add_argument("--no-cuda-ipc", action="store_true")
    parser.add_argument("--stalls-only", action="store_true", help="needs no model")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    fleet = FleetSettings(transport=options.transport, cuda_ipc=not options.no_cuda_ipc)
    if not options.stalls_only:
        time_workers(options.model, options.tokens, fleet)
    loop_stalls.report(loop_stalls.TINY_CASES if options.tiny else loop_stalls.CASES, fleet)


if __name__ == "__main__":
    main()
