"""LoRA adapters that PEFT writes for a tiny checkpoint, and the models that it merges them into."""

import copy
import json
import warnings

import torch
from safetensors.torch import load_file, save_file

OUTSIDE_THE_LANGUAGE_MODEL = r".*(vis|vpm|resampler|connector|projector|merger|audio).*"
WEIGHTS = "adapter_model.safetensors"


def write_adapter(base, folder, seed=0, dtype=torch.float32, **options):
    """Returns a merged copy of `base`, which is transformers' model. `options` are LoraConfig's.

    By default it changes every linear layer of the language model but the head, and by enough
    that each of them shows in the output.
    """
    import peft

    every_layer = {"target_modules": "all-linear", "exclude_modules": OUTSIDE_THE_LANGUAGE_MODEL}
    options = (
        {"r": 4, "lora_alpha": 6} | ({} if "target_modules" in options else every_layer) | options
    )
    with warnings.catch_warnings(action="ignore"):  # of tied heads, and of saving embeddings
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options))
        generator = torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if ".lora_" in name:
                    noise = torch.randn(parameter.shape, generator=generator)
                    parameter.copy_((0.5 * noise / parameter[0].numel() ** 0.5).to(dtype))
        model.save_pretrained(folder)
        if dtype != torch.float32:
            edit_tensors(folder, lambda tensors: {n: t.to(dtype) for n, t in tensors.items()})
        return model.merge_and_unload().eval()


def edit_tensors(folder, change):
    """`change` returns the new tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(tensors), folder / WEIGHTS)


def flag(**folders):
    """The value of EPD_LORA_MODULES."""
    return json.dumps([f"{name}={folder}" for name, folder in folders.items()])
