"""Times the Triton kernels at published shapes, beside PyTorch and the card's memory bandwidth.

    python benchmarks/triton_kernels.py                    # on a GPU
    python benchmarks/triton_kernels.py matmul attention   # only the groups that have a target
    python benchmarks/triton_kernels.py --tiny             # the same code in Triton's interpreter

Each result is checked against PyTorch's before it is timed. A missed target is reported, and
does not change the exit status.
"""

import argparse
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from epd_kernels import backends
from epd_kernels.ops import (
    DeltaGates,
    Fp8Weight,
    Int4Weight,
    Kernels,
    PagedBatch,
    SamplingBatch,
    StateBatch,
    Weight,
)
from epd_kernels.quantization import widen
from epd_kernels.reference import ReferenceKernels

BLOCK_SIZE = 16


@dataclass(frozen=True)
class Shapes:
    heads: int
    kv_heads: int
    dim: int
    mlp: int
    vocabulary: int
    decode: Sequence[tuple[int, int]]  # (sequences, context)
    prefill: Sequence[tuple[int, int]]  # (queries, context)
    vision: Sequence[tuple[int, int, int, int]]  # (segments, length, heads, dim)
    wide_heads: Sequence[tuple[int, int, int, int]]  # (heads, KV heads, dim, window or 0)
    experts: tuple[int, int, int, int]  # (experts, chosen, hidden, inner)
    delta: tuple[int, int, int]  # (key heads, heads, dim)
    recurrences: Sequence[tuple[int, int]]  # (sequences, tokens of each)
    rows: Sequence[int]
    matmul_rows: Sequence[int]
    cold_bytes: int  # many times the L2 cache


# Qwen2.5-VL-7B, with Qwen3.5's and Gemma 4's wide heads, and Qwen3.5's experts and delta rule.
PUBLISHED = Shapes(
    heads=28,
    kv_heads=4,
    dim=128,
    mlp=18944,
    vocabulary=152064,
    decode=[(1, 131072), (16, 8192), (64, 2048), (256, 1024)],
    prefill=[(2048, 2048), (8192, 8192), (2048, 16384)],
    vision=[(8, 729, 16, 72), (1, 4096, 16, 80), (64, 64, 16, 80)],
    wide_heads=[(16, 2, 256, 0), (32, 16, 256, 1024), (32, 4, 512, 0)],
    experts=(256, 8, 2048, 512),
    delta=(16, 32, 128),
    recurrences=[(1, 1), (64, 1), (1, 2048)],
    rows=[1, 16, 64, 256, 4096],
    matmul_rows=[1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192],
    cold_bytes=1 << 30,
)
TINY = Shapes(
    heads=4,
    kv_heads=2,
    dim=16,
    mlp=96,
    vocabulary=300,
    decode=[(2, 32)],
    prefill=[(16, 32)],
    vision=[(2, 9, 1, 72)],
    wide_heads=[(1, 1, 256, 16)],
    experts=(2, 1, 32, 16),
    delta=(1, 1, 16),
    recurrences=[(1, 2)],
    rows=[2],
    matmul_rows=[2],
    cold_bytes=1 << 10,
)


@dataclass(frozen=True)
class Target:
    rival: str
    margin: float  # how much longer than its time ours may take


CUBLAS, FLASH_ATTENTION = Target("cuBLAS", 0.15), Target("flash attention", 0.2)


@dataclass(frozen=True)
class Row:
    case: str
    ours_s: float
    pytorch_s: float
    bytes_read: int = 0  # given where memory is the limit
    target: Target | None = None


@dataclass(frozen=True)
class Bench:
    kernels: Kernels
    shapes: Shapes
    timed: bool

    @property
    def oracle(self) -> Kernels:
        return ReferenceKernels(self.kernels.device, self.kernels.dtype)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.kernels.device, dtype=self.kernels.dtype)

    def ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.kernels.device, dtype=torch.int32)

    def copies(self, size_bytes: int) -> range:
        """Enough copies of an input that, taken in turn, none is still in the cache."""
        return range(-(-self.shapes.cold_bytes // size_bytes))

    def seconds(self, calls: Sequence[Callable[[], object]]) -> float:
        """The median time of a call. On a card they replay from a graph, as in decode."""
        if not self.timed:
            calls[0]()
            return math.nan
        started = time.perf_counter()
        for call in calls:
            call()
        if self.kernels.device.type != "cuda":
            return (time.perf_counter() - started) / len(calls)
        count = len(calls) * -(-10 // len(calls))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in itertools.islice(itertools.cycle(calls), count):
                call()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        spans_ms: list[float] = [a.elapsed_time(b) for a, b in itertools.pairwise(events)]
        return statistics.median(spans_ms) / 1e3 / count

    def compare(
        self, ours: Sequence[Callable[[], Tensor]], theirs: Sequence[Callable[[], Tensor]]
    ) -> tuple[float, float]:
        check(ours[0](), theirs[0]())
        return self.seconds(ours), self.seconds(theirs)

    def bandwidth(self) -> float:
        """Bytes a second: the better of a plain read and a copy."""
        source = torch.ones(self.shapes.cold_bytes // 4, device=self.kernels.device)
        copy = partial(torch.empty_like(source).copy_, source)
        return source.nbytes / min(self.seconds([source.sum]), self.seconds([copy]) / 2)

    def paged_attention(
        self, sequences: int, queries: int, context: int, window: int = 0
    ) -> tuple[float, float]:
        """Ours reads shuffled pages. PyTorch gets the same keys and values, contiguous."""
        # This imports Triton, which must wait until `main` has chosen the interpreter or not.
        from torch.nn.attention.bias import causal_lower_right

        heads, kv_heads, dim = self.shapes.heads, self.shapes.kv_heads, self.shapes.dim
        q = self.normal(sequences, queries, heads, dim)
        pool = self.normal(sequences * context // BLOCK_SIZE, 2, kv_heads, BLOCK_SIZE, dim)
        tables = torch.randperm(len(pool), device=q.device).view(sequences, -1)
        k, v = pool[tables].permute(2, 0, 3, 1, 4, 5).flatten(3, 4).contiguous()
        starts = self.ints(range(0, sequences * queries + 1, queries))
        batch = PagedBatch(starts, self.ints([context] * sequences), tables.int(), queries, context)
        ours = partial(
            self.kernels.paged_attention,
            q.flatten(0, 1),
            pool,
            batch,
            dim**-0.5,
            window=window or None,
            plans={},  # made once, as for all of a model's layers
        )
        if window:  # for decode, where it leaves one run of keys
            k, v = (x[:, :, -window:].contiguous() for x in (k, v))

        def theirs() -> Tensor:
            if queries == 1:  # a group's heads as the rows of one, which shares their loads
                return F.scaled_dot_product_attention(q.view(sequences, kv_heads, -1, dim), k, v)
            mask = causal_lower_right(queries, context)
            return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask).transpose(1, 2)

        if queries > 1:  # every fused kernel of PyTorch's takes this form
            k, v = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))
        return self.compare([ours], [theirs])

    def attention_rows(self) -> Iterator[Row]:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        token_bytes = 2 * self.shapes.kv_heads * self.shapes.dim * self.kernels.dtype.itemsize
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for sequences, context in self.shapes.decode:
                times = self.paged_attention(sequences, 1, context)
                case = f"decode attention, {sequences} x {context}"
                yield Row(case, *times, sequences * context * token_bytes, FLASH_ATTENTION)
            for queries, context in self.shapes.prefill:
                times = self.paged_attention(1, queries, context)
                case = f"prefill attention, last {queries} of {context}"
                yield Row(case, *times, target=FLASH_ATTENTION)
            for segments, length, heads, dim in self.shapes.vision:
                times = self.varlen_attention(segments, length, heads, dim)
                case = f"vision attention, {segments} x {length}, heads of {dim}"
                yield Row(case, *times, target=FLASH_ATTENTION)

    def wide_attention_rows(self) -> Iterator[Row]:
        (sequences, context), (queries, prompt) = self.shapes.decode[-1], self.shapes.prefill[0]
        for heads, kv_heads, dim, window in self.shapes.wide_heads:
            shapes = replace(self.shapes, heads=heads, kv_heads=kv_heads, dim=dim)
            bench, name = replace(self, shapes=shapes), f"heads of {dim}"
            seen = window or context
            yield Row(
                f"decode attention, {name}, {sequences} x {seen}{' (window)' * bool(window)}",
                *bench.paged_attention(sequences, 1, context + window, window),
                bytes_read=sequences * seen * 2 * kv_heads * dim * self.kernels.dtype.itemsize,
            )
            if not window:
                times = bench.paged_attention(1, queries, prompt)
                yield Row(f"prefill attention, {name}, {queries}", *times)

    def varlen_attention(
        self, segments: int, length: int, heads: int, dim: int
    ) -> tuple[float, float]:
        qkv = self.normal(3, segments, length, heads, dim)
        q, k, v = qkv.flatten(1, 2)
        starts = self.ints(range(0, segments * length + 1, length))
        return self.compare(
            [partial(self.kernels.varlen_attention, q, k, v, starts, length, dim**-0.5)],
            [lambda: F.scaled_dot_product_attention(*qkv.transpose(2, 3)).transpose(1, 2)],
        )

    def matmul_rows(self) -> Iterator[Row]:
        shapes, hidden = self.shapes, self.shapes.heads * self.shapes.dim
        yield from self.layer_rows("qkv", hidden + 2 * shapes.kv_heads * shapes.dim, hidden)
        yield from self.layer_rows("attention's output", hidden, hidden)
        yield from self.layer_rows("gate and up", 2 * shapes.mlp, hidden, gated=True)
        yield from self.layer_rows("down", hidden, shapes.mlp)

    def layer_rows(
        self, name: str, outputs: int, inputs: int, *, gated: bool = False
    ) -> Iterator[Row]:
        """PyTorch's time is that of the product alone, where ours includes the gate."""
        weight = self.normal(outputs, inputs) * inputs**-0.5
        weights = [weight.clone() for _ in self.copies(weight.nbytes)]
        layers = [
            self.kernels.gated_linear(w, None, "silu") if gated else self.kernels.linear(w)
            for w in weights
        ]
        for rows in self.shapes.matmul_rows:
            x = self.normal(rows, inputs)
            check(layers[0](x), (gated_linear if gated else F.linear)(x, weight))
            yield Row(
                f"matmul, {name}, {rows} rows",
                self.seconds([partial(layer, x) for layer in layers]),
                self.seconds([partial(F.linear, x, w) for w in weights]),
                weight.nbytes * (rows <= 64),
                CUBLAS,
            )

    def narrow_weights(self, outputs: int, inputs: int) -> dict[str, tuple[Weight, int]]:
        """In groups of 128, each with its bytes."""
        scales = (self.normal(outputs, -(-inputs // 128)).abs().float() + 1) * inputs**-0.5 / 8
        values = self.normal(outputs, inputs).to(torch.float8_e4m3fn)
        nibbles = torch.randint(256, (outputs, inputs // 2), device=scales.device).byte()
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        return {
            "fp8": (Fp8Weight(values, scales, 128), values.nbytes + scales.nbytes),
            "int4": (Int4Weight(nibbles, zeros, scales, 128), nibbles.nbytes + scales.nbytes),
        }

    def narrow_matmul_rows(self) -> Iterator[Row]:
        """PyTorch gets the same weights, already widened."""
        outputs, inputs = self.shapes.mlp, self.shapes.heads * self.shapes.dim
        for name, (weight, size_bytes) in self.narrow_weights(outputs, inputs).items():
            layers = [self.kernels.linear(weight) for _ in self.copies(size_bytes)]
            dense = [
                widen(weight).to(self.kernels.dtype) for _ in self.copies(2 * outputs * inputs)
            ]
            for rows in self.shapes.rows:
                x = self.normal(rows, inputs)
                times = self.compare(
                    [partial(layer, x) for layer in layers],
                    [partial(F.linear, x, w) for w in dense],
                )
                yield Row(f"matmul, {name}, {rows} rows", *times, size_bytes * (rows <= 64))

    def expert_rows(self) -> Iterator[Row]:
        """From the router's logits to the sum. PyTorch runs a dense MLP of the active size."""
        count, k, hidden, inner = self.shapes.experts
        ups = self.normal(count, 2 * inner, hidden) * hidden**-0.5
        downs = self.normal(count, hidden, inner) * inner**-0.5
        ours, oracle = (experts(kernels, ups, downs, k) for kernels in (self.kernels, self.oracle))
        up, down = ups[:k].flatten(0, 1), downs[:k].transpose(0, 1).flatten(1)
        for rows in self.shapes.rows:
            x = self.normal(rows, hidden)
            turns = self.copies(k * (ups[0].nbytes + downs[0].nbytes))
            logits = [self.normal(rows, count).float() for _ in turns]
            check(ours(x, logits[0]), oracle(x, logits[0]))
            used = len(logits[0].topk(k).indices.unique())
            yield Row(
                f"experts, {rows} rows (PyTorch: a dense MLP)",
                self.seconds([partial(ours, x, each) for each in logits]),
                self.seconds([partial(dense_mlp, x, up, down)]),
                used * (ups[0].nbytes + downs[0].nbytes) * (rows <= 64),
            )

    def recurrence_rows(self) -> Iterator[Row]:
        """PyTorch has neither operation, so it only copies each sequence's state."""
        key_heads, heads, dim = self.shapes.delta
        channels = (2 * key_heads + heads) * dim
        for sequences, length in self.shapes.recurrences:
            tokens = sequences * length
            starts, targets = self.ints(range(0, tokens + 1, length)), self.ints([-1] * tokens)
            targets[length - 1 :: length] = self.ints(range(sequences, 2 * sequences))
            batch = StateBatch(starts, self.ints(range(sequences)), targets)
            x, taps = self.normal(tokens, channels), self.normal(4, channels).float()
            qkv = x.view(tokens, -1, dim).split([key_heads, key_heads, heads], dim=1)
            rates, bias = self.normal(2, heads).float().abs()
            gates = DeltaGates(self.normal(tokens, heads), self.normal(tokens, heads), rates, bias)
            for name, inputs, shape in [
                ("causal_conv", (x, taps), (3, channels)),
                ("delta_rule", (*qkv, gates), (heads, dim, dim)),
            ]:
                # Zeros, because the order within a state is each backend's own.
                states = taps.new_zeros((2 * sequences, *shape))
                ours = partial(getattr(self.kernels, name), *inputs, states, batch)
                check(ours(), getattr(self.oracle, name)(*inputs, states, batch))
                yield Row(
                    f"{name}, {sequences} x {length} (PyTorch: a copy)",
                    self.seconds([ours]),
                    self.seconds([partial(states[sequences:].copy_, states[:sequences])]),
                    states.nbytes * (length == 1),
                )

    def sampling_rows(self) -> Iterator[Row]:
        for rows, (name, temperature, top_p) in itertools.product(
            self.shapes.rows[:3], [("greedy", 0.0, 1.0), ("top_p 0.9", 1.0, 0.9)]
        ):
            logits = 3 * self.normal(rows, self.shapes.vocabulary).float()
            ones, keys = logits.new_ones(rows), self.ints(range(rows)).long()
            batch = SamplingBatch(
                temperature * ones, self.ints([0] * rows), top_p * ones, 0 * ones, keys
            )
            ours = partial(self.kernels.sample, logits, batch)
            theirs = partial(torch.sort if temperature else torch.argmax, logits, dim=1)
            case = f"sample, {name}, {rows} rows (PyTorch: {'sort' if temperature else 'argmax'})"
            yield Row(case, self.seconds([ours]), self.seconds([theirs]))


GROUPS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "attention": Bench.attention_rows,
    "wide-attention": Bench.wide_attention_rows,
    "matmul": Bench.matmul_rows,
    "narrow-matmul": Bench.narrow_matmul_rows,
    "experts": Bench.expert_rows,
    "recurrences": Bench.recurrence_rows,
    "sampling": Bench.sampling_rows,
}


def check(actual: Tensor, expected: Tensor) -> None:
    expected = expected.float()
    error = (actual.float().view(expected.shape) - expected).norm() / expected.norm()
    if not error < 0.02:
        raise SystemExit(f"a kernel disagrees with PyTorch: relative error {error:.3g}")


def experts(
    kernels: Kernels, ups: Tensor, downs: Tensor, k: int
) -> Callable[[Tensor, Tensor], Tensor]:
    up, down = kernels.grouped_linear(ups.unbind(), "silu"), kernels.grouped_linear(downs.unbind())

    def run(x: Tensor, logits: Tensor) -> Tensor:
        routing = kernels.route(logits, k, renormalise=True)
        inner = up(x[:, None].expand(-1, k, -1), routing.experts)
        return kernels.combine(down(inner, routing.experts), routing.weights)

    return run


def dense_mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(gated_linear(x, up), down)


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    gate, value = F.linear(x, weight).chunk(2, dim=1)
    return F.silu(gate) * value


def line(row: Row, bandwidth: float, *, judge: bool) -> str:
    of_pytorch, of_bandwidth = row.pytorch_s / row.ours_s, row.bytes_read / row.ours_s / bandwidth
    target = ""
    if row.target:
        met = row.ours_s <= row.pytorch_s * (1 + row.target.margin)
        verdict = ("met" if met else "MISSED") if judge else "not judged"
        target = f"within {row.target.margin:.0%} of {row.target.rival}: {verdict}"
    share = f"{of_bandwidth:.0%}" if row.bytes_read else ""
    times = f"{row.ours_s * 1e6:>10.1f}{row.pytorch_s * 1e6:>12.1f}"
    return f"{row.case:<56}{times}{of_pytorch:>12.0%}{share:>14}  {target}".rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the Triton kernels beside PyTorch.")
    parser.add_argument("--tiny", action="store_true", help="check the script itself, on a CPU")
    parser.add_argument("--no-timing", action="store_true", help="only compile and check each case")
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all")
    arguments = parser.parse_args()
    tiny = arguments.tiny
    if unknown := [name for name in arguments.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}; choose from {', '.join(GROUPS)}")
    os.environ["TRITON_INTERPRET"] = str(int(tiny))
    if not tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --tiny runs without one")
    device, dtype = ("cpu", torch.float32) if tiny else ("cuda", torch.bfloat16)
    torch.manual_seed(0)
    kernels = backends.load("triton", torch.device(device), dtype, exact=True, threads=1)
    bench = Bench(kernels, TINY if tiny else PUBLISHED, timed=not arguments.no_timing)
    rows = (row for name in arguments.groups or GROUPS for row in GROUPS[name](bench))
    if not bench.timed:
        print(f"{len(list(rows))} cases ran, and none disagreed with PyTorch.")
        return
    bandwidth = bench.bandwidth()
    if tiny:
        print("Tiny shapes in Triton's interpreter: these numbers say nothing about speed.")
    else:
        print(f"{torch.cuda.get_device_name()}, {kernels.device_class}, torch {torch.__version__}")
    print(f"Measured memory bandwidth: {bandwidth / 1e9:.0f} GB/s\n")
    print(
        f"{'':<56}{'ours, us':>10}{'PyTorch, us':>12}{'of PyTorch':>12}{'of bandwidth':>14}  target"
    )
    for row in rows:
        print(line(row, bandwidth, judge=not tiny), flush=True)


if __name__ == "__main__":
    main()
