"""Some of a layer's outputs or heads, computed alone, have the bits that they have among all.

Tensor parallelism rests on this. Each check takes any exact backend.
"""

from dataclasses import replace

import torch

from epd.models.networks.group import take
from epd.models.shards import Shard
from epd_kernels.ops import DeltaGates, PagedBatch, StateBatch
from epd_kernels.quantization import to_int8
from tests.kernels.cpu.cases import fp8, int4, normal

INPUTS, OUTPUTS = 200, 150


def _partly_bfloat16(seed, outputs, inputs):
    """The cpu kernels keep float32 weights in 16 bits if all fit, as one rank's rows then do."""
    weight = normal(seed, outputs, inputs) / inputs**0.5
    weight[outputs // 8 :] = weight[outputs // 8 :].bfloat16()
    return weight


FORMATS = {
    "dense": _partly_bfloat16,
    "int8": lambda *shape: to_int8(_partly_bfloat16(*shape)),
    "fp8": fp8,
    "int4": int4,
}


def _shards(*sizes):
    return [Shard(rank, size) for size in sizes for rank in range(size)]


def _rows(weight, split):
    if isinstance(weight, torch.Tensor):
        return take(weight, split)
    tensors = {n: take(x, split) for n, x in vars(weight).items() if isinstance(x, torch.Tensor)}
    return replace(weight, **tensors)


def _inputs(kernels, *shapes):
    return [normal(n, *shape).to(kernels.device, kernels.dtype) for n, shape in enumerate(shapes)]


def _ints(kernels, *lists):
    return [torch.tensor(each, dtype=torch.int32, device=kernels.device) for each in lists]


def check_linear(kernels, form, tokens):
    weights = [FORMATS[form](seed, 2 * OUTPUTS, INPUTS) for seed in range(2)]
    x, residual = _inputs(kernels, (tokens, INPUTS), (tokens, OUTPUTS))
    (experts,) = _ints(kernels, [[0, 1]] * tokens)
    bias, shares = normal(9, 2 * OUTPUTS), normal(8, tokens, 2).to(kernels.device)

    def results(rows):
        both, added = rows.then(rows), take(residual, rows, 1)
        gates = replace(rows, total=2 * OUTPUTS)
        own = [_rows(weight, both) for weight in weights]
        each = kernels.grouped_linear(own, "silu")(x[:, None].expand(-1, 2, -1), experts)
        return (
            kernels.linear(_rows(weights[0], gates), take(bias, gates), "gelu")(x, added),
            kernels.gated_linear(own[0], take(bias, both), "silu")(x, added),
            kernels.combine(each, shares, added),
        )

    whole = results(Shard().whole(OUTPUTS))
    for shard in _shards(3):
        rows = shard.rows(OUTPUTS)
        for part, of_all in zip(results(rows), whole, strict=True):
            assert torch.equal(part, take(of_all, rows, 1))


def check_attention(kernels, queries, context):
    heads, kv_heads, dim, blocks = 6, 2, 32, -(-context // 16)
    shapes = (context, heads, dim), *[(context, kv_heads, dim)] * 2
    q, k, v = _inputs(kernels, *shapes)
    cos, sin = (normal(seed, context, dim // 2).to(kernels.device) for seed in (7, 8))
    slots, *where = _ints(kernels, range(context), [0, queries], [context], [range(blocks)])

    def attended(shard):
        own, keys = shard.heads(heads, kv_heads)
        pool = q.new_zeros(blocks, 2, keys.own, 16, dim)
        qkv = take(q, own, 1), take(k, keys, 1), take(v, keys, 1)
        turned = kernels.rope_write_kv(*qkv, cos, sin, pool, slots)[-queries:]
        return kernels.paged_attention(
            turned, pool, PagedBatch(*where, queries, context), 0.2
        ), pool

    whole, whole_pool = attended(Shard())
    for shard in _shards(2, 3):
        (own, keys), (part, pool) = shard.heads(heads, kv_heads), attended(shard)
        assert torch.equal(part, take(whole, own, 1))
        assert torch.equal(pool, take(whole_pool, keys, 2))


def check_recurrence(kernels, tokens):
    heads, key_heads, dim = 4, 2, 16
    shapes = *[(tokens, key_heads, dim)] * 2, (tokens, heads, dim), *[(tokens, heads)] * 2
    q, k, v, decay, strength = _inputs(kernels, *shapes)
    rates, bias = normal(7, 2, heads).abs().to(kernels.device)
    taps = normal(8, 4, heads * dim).to(kernels.device)
    batch = StateBatch(*_ints(kernels, [0, tokens], [-1], [-1] * (tokens - 1) + [0]))

    def results(shard):
        """Each has its heads in its second dimension."""
        own, keys = shard.heads(heads, key_heads)
        inputs, states = taps.new_zeros(1, 3, own.own * dim), taps.new_zeros(1, own.own, dim, dim)
        own_taps = take(taps, own.times(dim), 1).contiguous()
        values = kernels.causal_conv(take(v, own, 1).flatten(1), own_taps, inputs, batch)
        gates = DeltaGates(*(take(x, own, -1) for x in (decay, strength, rates, bias)))
        qkv = take(q, keys, 1), take(k, keys, 1), values.view(tokens, -1, dim)
        return kernels.delta_rule(*qkv, gates, states, batch), states, inputs.view(3, -1, dim)

    whole = results(Shard())
    for shard in _shards(2, 3):
        for part, of_all in zip(results(shard), whole, strict=True):
            assert torch.equal(part, take(of_all, shard.heads(heads, key_heads).queries, 1))
