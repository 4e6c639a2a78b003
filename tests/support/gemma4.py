"""Tiny Gemma 4 checkpoints: one like the small published models and one like the large."""

import json

import torch

from tests.support.checkpoints import edit_json, save, tokenizer

NAMED_TOKENS = {
    "pad_token": "<pad>",
    "bos_token": "<bos>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
SPECIALS = [*NAMED_TOKENS.values(), "<|video|>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ part.text | trim if part.type == 'text' else '<|' + part.type + '|>' }}"
    "{% endfor %}{% endif %}<turn|>\n{% endfor %}{{ '<|turn>model\n' if add_generation_prompt }}"
)
SLIDING, FULL = "sliding_attention", "full_attention"


def gemma4(folder):
    """Per-layer embeddings, shared KV, clamps in the tower, and an unread audio tower."""
    text = {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL], "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 20, "use_double_wide_mlp": True}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"hidden_size": 128, "head_dim": 64, "use_clipped_linears": True}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    audio |= {"subsampling_conv_channels": [8, 4], "output_proj_dims": 12}
    return _checkpoint(folder, text, vision, audio, global_kv_heads=None, picture_tokens=140)


def gemma4_moe(folder):
    """Experts, keys that serve as values, and pictures whose tokens see each other."""
    text = {"layer_types": [SLIDING, SLIDING, FULL], "hidden_size_per_layer_input": 0}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_k_eq_v": True}
    text |= {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
    text |= {"moe_intermediate_size": 44, "use_bidirectional_attention": "vision"}
    vision = {"hidden_size": 144, "head_dim": 72, "standardize": True}
    return _checkpoint(folder, text, vision, None, global_kv_heads=1, picture_tokens=70)


def _checkpoint(folder, text, vision, audio, global_kv_heads, picture_tokens):
    import transformers as hf

    tokens = tokenizer(SPECIALS, "<turn|>", TEMPLATE)
    tokens.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(NAMED_TOKENS))
    ids = {name: tokens.convert_tokens_to_ids(token) for name, token in NAMED_TOKENS.items()}
    global_heads = {"global_head_dim": 512, "num_global_key_value_heads": global_kv_heads}
    text |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokens) + 3)
    text |= {"hidden_size": 84, "intermediate_size": 100, "head_dim": 256, **global_heads}
    text |= {"num_hidden_layers": len(text["layer_types"]), "sliding_window": 24}
    text |= {"max_position_embeddings": 2048, "final_logit_softcapping": 6.0}
    text |= {"pad_token_id": ids["pad_token"], "bos_token_id": ids["bos_token"]}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = hf.Gemma4Config(
        text_config=text | {"eos_token_id": tokens.eos_token_id},
        vision_config=vision | {"intermediate_size": 54, "position_embedding_size": 3 * 1120},
        audio_config=audio,
        video_token_id=tokens.convert_tokens_to_ids("<|video|>"),
        eoa_token_index=ids["eoa_token"],
        **{f"{name}_id": ids[name] for name in NAMED_TOKENS if name[:3] not in ("pad", "bos")},
    )
    model = hf.Gemma4ForConditionalGeneration(config)
    save(model, folder, 0, torch.float32)
    _vary_the_rest(model)
    model.to(torch.bfloat16).save_pretrained(folder)

    def as_published(config):
        config["text_config"].pop("per_layer_config")
        config["text_config"] |= global_heads
        config["vision_config"]["rope_parameters"]["rope_type"] = "default"

    edit_json(folder / "config.json", as_published)
    _write_processor(folder, picture_tokens)
    return folder


@torch.no_grad()
def _vary_the_rest(model):
    """Buffers, and the parameters that need another size than `save` gives them."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        noise = 0.2 * torch.randn(tensor.shape, generator=generator)
        if name.endswith(("layer_scalar", "std_scale", "router.scale", "per_expert_scale")):
            tensor.copy_(1 + noise)
        elif name.endswith(("put_min", "put_max")):  # near enough to clamp many values
            tensor.copy_((2 + noise) * (1 if name.endswith("max") else -1))
        elif name.endswith("std_bias"):
            tensor.copy_(20 * noise)
        elif name.endswith("position_embedding_table"):
            tensor.copy_(2 * noise)
        elif name.endswith("k_norm.weight"):  # attention has no scale of its own
            tensor.mul_(2 / len(tensor) ** 0.5)
        elif name.endswith("router.proj.weight"):
            tensor.mul_(tensor.shape[1] ** 0.5)


def _write_processor(folder, picture_tokens):
    shared = {"patch_size": 16, "pooling_kernel_size": 3, "resample": 3}
    shared |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    image = {"image_processor_type": "Gemma4ImageProcessor", "do_normalize": False}
    processor = {
        "processor_class": "Gemma4Processor",
        "image_processor": shared | image | {"max_soft_tokens": picture_tokens},
        "video_processor": shared | {"do_normalize": True, "max_soft_tokens": 70, "num_frames": 5},
    }
    (folder / "processor_config.json").write_text(json.dumps(processor))
