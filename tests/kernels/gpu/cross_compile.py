"""Compiles the Triton kernels for a card that need not be here, and describes the binaries.

The real launchers run on tensors without storage, so each binary has the very constants and
specialisations that serving would give it. Run it without TRITON_INTERPRET:

    python -m tests.kernels.gpu.cross_compile 90

A binary takes seconds, so each format and head size is compiled in one use. `--all` adds the rest.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from epd_kernels.ops import (
    DeltaGates,
    Fp8Weight,
    Int4Weight,
    PagedBatch,
    PenaltyBatch,
    SamplingBatch,
    StateBatch,
)
from epd_kernels.quantization import to_int8, to_w8a8
from epd_kernels.triton import TritonKernels
from epd_kernels.triton.launch import Launcher

META = torch.device("meta")
MULTIPROCESSORS = {80: 108, 89: 142, 90: 132}


@dataclass(frozen=True)
class AbsentCard:
    """All that Triton asks of a driver when it only compiles."""

    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


class Compiler(Launcher):
    def __init__(self, capability):
        super().__init__(META, capability, MULTIPROCESSORS[capability])
        triton.runtime.driver.set_active(AbsentCard(capability))
        self.stage = ""
        self.binaries = {}

    def run(self, kernel, grid, *args, **options):
        binary = kernel.warmup(*args, grid=grid, **options)
        if binary.hash not in self.binaries:
            self.binaries[binary.hash] = {
                "stage": self.stage,
                "options": options,
                **describe(binary),
            }


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx, layouts = binary.asm["ptx"], binary.asm["ttgir"]
    # A wgmma's N is the tile's width, which only says how many sums run side by side.
    mma = re.findall(r"\b((?:wg)?mma)\.\S*?m\d+n\d+(k\d+)(\S*)", ptx)
    return {
        "name": binary.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": binary.metadata.shared,
        "mma": sorted({f"{kind}.{depth}{types}" for kind, depth, types in mma}),
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", layouts))),
        "async_loads": "cp.async" in ptx,
        "fuses_multiply_add": binary.metadata.enable_fp_fusion,
    }


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def integers(*shape, skip=0):
    """A slice of a packed buffer, `skip` elements off alignment."""
    return empty(*shape[:-1], shape[-1] + skip, dtype=torch.int32)[..., skip:]


def singles(*shape):
    return empty(*shape, dtype=torch.float32)


def weight(outputs, inputs, name):
    """In a format such as "dense", "int8", "fp8" or "int4 by 32"."""
    kind, _, size = name.partition(" by ")
    size = int(size or inputs)
    scales = singles(outputs, inputs // size)
    if kind == "fp8":
        return Fp8Weight(empty(outputs, inputs, dtype=torch.float8_e4m3fn), scales, size)
    if kind == "int4":
        nibbles = empty(outputs, inputs // 2, dtype=torch.uint8)
        return Int4Weight(nibbles, scales.to(torch.uint8), scales, size)
    return to_int8(empty(outputs, inputs)) if kind == "int8" else empty(outputs, inputs)


def w8a8(outputs, inputs):
    return to_w8a8(empty(outputs, inputs))


def paged_batch(sequences, query_len, context_len, skip):
    lengths = integers(sequences + 1, skip=skip), integers(sequences, skip=skip)
    tables = integers(sequences, -(-context_len // 16), skip=skip)
    return PagedBatch(*lengths, tables, query_len, context_len)


class LanguageLayer:
    """One layer and the head of a decoder."""

    def __init__(self, kernels, hidden, heads, kv_heads, mlp, vocabulary, layers):
        self.kernels, self.hidden, self.heads = kernels, hidden, (heads, kv_heads, kv_heads)
        self.norm = kernels.rms_norm(empty(hidden), 1e-6)
        self.qkv = kernels.linear(empty(sum(self.heads) * 128, hidden))
        self.out = kernels.linear(empty(hidden, hidden))
        self.up = kernels.gated_linear(empty(2 * mlp, hidden), None, "silu")
        self.down = kernels.linear(empty(hidden, mlp))
        self.head = kernels.linear(empty(vocabulary, hidden), float32_output=True)
        self.pool = empty(50_000, layers, 2, kv_heads, 16, 128, dtype=kernels.dtype)[:, 1]

    def step(self, sequences, query_len, context_len, top=5, skip=0):
        kernels, tokens = self.kernels, sequences * query_len
        x = empty(tokens, self.hidden, dtype=kernels.dtype)
        q, k, v = self.qkv(self.norm(x)).unflatten(1, (-1, 128)).split(self.heads, dim=1)
        angles = empty(tokens, 64, dtype=torch.float32)
        q = kernels.rope_write_kv(q, k, v, angles, angles, self.pool, integers(tokens, skip=skip))
        batch = paged_batch(sequences, query_len, context_len, skip)
        x = self.out(kernels.paged_attention(q, self.pool, batch, 0.1).flatten(1), x)
        logits = self.head(self.down(self.up(x), x)[::query_len])
        floats = empty(sequences + skip, dtype=torch.float32)[skip:]
        keys = empty(sequences + skip, dtype=torch.int64)[skip:]
        settings = SamplingBatch(floats, integers(sequences, skip=skip), floats, floats, keys)
        doubles = empty(sequences + skip, dtype=torch.float64)[skip:]
        counts = integers(256, logits.shape[1])
        penalties = PenaltyBatch(counts, integers(sequences, skip=skip), floats, doubles, doubles)
        kernels.logprobs(logits, kernels.sample(kernels.penalise(logits, penalties), settings), top)


@dataclass
class WideAttention:
    kernels: TritonKernels
    heads: int
    kv_heads: int
    dim: int
    pairs: int
    window: int | None = None

    def step(self, sequences, query_len, context_len, top=None, skip=0):
        kernels, tokens = self.kernels, sequences * query_len
        q, kv = empty(tokens, self.heads, self.dim), empty(tokens, self.kv_heads, self.dim)
        pool, angles = empty(9, 2, self.kv_heads, 16, self.dim), singles(tokens, self.pairs)
        q = kernels.rope_write_kv(q, kv, kv, angles, angles, pool, integers(tokens, skip=skip))
        batch = paged_batch(sequences, query_len, context_len, skip)
        lasts = integers(tokens, skip=skip) if skip % 2 and self.window else None
        kernels.paged_attention(q, pool, batch, 1.0, window=self.window, last_visible=lasts)


class HybridLayer:
    """Qwen3.5's delta rule and experts. The number of experts changes only the router's binary."""

    def __init__(self, kernels):
        self.kernels = kernels
        self.up = kernels.grouped_linear([empty(1024, 2048)] * 2, "silu")
        self.down = kernels.grouped_linear([weight(2048, 512, "int4 by 128")] * 2)

    def step(self, sequences, query_len, context_len, top=None, skip=0):
        kernels, tokens = self.kernels, sequences * query_len
        sizes = sequences + 1, sequences, tokens
        batch = StateBatch(*(integers(size, skip=skip) for size in sizes))
        qkv, z, decay, strength = empty(tokens, 12352).split([8192, 4096, 32, 32], dim=1)
        qkv = kernels.causal_conv(qkv, singles(4, 8192), singles(9, 3, 8192), batch)
        q, k, v = qkv.unflatten(1, (64, 128)).split([16, 16, 32], dim=1)
        gates = DeltaGates(decay, strength, singles(32), singles(32))
        y = kernels.delta_rule(q, k, v, gates, singles(9, 32, 128, 128), batch)
        kernels.activate(z.unflatten(1, (32, 128)), "silu", y)

        x, routing = empty(tokens, 2048), kernels.route(singles(tokens, 512), 10, renormalise=True)
        inner = self.up(x[:, None].expand(-1, 10, -1), routing.experts)
        kernels.combine(self.down(inner, routing.experts), routing.weights, x if skip else None)


class VisionLayer:
    def __init__(self, kernels, hidden, mlp, gated, matrix=empty):
        self.kernels, self.hidden = kernels, hidden
        self.qkv = kernels.linear(matrix(3 * hidden, hidden))
        if gated:
            self.norm = kernels.rms_norm(empty(hidden), 1e-6)
            self.up = kernels.gated_linear(matrix(2 * mlp, hidden), empty(2 * mlp), "silu")
        else:
            self.norm = kernels.layer_norm(empty(hidden), empty(hidden), 1e-6)
            self.up = kernels.linear(matrix(mlp, hidden), empty(mlp), "gelu_tanh")
        self.down = kernels.linear(matrix(hidden, mlp), empty(hidden))

    def step(self, segments, length, skip=0):
        x = empty(segments * length, self.hidden, dtype=self.kernels.dtype)
        q, k, v = self.qkv(self.norm(x)).unflatten(1, (3, 16, -1)).unbind(1)
        angles = empty(len(x), q.shape[2] // 2, dtype=torch.float32)
        self.kernels.rope(k, angles, angles)
        self.kernels.varlen_attention(q, k, v, integers(segments + 1, skip=skip), length, 0.1)
        self.down(self.up(x), x)


@triton.jit
def one_dot(a, b, out, DEPTH: tl.constexpr, SIDE: tl.constexpr):
    """A small matmul, which `faults` compiles badly in three ways."""
    square = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    acc = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(DEPTH):
        offsets = step * SIDE * SIDE + square
        acc = tl.dot(tl.load(a + offsets), tl.load(b + offsets), acc, input_precision="ieee")
    tl.store(out + square, acc)


def faults(compiler):
    half, single = empty(1), empty(1, dtype=torch.float32)
    for stage, operand, side, options in [
        ("sound", half, 64, {}),
        ("spills", half, 64, {"maxnreg": 32}),
        ("too much shared memory", half, 64, {"num_stages": 8}),
        ("no tensor cores", single, 16, {}),
    ]:
        compiler.stage = stage
        compiler(one_dot, (1,), operand, operand, single, DEPTH=64, SIDE=side, **options)


def every_format(kernels):
    """A linear layer compiles its tiles when it is built."""
    for name in ("dense", "int8", "fp8", "fp8 by 128", "int4 by 128", "int4 by 32"):
        matrix = weight(4096, 4096, name)
        kernels.linear(matrix)
        kernels.linear(matrix, float32_output=True)
        kernels.gated_linear(matrix, None, "silu")
        kernels.grouped_linear([matrix])
        kernels.grouped_linear([matrix], "gelu_tanh")


def serve(compiler, everything=False):
    kernels = TritonKernels(META, torch.bfloat16, exact=True, launcher=compiler)
    vendor = TritonKernels(META, torch.bfloat16, exact=False, launcher=compiler)
    compiler.stage = "warm-up"
    decoders = [
        LanguageLayer(kernels, 3584, 28, 4, 18944, 152064, 28),  # Qwen2.5-VL-7B
        LanguageLayer(vendor, 3584, 28, 4, 18944, 152064, 28),
        HybridLayer(kernels),
        WideAttention(kernels, 32, 16, 256, pairs=128, window=1024),  # Gemma 4, sliding
        WideAttention(kernels, 32, 4, 512, pairs=64),  # Gemma 4, global
    ]
    kernels.linear(weight(152064, 3584, "int8"), float32_output=True)
    kernels.gated_linear(weight(2 * 18944, 3584, "fp8 by 128"), None, "silu")
    if everything:
        every_format(kernels)
        decoders += [
            LanguageLayer(kernels, 4096, 32, 8, 14336, 128256, 32),  # Llama-3-8B
            WideAttention(kernels, 16, 2, 256, pairs=32),  # Qwen3.5
        ]
    towers = [
        VisionLayer(kernels, 1280, 3420, gated=True),  # Qwen2.5-VL, heads of 80
        VisionLayer(kernels, 1152, 4304, gated=False),  # SigLIP so400m, heads of 72
        VisionLayer(kernels, 1280, 3420, gated=True, matrix=w8a8),
        VisionLayer(kernels, 1152, 4304, gated=False, matrix=w8a8),
    ]
    kernels.linear(empty(5120, 5120), empty(5120), "gelu")  # Qwen2.5-VL's merger
    for decoder in decoders:
        decoder.step(sequences=1, query_len=1, context_len=1)
        decoder.step(sequences=1, query_len=16, context_len=16)
    for tower in towers:
        tower.step(segments=1, length=4)

    compiler.stage = "serving"
    for skip, (sequences, query_len, context_len) in enumerate(
        [
            (1, 1, 131072),
            (3, 1, 700),
            (256, 1, 32768),
            (17, 5, 513),
            (2, 999, 9001),
            (1, 8192, 8192),
        ]
    ):
        for decoder in decoders:
            decoder.step(sequences, query_len, context_len, top=[0, 1, 16, 20][skip % 4], skip=skip)
        for tower in towers:
            tower.step(sequences, query_len, skip)


def float32(compiler):
    compiler.stage = "float32"
    kernels = TritonKernels(META, torch.float32, exact=True, launcher=compiler)
    kernels.linear(empty(4096, 4096))
    pool, q = (empty(*shape, 128, dtype=torch.float32) for shape in [(9, 2, 8, 16), (99, 32)])
    batch = PagedBatch(integers(2), integers(1), integers(1, 9), 99, 99)
    kernels.paged_attention(q, pool, batch, 0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=MULTIPROCESSORS)
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    compiler = Compiler(arguments.capability)
    serve(compiler, arguments.all)
    if compiler.capability == 89:  # the card with the least shared memory
        float32(compiler)
        faults(compiler)
    json.dump(list(compiler.binaries.values()), sys.stdout, indent=1)
