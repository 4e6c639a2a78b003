"""Tiny MiniCPM-V checkpoints. A slice is about 112 pixels square, where the real ones are 448."""

import json

from safetensors.torch import save_file

from tests.support.checkpoints import TEXT_TEMPLATE, edit_json, language_config, save, tokenizer

MARKERS = {
    "image_start_token": "<image>",
    "image_end_token": "</image>",
    "slice_start_token": "<slice>",
    "slice_end_token": "</slice>",
    "image_id_start_token": "<image_id>",
    "image_id_end_token": "</image_id>",
}
PADS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
SPECIALS = ["<|im_start|>", "<|im_end|>", *MARKERS.values()]
TEMPLATE = (
    "{% macro shown(part) %}"
    "{{ part.text if part.type == 'text' else '<|' + part.type + '_pad|>' }}{% endmacro %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ shown(part) }}{{ '\n' if not loop.last }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}\n"
)
# Ten learned positions a side have the rounding that the published 70 have.
TOWER = {"hidden_size": 144, "num_attention_heads": 2, "intermediate_size": 54}
TOWER |= {"num_hidden_layers": 3, "patch_size": 14, "image_size": 140}
SLICING = {"max_slice_nums": 9, "scale_resolution": 112, "patch_size": 14, "slice_mode": True}
MEAN, STD = [0.48, 0.45, 0.4], [0.26, 0.27, 0.28]


def minicpmv4_6(folder):
    import transformers as hf

    tokens = tokenizer([*SPECIALS, *PADS.values(), "<think>", "</think>"], "<|im_end|>", TEMPLATE)
    tokens.save_pretrained(folder)
    named = MARKERS | PADS | {"pad_token": "<|im_end|>"}
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(named))
    text = language_config(tokens, model_type="qwen3_5_text", hidden_size=84, num_hidden_layers=3)
    text |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "tie_word_embeddings": True}
    text["rope_parameters"] = {"rope_theta": 1e3, "partial_rotary_factor": 0.25}
    config = hf.MiniCPMV4_6Config(
        text_config=text,
        vision_config=dict(TOWER),
        insert_layer_id=1,
        tie_word_embeddings=True,
        **{f"{name}_id": tokens.convert_tokens_to_ids(token) for name, token in PADS.items()},
    )
    processor = {"image_processor_type": "MiniCPMV4_6ImageProcessor", "use_image_id": True}
    processor |= SLICING | {"image_mean": MEAN, "image_std": STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return save(hf.MiniCPMV4_6ForConditionalGeneration(config), folder, 0)


def minicpmv(folder):
    """Version 2.6: a flat config that names remote code, which is there and must not be run."""
    from tests.support.minicpm_oracle import MiniCpm

    tokens = tokenizer([*SPECIALS, "<unk>"], "<|im_end|>", TEXT_TEMPLATE)
    tokens.save_pretrained(folder)
    remote = {"auto_map": {"AutoTokenizer": ["remote.Tokenizer", "remote.Tokenizer"]}}
    remote["tokenizer_class"] = "MiniCPMVTokenizerFast"
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(remote))
    (folder / "remote.py").write_text("raise SystemExit('remote code was run')")

    config = language_config(tokens, model_type="minicpmv", version=2.6, hidden_size=256)
    del config["head_dim"]
    config |= {"architectures": ["MiniCPMV"], "num_attention_heads": 4, "query_num": 24}
    config |= {"auto_map": {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}}
    config |= {"rope_theta": 1e3, "sliding_window": 32, "use_sliding_window": False}
    config |= {"vision_config": TOWER | {"model_type": "siglip"}, "drop_vision_last_layer": False}
    (folder / "config.json").write_text(json.dumps(config))
    processor = {"image_processor_type": "MiniCPMVImageProcessor", "use_image_id": True}
    processor |= SLICING | {"norm_mean": MEAN, "norm_std": STD, "image_feature_size": 24}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    model = MiniCpm(config)
    model.save_pretrained = lambda _: save_file(model.state_dict(), folder / "model.safetensors")
    return save(model, folder, 0)
