"""Times the CPU kernels, on SmolVLM-256M's shapes and beside PyTorch in float32 where they apply.

Usage: python benchmarks/cpu_kernels.py [section ...] [--threads N] [--instruction-set NAME]
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.synchronize import Event

import torch
import torch.nn.functional as F
from torch import Tensor

from epd_kernels.cpu import CpuKernels
from epd_kernels.cpu.runtime import Recording
from epd_kernels.ops import (
    DeltaGates,
    Int4Weight,
    PagedBatch,
    SamplingBatch,
    StateBatch,
    Weight,
)
from epd_kernels.quantization import to_fp8, to_int8

Call = Callable[[], object]
LAYERS, HIDDEN, HEADS, KV_HEADS, DIM, MLP, VOCABULARY, BLOCK = 30, 576, 9, 3, 64, 1536, 49280, 16


def elapsed_ms(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def best_ms(call: Call, repeats: int = 12) -> float:
    time.sleep(0.02)  # PyTorch's threads spin for a while after their last operation
    return min(elapsed_ms(call) for _ in range(repeats))


def weight(outputs: int, inputs: int) -> Tensor:
    return torch.randn(outputs, inputs).div(inputs**0.5).bfloat16()


class LanguageModel:
    """The kernel calls of a step. Every layer has its own copy of the weights."""

    def __init__(self, kernels: CpuKernels) -> None:
        qkv, out = weight((HEADS + 2 * KV_HEADS) * DIM, HIDDEN), weight(HIDDEN, HIDDEN)
        up, down, head = weight(2 * MLP, HIDDEN), weight(HIDDEN, MLP), weight(VOCABULARY, HIDDEN)
        start = time.perf_counter()
        linear, gated = kernels.linear, kernels.gated_linear
        self.layers = [
            (linear(qkv), linear(out), gated(up, None, "silu"), linear(down)) for _ in range(LAYERS)
        ]
        self.head = linear(head)
        self.packing_s = time.perf_counter() - start
        self.kernels, self.norm = kernels, kernels.rms_norm(torch.ones(HIDDEN), 1e-5)
        self.weight_bytes = self.head.weight_bytes + sum(
            part.weight_bytes for layer in self.layers for part in layer
        )

    def step(self, sequences: int, queries: int, context: int) -> Call:
        tokens, blocks = sequences * queries, -(-context // BLOCK)
        pools = torch.full((sequences * blocks, LAYERS, 2, KV_HEADS, BLOCK, DIM), 0.1).unbind(1)
        tables = torch.randperm(sequences * blocks, dtype=torch.int32).view(sequences, blocks)
        positions = torch.arange(context - queries, context)
        slots = (tables[:, positions // BLOCK] * BLOCK + positions % BLOCK).flatten().int()
        starts = torch.arange(0, tokens + 1, queries, dtype=torch.int32)
        lengths = torch.full((sequences,), context, dtype=torch.int32)
        batch = PagedBatch(starts, lengths, tables, queries, context)
        embeddings, angles = torch.randn(tokens, HIDDEN), torch.rand(tokens, DIM // 2)

        def run() -> Tensor:
            x = embeddings
            for (qkv, out, up, down), pool in zip(self.layers, pools, strict=True):
                fused = qkv(self.norm(x)).view(tokens, -1, DIM)
                q, k, v = fused.split_with_sizes((HEADS, KV_HEADS, KV_HEADS), 1)
                q = self.kernels.rope_write_kv(q, k, v, angles, angles, pool, slots)
                x = out(self.kernels.paged_attention(q, pool, batch, 0.125).view(tokens, -1), x)
                x = down(up(self.norm(x)), x)
            return self.head(self.norm(x[queries - 1 :: queries]))

        return run


def vision_tile(kernels: CpuKernels) -> Call:
    qkv = kernels.linear(weight(2304, 768), torch.zeros(2304))
    out = kernels.linear(weight(768, 768), torch.zeros(768))
    up = kernels.linear(weight(3072, 768), torch.zeros(3072), "gelu_tanh")
    down = kernels.linear(weight(768, 3072), torch.zeros(768))
    norm = kernels.layer_norm(torch.ones(768), torch.zeros(768), 1e-6)
    patches, starts = torch.randn(1024, 768), torch.tensor([0, 1024], dtype=torch.int32)

    def run() -> Tensor:
        x = patches
        for _ in range(12):
            q, k, v = qkv(norm(x)).view(1024, 3, 12, 64).unbind(1)
            x = out(kernels.varlen_attention(q, k, v, starts, 1024, 0.125).view(1024, 768), x)
            x = down(up(norm(x)), x)
        return x

    return run


def compare(name: str, flops: float, ours: Call, *theirs: Call) -> None:
    rounds = [(best_ms(ours, 5), min(best_ms(call, 5) for call in theirs)) for _ in range(3)]
    rate, peer = (flops / min(times) / 1e6 for times in zip(*rounds, strict=True))
    print(f"{name}: {rate:.0f} GFLOP/s, PyTorch {peer:.0f} ({rate / peer:.2f}x)")


def matmul(kernels: CpuKernels) -> None:
    shapes = [(1024, 768, 2304), (1024, 3072, 768), (64, 12288, 576), (256, 576, 3072)]
    for rows, inputs, outputs in shapes:
        w, x = weight(outputs, inputs), torch.randn(rows, inputs)
        peers = [partial(F.linear, x, w.float())]
        if torch.backends.mkldnn.is_available():
            packed = torch.ops.mkldnn._reorder_linear_weight(w.float(), rows)
            onednn = torch.ops.mkldnn._linear_pointwise
            peers.append(partial(onednn, x, packed, None, "none", [], ""))
        name = f"linear, {rows} rows, {inputs} to {outputs}"
        compare(name, 2 * rows * inputs * outputs, partial(kernels.linear(w), x), *peers)


def vision(kernels: CpuKernels) -> None:
    q, k, v = torch.randn(1024, 3, 12, 64).unbind(1)
    starts = torch.tensor([0, 1024], dtype=torch.int32)
    ours = partial(kernels.varlen_attention, q, k, v, starts, 1024, 0.125)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    theirs = partial(F.scaled_dot_product_attention, q, k, v)
    compare("vision attention", 4 * 1024 * 1024 * 768, ours, theirs)
    print(f"vision tile: {best_ms(vision_tile(kernels), 3):.0f} ms")


def steps(kernels: CpuKernels) -> None:
    model = LanguageModel(kernels)
    print(f"packing {model.weight_bytes / 1e6:.0f} MB: {model.packing_s:.2f} s")
    memory = torch.ones(model.weight_bytes // 4)
    print(f"torch.sum over as many bytes: {best_ms(memory.sum):.1f} ms")
    for sequences, context in [(1, 50), (1, 1000), (1, 8000), (8, 100), (16, 100), (8, 1000)]:
        step_ms = best_ms(model.step(sequences, 1, context))
        print(f"decode, {sequences} sequences of {context}: {step_ms:.1f} ms")
    for queries, context in [(64, 64), (512, 512), (256, 4000)]:
        step_ms = best_ms(model.step(1, queries, context), 3)
        print(f"prefill, last {queries} tokens of {context}: {step_ms:.0f} ms")


def replay_ms(kernels: CpuKernels, computations: Sequence[Callable[[], Tensor]]) -> list[float]:
    """The best time of each one's replays. They take turns, so that noise falls on all alike."""
    recordings = [kernels.record(compute) for compute in computations]

    def replay(recording: Recording) -> Tensor:
        return recording.launch()()

    rounds: list[list[float]] = []
    deadline = time.perf_counter() + 2
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([elapsed_ms(partial(replay, recording)) for recording in recordings])
    return [min(times) for times in zip(*rounds, strict=True)]


def run_layers(layers: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    return [layer(x) for layer in layers][-1]


def random_int4(like: Tensor) -> Int4Weight:
    outputs, inputs = like.shape
    nibbles = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    zeros = torch.randint(16, (outputs, inputs // 128), dtype=torch.uint8)
    return Int4Weight(nibbles, zeros, torch.full(zeros.shape, inputs**-0.5 / 8), 128)


FORMATS: dict[str, Callable[[Tensor], Weight]] = {
    "bf16": Tensor.bfloat16,
    "int8": to_int8,
    "fp8": to_fp8,
    "4 bits": random_int4,
}


class Mlp:
    def __init__(self, kernels: CpuKernels, up: Weight, down: Weight) -> None:
        self.up, self.down = kernels.gated_linear(up, None, "silu"), kernels.linear(down)
        self.weight_bytes = self.up.weight_bytes + self.down.weight_bytes

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x), x)


class Mixture:
    EXPERTS, ACTIVE = 32, 8

    def __init__(self, kernels: CpuKernels, up: Weight, down: Weight, hidden: int) -> None:
        self.kernels, self.router = kernels, kernels.linear(weight(self.EXPERTS, hidden))
        self.up = kernels.grouped_linear([up] * self.EXPERTS, "silu")
        self.down = kernels.grouped_linear([down] * self.EXPERTS)

    def __call__(self, x: Tensor) -> Tensor:
        routing = self.kernels.route(self.router(x), self.ACTIVE, renormalise=True)
        hidden = self.up(x[:, None].expand(-1, self.ACTIVE, -1), routing.experts)
        return self.kernels.combine(self.down(hidden, routing.experts), routing.weights, x)


def formats(kernels: CpuKernels) -> None:
    up, down = weight(2 * 3072, 1024), weight(1024, 3072)
    narrowed = [(narrow(up), narrow(down)) for narrow in FORMATS.values()]
    stacks = [[Mlp(kernels, *weights) for _ in range(24)] for weights in narrowed]
    sizes = [sum(mlp.weight_bytes for mlp in stack) / 1e6 for stack in stacks]
    print(f"24 MLPs, 1024 to 3072 and back, in {', '.join(FORMATS)}")
    print(f"MB: {', '.join(f'{size:.0f} ({size / sizes[0]:.1%})' for size in sizes)}")
    for rows in (1, 4, 16, 256):
        x = torch.randn(rows, 1024)
        times = replay_ms(kernels, [partial(run_layers, stack, x) for stack in stacks])
        print(f"{rows} rows, ms: {', '.join(f'{ms:.1f} ({times[0] / ms:.2f}x)' for ms in times)}")


def experts(kernels: CpuKernels) -> None:
    hidden, width = 1024, 512
    for name in ("bf16", "4 bits"):
        small, large = (
            (FORMATS[name](weight(2 * size, hidden)), FORMATS[name](weight(hidden, size)))
            for size in (width, width * Mixture.ACTIVE)
        )
        mixtures = [Mixture(kernels, *small, hidden) for _ in range(8)]
        dense = [Mlp(kernels, *large) for _ in mixtures]
        for rows in (1, 256):
            x = torch.randn(rows, hidden)
            calls = [partial(run_layers, mixtures, x), partial(run_layers, dense, x)]
            ours, peer = replay_ms(kernels, calls)
            print(f"experts in {name}, {rows} rows: {ours:.1f} ms, {ours / peer:.2f}x dense")


def recurrent(kernels: CpuKernels) -> None:
    heads, dim, channels = 32, 128, 8192
    for layers, tokens in [(24, 1), (1, 512)]:
        targets = torch.tensor([-1] * (tokens - 1) + [1], dtype=torch.int32)
        starts = torch.tensor([0, tokens], dtype=torch.int32)
        batch = StateBatch(starts, starts[:1], targets)
        x, taps = torch.randn(tokens, channels), torch.randn(4, channels)
        q, k, v = x.view(tokens, -1, dim).split_with_sizes((heads // 2, heads // 2, heads), 1)
        gates = DeltaGates(x[:, :heads], x[:, -heads:], torch.rand(heads), torch.rand(heads))
        convs = [
            partial(kernels.causal_conv, taps=taps, states=states, batch=batch)
            for states in torch.randn(layers, 2, 3, channels)
        ]
        rules = [
            partial(kernels.delta_rule, q, k, gates=gates, states=states, batch=batch)
            for states in torch.randn(layers, 2, heads, dim, dim)
        ]
        times = replay_ms(kernels, [partial(run_layers, convs, x), partial(run_layers, rules, v)])
        conv, rule = (ms * 1e3 / layers / tokens for ms in times)
        print(f"a token of {tokens}, microseconds: convolution {conv:.1f}, delta rule {rule:.0f}")


def windows(kernels: CpuKernels) -> None:
    context, heads = 8192, 8
    tables = torch.randperm(context // BLOCK, dtype=torch.int32)[None]
    for dim, queries in itertools.product((256, 512), (1, 256)):
        pool, q = torch.randn(context // BLOCK, 2, 2, BLOCK, dim), torch.randn(queries, heads, dim)
        starts, lengths = torch.tensor([0, queries, context], dtype=torch.int32).split_with_sizes(
            (2, 1)
        )
        batch = PagedBatch(starts, lengths, tables, queries, context)
        attend = partial(kernels.paged_attention, q, pool, batch, dim**-0.5)
        whole, part = replay_ms(kernels, [attend, partial(attend, window=1024)])
        print(f"{queries} of {context}, heads of {dim}: {whole:.2f} ms, window of 1024 {part:.2f}")


def sampling(kernels: CpuKernels) -> None:
    settings = {
        "greedy": (0.0, 0, 1.0),
        "unfiltered": (1.0, 0, 1.0),
        "top-p": (1.0, 0, 0.9),
        "top-k and top-p": (1.0, 50, 0.9),
    }
    for vocabulary in (VOCABULARY, 151936):
        logits, token = torch.randn(1, vocabulary) * 3, torch.zeros(1, dtype=torch.int32)
        calls: dict[str, Call] = {"20 logprobs": partial(kernels.logprobs, logits, token, 20)}
        for name, (temperature, top_k, top_p) in settings.items():
            one = torch.ones(1)
            batch = SamplingBatch(
                one * temperature, token + top_k, one * top_p, one * 0, one.long()
            )
            calls[name] = partial(kernels.sample, logits, batch)
        times = (f"{name} {best_ms(call, 50) * 1e3:.0f}" for name, call in calls.items())
        print(f"a row of {vocabulary} logits, microseconds: {', '.join(times)}")


def encode_until(stop: Event, started: Event, threads: int, instruction_set: str) -> None:
    tile = vision_tile(CpuKernels(threads, instruction_set))
    started.set()
    times = []
    while not stop.is_set():
        times.append(elapsed_ms(tile))
    print(f"vision tile beside decode: median {statistics.median(times):.0f} ms")


def sharing(kernels: CpuKernels) -> None:
    step = LanguageModel(kernels).step(1, 1, 400)

    def report(name: str) -> None:
        times = sorted(elapsed_ms(step) for _ in range(300))
        print(f"decode {name}: median {times[150]:.1f} ms, 99th percentile {times[297]:.1f}")

    report("alone")
    context = multiprocessing.get_context("spawn")
    stop, started = context.Event(), context.Event()
    arguments = (stop, started, torch.get_num_threads(), kernels.instruction_set)
    encoder = context.Process(target=encode_until, args=arguments, daemon=True)
    encoder.start()
    if not started.wait(60):
        raise RuntimeError("the encoder process did not start")
    report("beside a busy vision tower")
    stop.set()
    encoder.join()
    before = time.process_time()
    time.sleep(0.5)
    print(f"CPU while idle: {(time.process_time() - before) / 0.5:.2%}")


def main() -> None:
    runs = (matmul, vision, steps, formats, experts, recurrent, windows, sampling, sharing)
    sections = {run.__name__: run for run in runs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--instruction-set")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    torch.set_num_threads(options.threads)
    kernels = CpuKernels(options.threads, options.instruction_set)
    print(f"{kernels.instruction_set}, {options.threads} threads")
    for name in options.sections or sections:
        sections[name](kernels)


if __name__ == "__main__":
    main()
