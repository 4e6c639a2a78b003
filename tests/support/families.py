"""A tiny checkpoint of every family, with the published models' awkward shapes and spellings."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.checkpoints import TEXT_TEMPLATE, edit_json, language_config, save, tokenizer
from tests.support.gemma4 import gemma4, gemma4_moe
from tests.support.minicpm import minicpmv, minicpmv4_6

CHAT_SPECIALS = ["<|im_start|>", "<|im_end|>"]
QWEN_SPECIALS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|>"
    "<|vision_end|>' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# Like the published one, it writes a message's pictures, then its videos, then its texts.
ONEVISION_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {% for kind in ('image', 'video', 'text') %}"
    "{% for part in m.content if part.type == kind %}"
    "{{ '\n' + part.text if kind == 'text' else '<' + kind + '>' }}{% endfor %}{% endfor %}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
SMOLVLM_TEMPLATE = checkpoints.VLM_TEMPLATE.replace(
    "else '<image>'", "else '<image>' if part.type == 'image'"
)
SEVEN_TO_ONE = {"hidden_size": 84, "num_attention_heads": 7, "num_key_value_heads": 1}
CLIP = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.26, 0.27, 0.28]}


def write(folder, name, content):
    (folder / name).write_text(json.dumps(content))


def processor_tokenizer(folder, specials, template):
    """The tokenizer keeps a template for text alone, which the processor's must win over."""
    tokens = tokenizer([*CHAT_SPECIALS, *specials], "<|im_end|>", None)
    tokens.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(chat_template=TEXT_TEMPLATE))
    write(folder, "chat_template.json", {"chat_template": template})
    return tokens


def backbone_config(tokens, **changes):
    config = language_config(tokens, **SEVEN_TO_ONE, **changes)
    del config["model_type"], config["head_dim"]
    return config


def text_model(folder, kind, **changes):
    import transformers as hf

    tokens = tokenizer(CHAT_SPECIALS, "<|im_end|>", TEXT_TEMPLATE)
    tokens.save_pretrained(folder)
    config = hf.AutoConfig.for_model(kind, **backbone_config(tokens) | changes)
    return save(hf.AutoModelForCausalLM.from_config(config), folder, 0)


def llama3(folder):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 128
    return text_model(folder, "llama", rope_parameters=rope, tie_word_embeddings=True)


def qwen2(folder):
    rope = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}
    rope["original_max_position_embeddings"] = 512
    return text_model(folder, "qwen2", rope_parameters=rope)


def qwen3(folder):
    return text_model(folder, "qwen3", head_dim=32, tie_word_embeddings=True)


EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}


def qwen3_moe(folder):
    """Its experts are stored singly, and only its last layer has any."""
    layers = {"decoder_sparse_step": 2, "mlp_only_layers": [1], "num_hidden_layers": 4}
    return text_model(folder, "qwen3_moe", head_dim=32, **EXPERTS, **layers)


def opt(folder, template=TEXT_TEMPLATE, **changes):
    """As OPT-350M: norms after each half of a layer, and embeddings narrower than the layers."""
    import transformers as hf

    tokens = tokenizer(CHAT_SPECIALS, "<|im_end|>", template)
    tokens.save_pretrained(folder)
    sizes = {"hidden_size": 120, "num_attention_heads": 3, "ffn_dim": 100, "num_hidden_layers": 2}
    sizes |= {"word_embed_proj_dim": 52, "do_layer_norm_before": False}
    ids = {"vocab_size": len(tokens) + 3, "eos_token_id": tokens.eos_token_id, "pad_token_id": None}
    return save(hf.OPTForCausalLM(hf.OPTConfig(**sizes | ids | changes)), folder, 0, torch.float16)


def smolvlm(folder):
    checkpoints.idefics3(folder, family="SmolVLM")
    sampling = {"fps": 1, "max_frames": 8, "video_size": {"longest_edge": 48}}
    edit_json(folder / "preprocessor_config.json", lambda c: c.update(video_sampling=sampling))
    (folder / "chat_template.jinja").write_text(SMOLVLM_TEMPLATE)
    return folder


def qwen_vl(folder, kind, vision, rope, tied=False, **text):
    import transformers as hf

    # transformers gives this family a tokenizer class of its own, which would add that token.
    padding = ["<|endoftext|>"] if kind.startswith("qwen3_5") else []
    tokens = processor_tokenizer(folder, QWEN_SPECIALS + padding, QWEN_TEMPLATE)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = hf.AutoConfig.for_model(
        kind,
        text_config=backbone_config(tokens, rope_parameters={"rope_theta": 100.0, **rope}) | text,
        vision_config={"num_heads": 2, **vision},
        tie_word_embeddings=tied,
        **dict(zip(names, tokens.convert_tokens_to_ids(QWEN_SPECIALS), strict=True)),
    )
    write(
        folder,
        "preprocessor_config.json",
        {"min_pixels": 56 * 56, "max_pixels": 28 * 28 * 80, "patch_size": vision["patch_size"]}
        | {"image_processor_type": "Qwen2VLImageProcessor", **CLIP},
    )
    model = hf.AutoModelForImageTextToText.from_config(config)
    return save(model, folder, 0, max_shard_size="1MB")


def as_first_published(config):
    """Qwen2-VL's and Qwen2.5-VL's configs are flat, and name a window that is switched off."""
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    del text["layer_types"], text["model_type"], config["vision_config"]["rope_parameters"]
    config["vision_config"]["in_chans"] = config["vision_config"].pop("in_channels")
    config |= text | {"sliding_window": 32, "use_sliding_window": False, "max_window_layers": 1}
    config["rope_theta"] = rope["rope_theta"]
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}


def qwen2_vl(folder):
    vision = {"depth": 2, "embed_dim": 160, "hidden_size": 84, "mlp_ratio": 1, "patch_size": 14}
    return qwen_vl(folder, "qwen2_vl", vision, {"mrope_section": [2, 2, 2]}, tied=True)


def qwen2_5_vl(folder):
    vision = {"depth": 3, "hidden_size": 160, "intermediate_size": 54, "out_hidden_size": 84}
    vision |= {"fullatt_block_indexes": [1], "tokens_per_second": 2, "patch_size": 14}
    qwen_vl(folder, "qwen2_5_vl", vision, {"mrope_section": [1, 2, 3]})
    edit_json(folder / "config.json", as_first_published)
    return folder


def qwen3_vl(folder, kind="qwen3_vl", early_layers=(0, 1), rope=None, **text):
    vision = {"depth": 3, "hidden_size": 144, "intermediate_size": 54, "out_hidden_size": 84}
    vision |= {"num_position_embeddings": 49, "patch_size": 16}
    vision["deepstack_visual_indexes"] = list(early_layers)
    rope = {"mrope_section": [6, 5, 5], "mrope_interleaved": True, **(rope or {})}
    text = {"tied": True, "head_dim": 32, "num_hidden_layers": 3, **text}
    qwen_vl(folder, kind, vision, rope, **text)
    size = {"shortest_edge": 4096, "longest_edge": 32 * 32 * 200}
    write(folder, "video_preprocessor_config.json", {"size": size, **CLIP})
    return folder


def qwen3_vl_moe(folder):
    """Its experts are fused and transposed, as published."""
    qwen3_vl(folder, "qwen3_vl_moe", tied=False, mlp_only_layers=[0], **EXPERTS)
    tensors = tensors_of(folder).items()
    replace_tensors(folder, {n: t.mT.contiguous() if ".experts." in n else t for n, t in tensors})
    return folder


DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4}
DELTA["layer_types"] = [
    "linear_attention",
    "linear_attention",
    "full_attention",
    "linear_attention",
]


def qwen3_5(folder, kind="qwen3_5", **text):
    """Heads of 256 of which a quarter rotates, recurrent heads of 128, and tensors to skip."""
    rope = {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    qwen3_vl(folder, kind, (), rope, **{"head_dim": 256, **DELTA, **text})

    def as_trained(name, tensor):
        if name.endswith("A_log"):  # from heads that remember a whole prompt to ones that forget
            return torch.linspace(-5, 1, len(tensor))
        is_offset = "language_model" in name and name.endswith("norm.weight")
        return tensor - 1 if is_offset and "linear_attn" not in name else tensor

    tensors = {name: as_trained(name, tensor) for name, tensor in tensors_of(folder).items()}
    replace_tensors(folder, tensors | {"mtp.fc.weight": torch.zeros(84, 168)})
    return folder


def qwen3_5_moe(folder):
    sizes = {"shared_expert_intermediate_size": 30, "num_hidden_layers": 2, **EXPERTS}
    layers = ["linear_attention", "full_attention"]
    return qwen3_5(folder, "qwen3_5_moe", tied=False, layer_types=layers, **sizes)


def llava_onevision(folder):
    """A tile of 76 pixels has 5 x 5 patches and a remainder, as the real 384 has 27 x 27."""
    import transformers as hf

    tokens = processor_tokenizer(folder, ["<image>", "<video>"], ONEVISION_TEMPLATE)
    pinpoints = [[76 * rows, 76 * columns] for rows in range(1, 5) for columns in range(1, 5)]
    vision = {"model_type": "siglip_vision_model", "image_size": 76, "patch_size": 14}
    vision |= {"hidden_size": 144, "num_attention_heads": 2, "intermediate_size": 54}
    config = hf.LlavaOnevisionConfig(
        text_config=backbone_config(tokens) | {"model_type": "qwen2"},
        vision_config=vision | {"num_hidden_layers": 2, "vision_use_head": False},
        image_token_index=tokens.convert_tokens_to_ids("<image>"),
        video_token_index=tokens.convert_tokens_to_ids("<video>"),
        image_grid_pinpoints=pinpoints,
        vision_aspect_ratio="anyres_max_6",
    )
    write(
        folder,
        "preprocessor_config.json",
        {"size": {"height": 76, "width": 76}, "image_grid_pinpoints": pinpoints, **CLIP}
        | {"image_processor_type": "LlavaOnevisionImageProcessor"},
    )
    return save(hf.LlavaOnevisionForConditionalGeneration(config), folder, 0)


def tensors_of(folder):
    files = (load_file(path) for path in folder.glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in file.items()}


def replace_tensors(folder, tensors):
    """Rewrites the weights as one file."""
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def rename_tensors(folder, rename):
    tensors = {rename(name): tensor for name, tensor in tensors_of(folder).items()}
    tensors.pop(None, None)
    replace_tensors(folder, tensors)


WITH_VIDEO = (smolvlm, qwen2_vl, qwen2_5_vl, qwen3_vl, llava_onevision)
WITH_VIDEO += (qwen3_vl_moe, qwen3_5, qwen3_5_moe, gemma4, gemma4_moe, minicpmv4_6, minicpmv)
TEXT_ONLY = (llama3, qwen2, qwen3, qwen3_moe, opt)
MAKERS = {make.__name__: make for make in (checkpoints.idefics3, *WITH_VIDEO, *TEXT_ONLY)}
