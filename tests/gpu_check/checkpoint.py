"""Writes a checkpoint of a `Shape`, with random weights."""

import itertools
import json

import torch
from safetensors.torch import save_file

from tests.support import hollow
from tests.support.checkpoints import edit_json

_SHARD_BYTES = 1 << 30


def write(shape, folder, device="cpu"):
    """A shard at a time, so that the whole need fit in no memory. A card draws numbers quickest."""
    folder.mkdir(parents=True, exist_ok=True)
    facts = shape.facts
    hollow.write_description(facts, folder)
    _fill_vocabulary(folder, facts.config["vocab_size"])
    generator, files = torch.Generator(device).manual_seed(0), {}
    tensors = hollow.plain_shapes(facts, hollow.skeleton(facts))
    for number, shard in _shards(tensors):
        file = f"model-{number}.safetensors"
        values = {name: _random(name, tensors[name], generator) for name in shard}
        save_file(values, folder / file, {"format": "pt"})
        files |= dict.fromkeys(values, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_for_parts(bench, shapes):
    for shape in shapes:
        folder = write(shape, bench.shared / shape.folder_name, bench.device)
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        bench.check(f"{shape.name} is written", size >= shape.weight_bytes, f"{size / 1e9:.1f} GB")


def _shards(tensors):
    ends = itertools.accumulate(2 * torch.Size(size).numel() for size in tensors.values())
    numbers = {name: end // _SHARD_BYTES for name, end in zip(tensors, ends, strict=True)}
    return itertools.groupby(tensors, numbers.get)


def _random(name, size, generator):
    """As large as the tiny checkpoints' weights, so that every input shows in the output."""
    noise = torch.randn(size, generator=generator, device=generator.device)
    if len(size) > 1:
        return noise.mul_(1.5 / noise[0].numel() ** 0.5).bfloat16().cpu()
    return (0.2 * noise + name.endswith("weight")).bfloat16().cpu()


def _fill_vocabulary(folder, size):
    """Gives every id a word, so that the gateway has text to make, as with a published model."""

    def fill(tokenizer):
        words = tokenizer["model"]["vocab"]
        words |= {f"Ġw{number}": number for number in range(len(words), size)}

    edit_json(folder / "tokenizer.json", fill)
