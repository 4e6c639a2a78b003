"""Drives workers through their own gRPC stubs, with no gateway in between."""

import contextlib
import queue

import grpc

from epd.fleet.credentials import cluster_token
from epd.keys import fingerprint_digest
from epd.settings import FleetSettings
from epd.v1 import decode_pb2_grpc, plan_pb2, prefill_pb2_grpc, worker_pb2, worker_pb2_grpc
from epd.v1.decode_pb2 import DecodeRequest, Sampling
from epd.v1.prefill_pb2 import PrefillRequest


def authorization():
    return [("authorization", f"Bearer {cluster_token(FleetSettings())}")]


def plan_for(worker, tokens, **fields):
    fingerprint = fingerprint_digest(worker["fingerprints"]["language"])
    return plan_pb2.Plan(**{"fingerprint": fingerprint, "tokens": tokens, **fields})


@contextlib.contextmanager
def conversation(address, stub, method, first):
    """Yields the call, and a function that sends one more message."""
    outbox = queue.Queue()
    outbox.put(first)
    with grpc.insecure_channel(address) as channel:
        call = getattr(stub(channel), method)(iter(outbox.get, None), metadata=authorization())
        try:
            yield call, outbox.put
        finally:
            call.cancel()
            outbox.put(None)


def prefilling(worker, plan):
    start = PrefillRequest(start=PrefillRequest.Start(plan=plan))
    return conversation(worker["address"], prefill_pb2_grpc.PrefillServiceStub, "Prefill", start)


def decoding(worker, plan, max_tokens):
    sampling = Sampling(max_tokens=max_tokens, logprobs=0)
    start = DecodeRequest(start=DecodeRequest.Start(plan=plan, sampling=sampling))
    return conversation(worker["address"], decode_pb2_grpc.DecodeServiceStub, "Decode", start)


def generate(fleet, tokens, max_tokens):
    """Greedy (token, logprob) pairs, with the prompt computed by prefill."""
    (prefill,), (decode,) = fleet.workers("prefill"), fleet.workers("decode")
    plan = plan_for(decode, tokens)
    with decoding(decode, plan, max_tokens) as (call, send):
        assert next(call).reserved.needs_prefill
        with prefilling(prefill, plan) as (progress, _):
            next(message for message in progress if message.finished_tokens == len(tokens) - 1)
            source = plan_pb2.PrefixSource(address=prefill["address"], tokens=len(tokens) - 1)
            send(DecodeRequest(pull=source))
            assert next(call).HasField("running")
        return [(message.token.token, message.token.logprob) for message in call]


def describe(service):
    with grpc.insecure_channel(service.address) as channel:
        stub = worker_pb2_grpc.WorkerServiceStub(channel)
        return stub.Describe(worker_pb2.DescribeRequest(), metadata=authorization()).worker
