"""A tiny checkpoint of every family, with the published models' awkward shapes and spellings."""

import json

from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.checkpoints import TEXT_TEMPLATE, edit_json, language_config, save, tokenizer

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
    config = hf.AutoConfig.for_model(kind, **backbone_config(tokens), **changes)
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


def smolvlm(folder):
    checkpoints.idefics3(folder, family="SmolVLM")
    sampling = {"fps": 1, "max_frames": 8, "video_size": {"longest_edge": 48}}
    edit_json(folder / "preprocessor_config.json", lambda c: c.update(video_sampling=sampling))
    (folder / "chat_template.jinja").write_text(SMOLVLM_TEMPLATE)
    return folder


def qwen_vl(folder, kind, vision, rope, tied=False, **text):
    import transformers as hf

    tokens = processor_tokenizer(folder, QWEN_SPECIALS, QWEN_TEMPLATE)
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


def qwen3_vl(folder):
    vision = {"depth": 3, "hidden_size": 144, "intermediate_size": 54, "out_hidden_size": 84}
    vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 49, "patch_size": 16}
    rope = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    qwen_vl(folder, "qwen3_vl", vision, rope, tied=True, head_dim=32, num_hidden_layers=3)
    size = {"shortest_edge": 4096, "longest_edge": 32 * 32 * 200}
    write(folder, "video_preprocessor_config.json", {"size": size, **CLIP})
    return folder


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


def rename_tensors(folder, rename):
    """Rewrites the weights, under new names, as one file."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= {rename(name): tensor.clone() for name, tensor in load_file(path).items()}
        path.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    tensors.pop(None, None)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


WITH_VIDEO = (smolvlm, qwen2_vl, qwen2_5_vl, qwen3_vl, llava_onevision)
TEXT_ONLY = (llama3, qwen2, qwen3)
MAKERS = {make.__name__: make for make in (checkpoints.idefics3, *WITH_VIDEO, *TEXT_ONLY)}
