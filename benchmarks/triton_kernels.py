"""Times the Triton kernels at 7B shapes, beside PyTorch and the card's memory bandwidth.

    python benchmarks/triton_kernels.py          # on a GPU
    python benchmarks/triton_kernels.py --tiny   # the same code in Triton's interpreter

Each result is checked against PyTorch's before it is timed. A missed target is reported, and
does not change the exit status.
"""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from epd_kernels import backends
from epd_kernels.ops import Kernels, PagedBatch, SamplingBatch

DECODE_TARGET = 0.8  # of memory bandwidth
PREFILL_TARGET = 0.9  # of the speed of PyTorch's fused attention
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
    rows: Sequence[int]
    cold_bytes: int  # many times the L2 cache


QWEN_7B = Shapes(
    heads=28,
    kv_heads=4,
    dim=128,
    mlp=18944,
    vocabulary=152064,
    decode=[(1, 131072), (16, 8192), (64, 2048), (256, 1024)],
    prefill=[(2048, 2048), (8192, 8192), (2048, 16384)],
    vision=[(8, 729, 16, 72), (1, 4096, 16, 80), (64, 64, 16, 80)],
    rows=[1, 16, 64, 256, 4096],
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
    rows=[2],
    cold_bytes=1 << 10,
)


@dataclass(frozen=True)
class Row:
    case: str
    ours_s: float
    pytorch_s: float
    bytes_read: int = 0  # given where memory is the limit
    bandwidth_target: float = 0
    pytorch_target: float = 0


@dataclass(frozen=True)
class Bench:
    kernels: Kernels
    shapes: Shapes

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.kernels.device, dtype=self.kernels.dtype)

    def ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.kernels.device, dtype=torch.int32)

    def copies(self, size_bytes: int) -> range:
        """Enough copies of an input that, taken in turn, none is still in the cache."""
        return range(-(-self.shapes.cold_bytes // size_bytes))

    def seconds(self, calls: Sequence[Callable[[], object]]) -> float:
        """The median time of a call. On a card they replay from a graph, as in decode."""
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
        expected = theirs[0]().float()
        error = (ours[0]().float().view(expected.shape) - expected).norm() / expected.norm()
        if not error < 0.02:
            raise SystemExit(f"a kernel disagrees with PyTorch: relative error {error:.3g}")
        return self.seconds(ours), self.seconds(theirs)

    def bandwidth(self) -> float:
        """Bytes a second: the better of a plain read and a copy."""
        source = torch.ones(self.shapes.cold_bytes // 4, device=self.kernels.device)
        copy = partial(torch.empty_like(source).copy_, source)
        return source.nbytes / min(self.seconds([source.sum]), self.seconds([copy]) / 2)

    def paged_attention(self, sequences: int, queries: int, context: int) -> tuple[float, float]:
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
        ours = partial(self.kernels.paged_attention, q.flatten(0, 1), pool, batch, dim**-0.5)

        def theirs() -> Tensor:
            if queries == 1:  # a group's heads as the rows of one, which shares their loads
                return F.scaled_dot_product_attention(q.view(sequences, kv_heads, -1, dim), k, v)
            mask = causal_lower_right(queries, context)
            return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask).transpose(1, 2)

        if queries > 1:  # every fused kernel of PyTorch's takes this form
            k, v = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))
        return self.compare([ours], [theirs])

    def attention_rows(self) -> Iterator[Row]:
        token_bytes = 2 * self.shapes.kv_heads * self.shapes.dim * self.kernels.dtype.itemsize
        for sequences, context in self.shapes.decode:
            yield Row(
                f"decode attention, {sequences} x {context}",
                *self.paged_attention(sequences, 1, context),
                bytes_read=sequences * context * token_bytes,
                bandwidth_target=DECODE_TARGET,
            )
        for queries, context in self.shapes.prefill:
            times = self.paged_attention(1, queries, context)
            case = f"prefill attention, last {queries} of {context}"
            yield Row(case, *times, pytorch_target=PREFILL_TARGET)
        for segments, length, heads, dim in self.shapes.vision:
            times = self.varlen_attention(segments, length, heads, dim)
            yield Row(f"vision attention, {segments} x {length}, heads of {dim}", *times)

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
        for name, outputs, inputs in [
            ("qkv", hidden + 2 * shapes.kv_heads * shapes.dim, hidden),
            ("gate and up", 2 * shapes.mlp, hidden),
            ("down", hidden, shapes.mlp),
        ]:
            weight, gated = self.normal(outputs, inputs) * inputs**-0.5, name == "gate and up"
            weights = [weight.clone() for _ in self.copies(weight.nbytes)]
            layers = [
                self.kernels.gated_linear(w, None, "silu") if gated else self.kernels.linear(w)
                for w in weights
            ]
            for rows in shapes.rows:
                x = self.normal(rows, inputs)
                times = self.compare(
                    [partial(layer, x) for layer in layers],
                    [partial(gated_linear if gated else F.linear, x, w) for w in weights],
                )
                yield Row(f"matmul, {name}, {rows} rows", *times, weight.nbytes * (rows <= 64))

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


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    gate, value = F.linear(x, weight).chunk(2, dim=1)
    return F.silu(gate) * value


def line(row: Row, bandwidth: float, *, judge: bool) -> str:
    of_pytorch, of_bandwidth = row.pytorch_s / row.ours_s, row.bytes_read / row.ours_s / bandwidth
    target = ""
    if row.bandwidth_target or row.pytorch_target:
        met = of_bandwidth >= row.bandwidth_target and of_pytorch >= row.pytorch_target
        verdict = ("met" if met else "MISSED") if judge else "not judged"
        measure = "bandwidth" if row.bandwidth_target else "PyTorch"
        target = f"{row.bandwidth_target or row.pytorch_target:.0%} of {measure}: {verdict}"
    share = f"{of_bandwidth:.0%}" if row.bytes_read else ""
    times = f"{row.ours_s * 1e6:>10.1f}{row.pytorch_s * 1e6:>12.1f}"
    return f"{row.case:<48}{times}{of_pytorch:>12.0%}{share:>14}  {target}".rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the Triton kernels beside PyTorch.")
    parser.add_argument("--tiny", action="store_true", help="check the script itself, on a CPU")
    tiny = parser.parse_args().tiny
    os.environ["TRITON_INTERPRET"] = str(int(tiny))
    if not tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --tiny runs without one")
    device, dtype = ("cpu", torch.float32) if tiny else ("cuda", torch.bfloat16)
    torch.manual_seed(0)
    kernels = backends.load("triton", torch.device(device), dtype, exact=True, threads=1)
    bench = Bench(kernels, TINY if tiny else QWEN_7B)
    bandwidth = bench.bandwidth()
    if tiny:
        print("Tiny shapes in Triton's interpreter: these numbers say nothing about speed.")
    else:
        print(f"{torch.cuda.get_device_name()}, {kernels.device_class}, torch {torch.__version__}")
    print(f"Measured memory bandwidth: {bandwidth / 1e9:.0f} GB/s\n")
    print(
        f"{'':<48}{'ours, us':>10}{'PyTorch, us':>12}{'of PyTorch':>12}{'of bandwidth':>14}  target"
    )
    for row in itertools.chain(bench.attention_rows(), bench.matmul_rows(), bench.sampling_rows()):
        print(line(row, bandwidth, judge=not tiny), flush=True)


if __name__ == "__main__":
    main()
