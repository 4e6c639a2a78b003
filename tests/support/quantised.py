"""Rewrites any small checkpoint in each quantised format, beside its dequantised twin.

The twin, in `folder / "dequantised"`, is a plain checkpoint of the numbers that the quantised one
stands for, in float32 where they need it. It is what an oracle loads.
"""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.checkpoints import edit_json

TWIN = "dequantised"
TOWER = r"visual|vision|vpm|resampler|connector|projector|merger|audio"
USUALLY_LEFT_OUT = rf"lm_head|\.gate$|router|shared_expert_gate|in_proj_[ab]$|{TOWER}"
_TABLE = r"(embed_tokens\w*|embed_positions|pos_embed|embedding|embedding_table)$"


@dataclass(frozen=True)
class Format:
    config: dict
    write: Callable
    """[outputs, inputs] -> its tensors by what follows the layer's name, and what they mean."""
    left_out_key: str


def _blocks(matrix, height, width):
    """[block rows, height, block columns, width], padded with zeros."""
    padded = F.pad(matrix.float(), (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    return padded.view(len(padded) // height, height, -1, width)


def _whole(blocks, shape):
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]].contiguous()


def _pack(nibbles, order=range(8)):
    """Along the last dimension, eight to an int32, with number `order[i]` in its nibble i."""
    eights = F.pad(nibbles, (0, -nibbles.shape[1] % 8)).view(len(nibbles), -1, 8)
    words = sum(eights[:, :, source].long() << 4 * place for place, source in enumerate(order))
    return words.to(torch.int32).contiguous()


def write_fp8(matrix, block=(None, None), name="weight_scale", dtype=torch.float32, shape=None):
    blocks = _blocks(matrix, block[0] or matrix.shape[0], block[1] or matrix.shape[1])
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).clamp(min=1e-9).to(dtype)
    values = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    grid = scales[:, 0, :, 0].contiguous()
    tensors = {"weight": _whole(values, matrix.shape)}
    tensors[name] = grid if shape is None else grid.view(shape)
    return tensors, _whole(values.float() * scales.float(), matrix.shape)


def write_static_fp8(matrix, shape=()):
    tensors, meaning = write_fp8(matrix, shape=shape)
    return tensors | {"input_scale": torch.full(shape, 0.02)}, meaning


def _round_to_4_bits(matrix, group, symmetric, dtype):
    """Unsigned values, zeros and scales, and what they mean."""
    groups = _blocks(matrix, 1, group or matrix.shape[1])
    low, high = groups.amin(3, True).clamp(max=0), groups.amax(3, True).clamp(min=0)
    scales = torch.maximum(-low, high) / 7.5 if symmetric else (high - low) / 15
    scales = scales.clamp(min=1e-4).to(dtype).float()
    zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    values = (groups / scales + zeros).round().clamp(0, 15)
    meaning = _whole((values - zeros) * scales, matrix.shape)
    values = _whole(values, matrix.shape).byte()
    return values, zeros[:, 0, :, 0].byte(), scales[:, 0, :, 0].to(dtype), meaning


def write_w4a16(matrix, group=128, symmetric=True, reorder=False):
    """To `reorder` is to group the inputs by their size, which differs from layer to layer."""
    inputs = matrix.shape[1]
    order = matrix.float().norm(dim=0).argsort(stable=True) if reorder else torch.arange(inputs)
    values, zeros, scales, meaning = _round_to_4_bits(
        matrix[:, order], group, symmetric, torch.bfloat16
    )
    back = order.argsort()
    tensors = {"weight_packed": _pack(values[:, back]), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(matrix.shape)
    if not symmetric:
        tensors["weight_zero_point"] = _pack(zeros.T.contiguous()).T.contiguous()
    if reorder:
        tensors["weight_g_idx"] = (back // group).int()
    return tensors, meaning[:, back]


def write_awq(matrix, group=128):
    values, zeros, scales, meaning = _round_to_4_bits(matrix, group, False, torch.float16)
    qweight, qzeros = (_pack(x.T.contiguous(), (0, 2, 4, 6, 1, 3, 5, 7)) for x in (values, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.contiguous()}, meaning


def fp8(write, **config):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", **config}
    return Format(config, write, "modules_to_not_convert")


def compressed(layout, write, inputs=None, **weights):
    weights = {"symmetric": True, "dynamic": False, "group_size": None, **weights}
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    config |= {"format": layout, "config_groups": {"group_0": scheme}, "sparsity_config": {}}
    return Format(config, write, "ignore")


def compressed_fp8(write, strategy, dynamic=True, **weights):
    kind = {"type": "float", "num_bits": 8}
    inputs = kind | {"dynamic": dynamic, "strategy": "token" if dynamic else "tensor"}
    return compressed("float-quantized", write, inputs, strategy=strategy, **kind, **weights)


def w4a16(group=128, symmetric=True, reorder=False):
    weights = {"strategy": "group" if group else "channel", "group_size": group}
    weights |= {"symmetric": symmetric, "actorder": "group" if reorder else None}
    write = partial(write_w4a16, group=group, symmetric=symmetric, reorder=reorder)
    return compressed("pack-quantized", write, type="int", num_bits=4, **weights)


def awq(group=128):
    config = {"quant_method": "awq", "version": "gemm", "bits": 4, "zero_point": True}
    write = partial(write_awq, group=group)
    return Format(config | {"group_size": group}, write, "modules_to_not_convert")


FORMATS = {
    "fp8_block": fp8(
        partial(write_fp8, block=(128, 128), name="weight_scale_inv"),
        fmt="e4m3",
        weight_block_size=[128, 128],
    ),
    "fp8_tensor": fp8(write_static_fp8, activation_scheme="static"),
    "compressed_fp8_block": compressed_fp8(
        partial(write_fp8, block=(64, 32), dtype=torch.bfloat16), "block", block_structure=[64, 32]
    ),
    "compressed_fp8_channel": compressed_fp8(
        partial(write_fp8, block=(1, None), dtype=torch.bfloat16), "channel"
    ),
    "compressed_fp8_tensor": compressed_fp8(partial(write_static_fp8, shape=(1,)), "tensor", False),
    "w4a16": w4a16(),
    "w4a16_asymmetric": w4a16(32, symmetric=False),
    "w4a16_channel": w4a16(None),
    "w4a16_reordered": w4a16(32, reorder=True),
    "awq": awq(),
    "awq_32": awq(32),
}


def _experts_singly(name, fused, tensors):
    """Each expert's matrices by layer name, and a function that fuses such matrices again."""
    prefix, kind = name.rsplit(".", 1)
    up, down = (tensors[f"{prefix}.{part}"].shape for part in ("gate_up_proj", "down_proj"))
    transposed = (up[1], up[2]) != (2 * down[2], down[1])
    plain, parts = fused.mT if transposed else fused, ["gate_proj", "up_proj"]
    parts = parts if kind == "gate_up_proj" else [kind]
    layers = {
        f"{prefix}.{expert}.{part}": matrix.contiguous().clone()
        for expert, both in enumerate(plain)
        for part, matrix in zip(parts, both.chunk(len(parts)), strict=True)
    }

    def fuse(matrices):
        whole = torch.cat([matrix.float() for matrix in matrices]).view(plain.shape)
        return (whole.mT if transposed else whole).contiguous()

    return layers, fuse


def quantise(folder, form, leave_out=USUALLY_LEFT_OUT, twin=True):
    """Rewrites `folder` in a `Format`, or the one of that name, and returns it.

    Linear layers whose name matches `leave_out` stay as they are; None leaves out none. Fused
    experts are written singly, as quantisers do, and stay fused in the twin.
    """
    form = FORMATS[form] if isinstance(form, str) else form
    tensors, stored, meant, left_out = {}, {}, {}, []
    for path in sorted(folder.glob("*.safetensors")):
        tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
        path.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)

    def write(layer, matrix):
        if leave_out and re.search(leave_out, layer):
            left_out.append(layer)
            parts, meaning = {"weight": matrix}, matrix
        else:
            parts, meaning = form.write(matrix)
        stored.update({f"{layer}.{part}": tensor for part, tensor in parts.items()})
        return meaning if twin else matrix

    for name, tensor in tensors.items():
        layer = name.removesuffix(".weight")
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            layers, fuse = _experts_singly(name, tensor, tensors)
            meant[name] = fuse([write(*each) for each in layers.items()])
        elif layer != name and tensor.dim() == 2 and not re.search(_TABLE, layer):
            meant[name] = write(layer, tensor)
        else:
            stored[name] = meant[name] = tensor

    if twin:
        shutil.copytree(folder, folder / TWIN, ignore=shutil.ignore_patterns(TWIN))
        save_file(meant, folder / TWIN / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    declared = form.config | {form.left_out_key: left_out}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=declared))
    return folder


def text_model(folder, **changes):
    """With biases and a head of its own, and sides that are more than one block of 128."""
    import transformers as hf

    tokens = checkpoints.tokenizer(
        ["<|im_start|>", "<|im_end|>"], "<|im_end|>", checkpoints.TEXT_TEMPLATE
    )
    tokens.save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8}
    sizes |= {"vocab_size": len(tokens) + 8 - len(tokens) % 8}
    config = checkpoints.language_config(tokens, **sizes | changes)
    del config["model_type"]
    return checkpoints.save(hf.Qwen2ForCausalLM(hf.Qwen2Config(**config)), folder, 0)


def text_model_in(form, folder):
    """The head is quantised, and two layers that are stacked with others are not."""
    return quantise(text_model(folder), form, r"0\.self_attn\.k_proj|1\.mlp\.up_")


_SERVED = ("fp8_block", "compressed_fp8_channel", "w4a16_asymmetric", "w4a16_reordered", "awq")
MAKERS = {name: partial(text_model_in, name) for name in _SERVED}
"""One of each way to compute. The other `FORMATS` load into the same kinds of weight."""
