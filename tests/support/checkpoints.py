"""Tiny checkpoints with random weights, made by transformers."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CORPUS = (
    "What is in this picture? Describe the image and compare it with the other one.\n\n"
    "User: Assistant: System: You are a helpful assistant. The quick brown fox jumps over "
    "the lazy dog, and then there is nothing more to say about it. "
)

VLM_SPECIALS = [
    "<|im_start|>",
    "<end_of_utterance>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<box>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
VLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
TEXT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def tokenizer(specials, eos, template):
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([CORPUS], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, chat_template=template)


def language_config(tokens, **changes):
    return {
        "model_type": "llama",
        "vocab_size": len(tokens) + 3,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokens.eos_token_id,
        **changes,
    }


def save(model, folder, seed, dtype=torch.bfloat16, **options):
    """With weights large enough that every input, bias and norm shows in the output."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() > 1:
                matrix = parameter[0] if ".experts." in name else parameter  # those are stacked
                parameter.copy_(noise * 1.5 / matrix[0].numel() ** 0.5)
            else:
                parameter.copy_(0.2 * noise + name.endswith("weight"))
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def edit_json(path, change):
    """`change` edits the file's content in place."""
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def llama(folder, seed=0, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    tokens = tokenizer(["<|im_start|>", "<|im_end|>"], "<|im_end|>", TEXT_TEMPLATE)
    tokens.save_pretrained(folder)
    config = LlamaConfig(**language_config(tokens, tie_word_embeddings=True, **changes))
    return save(LlamaForCausalLM(config), folder, seed)


def idefics3(folder, seed=0, tile=48, patch=8, shuffle=2, family="Idefics3", **language_changes):
    """By default a tile is 9 tokens, and a picture is at most 4 x 4 tiles and an overview."""
    import transformers

    tokens = tokenizer(VLM_SPECIALS, "<end_of_utterance>", VLM_TEMPLATE)
    tokens.save_pretrained(folder)
    processor = {
        "image_processor_type": f"{family}ImageProcessor",
        "size": {"longest_edge": 4 * tile},
        "max_image_size": {"longest_edge": tile},
        "image_mean": [0.48, 0.45, 0.4],
        "image_std": [0.26, 0.27, 0.28],
        "resample": 1,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    config = getattr(transformers, f"{family}Config")(
        text_config=language_config(tokens, **language_changes),
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 52,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": tile,
            "patch_size": patch,
        },
        scale_factor=shuffle,
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        tie_word_embeddings=False,
    )
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    model.generation_config.eos_token_id = tokens.eos_token_id
    return save(model, folder, seed)
