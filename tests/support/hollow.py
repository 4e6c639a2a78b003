"""Writes folders that have a published checkpoint's config and tensors, but no values.

Tokenizers and chat templates are our tiny ones, so the ids of special tokens are not the published
ids.
"""

import json
import math
import re

import torch

from tests.support import families, gemma4, minicpm
from tests.support.checkpoints import TEXT_TEMPLATE, tokenizer

BYTES = {"BF16": 2, "F16": 2, "F8_E4M3": 1, "I32": 4, "I64": 8}


def write_description(published, folder):
    """Every file but the weights."""
    family = published.config["model_type"]
    ids = _write_opt_tokenizer(folder) if family == "opt" else _write_tokenizer(family, folder)
    for name, content in {"config.json": published.config | ids, **published.processors}.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _write_tokenizer(family, folder):
    """Returns the config's entries for its media tokens."""
    chat, media = ["<|im_start|>", "<|im_end|>"], ("<|image_pad|>", "<|video_pad|>")
    if family == "gemma4":
        specials, template, media = gemma4.SPECIALS, gemma4.TEMPLATE, ("<|image|>", "<|video|>")
    elif family == "minicpmv4_6":
        specials, template = [*minicpm.SPECIALS, *media], minicpm.TEMPLATE
    elif family == "minicpmv":
        specials, template, media = [*minicpm.SPECIALS, "<unk>"], TEXT_TEMPLATE, ()
    elif family in ("qwen3", "qwen3_moe"):
        specials, template, media = chat, TEXT_TEMPLATE, ()
    else:
        specials, template = [*chat, *families.QWEN_SPECIALS], families.QWEN_TEMPLATE
    tokens = tokenizer(specials, specials[1], template)
    tokens.save_pretrained(folder)
    ids = map(tokens.convert_tokens_to_ids, media)
    return dict(zip(("image_token_id", "video_token_id"), ids, strict=False))


def _write_opt_tokenizer(folder):
    tokenizer(["<s>", "<pad>", "</s>"], "</s>", None).backend_tokenizer.model.save(str(folder))
    named = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>") | {"pad_token": "<pad>"}
    kind = {"__type": "AddedToken", "normalized": True}
    config = {name: kind | {"content": token} for name, token in named.items()}
    config |= {"add_bos_token": True, "add_prefix_space": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return {}


def skeleton(published):
    """What transformers builds from the config, without memory."""
    import transformers as hf

    from tests.support.minicpm_oracle import MiniCpm

    config = json.loads(json.dumps(published.config))  # transformers edits what it is given
    config.pop("quantization_config", None)
    with torch.device("meta"):
        if config["model_type"] == "minicpmv":
            return MiniCpm(config)
        kind = hf.AutoModelForImageTextToText if published.processors else hf.AutoModelForCausalLM
        return kind.from_config(hf.AutoConfig.for_model(**config))


def plain_shapes(published, built):
    """The `built` skeleton's tensors, as its files lay them out before any quantisation."""
    family, shapes = published.config["model_type"], {}
    for name, tensor in built.state_dict().items():
        stem, _, part = name.rpartition(".experts.")
        if stem and family == "qwen3_moe":
            count, outputs, inputs = tensor.shape
            parts = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
            names = (f"{stem}.experts.{n}.{each}.weight" for n in range(count) for each in parts)
            shapes |= dict.fromkeys(names, (outputs // len(parts), inputs))
        else:
            shapes[name] = tuple((tensor.mT if stem and family == "qwen3_vl_moe" else tensor).shape)
    if published.config.get("tie_word_embeddings", True):
        del shapes["lm_head.weight"]
    if published.draft_parameters:
        shapes["mtp.fc.weight"] = (published.draft_parameters,)
    return shapes | unused_projections(built)


def unused_projections(built):
    shapes = {}
    for name, layer in built.named_modules():
        if getattr(layer, "is_kv_shared_layer", False):
            matrix = layer.head_dim, layer.q_proj.in_features  # for its one KV head
            shapes |= {f"{name}.k_proj.weight": matrix, f"{name}.v_proj.weight": matrix}
            shapes[f"{name}.k_norm.weight"] = (layer.head_dim,)
    return shapes


def stored_tensors(published, shapes):
    """Each one's type and shape."""
    tensors, pattern = {}, re.compile(published.quantised)
    for name, shape in shapes.items():
        if pattern.search(layer := name.removesuffix(".weight")):
            parts = _quantised(published.config["quantization_config"]["quant_method"], *shape)
            tensors |= {f"{layer}.{part}": stored for part, stored in parts.items()}
        else:
            tensors[name] = "F16" if published.config["model_type"] == "opt" else "BF16", shape
    return tensors


def _quantised(method, outputs, inputs):
    groups = inputs // 128
    if method == "fp8":
        scales = "BF16", (outputs // 128, groups)
        return {"weight": ("F8_E4M3", (outputs, inputs)), "weight_scale_inv": scales}
    if method == "awq":
        words = {"qweight": ("I32", (inputs, outputs // 8))}
        words["qzeros"] = "I32", (groups, outputs // 8)
        return words | {"scales": ("BF16", (groups, outputs))}
    words = {"weight_packed": ("I32", (outputs, inputs // 8)), "weight_shape": ("I64", (2,))}
    return words | {"weight_scale": ("BF16", (outputs, groups))}


def write_weights(tensors, path):
    """A safetensors file of the full size, whose values are a hole that takes no disk."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
