"""Tiny checkpoints whose bytes never change, so that recorded bits and keys stay comparable.

A recorded model is its text files and its tensors' shapes. The weights come from a hash, since no
library promises the same random floats on every CPU and in every version.
"""

import json
import math

import numpy as np
import torch
from blake3 import blake3
from safetensors.torch import load_file, save_file


def describe(folder):
    """What `build` needs to make a checkpoint of this one's form."""
    shapes = {
        name: list(tensor.shape)
        for path in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(path).items()
    }
    paths = (path for path in sorted(folder.iterdir()) if ".safetensors" not in path.suffixes)
    files = {p.name: json.loads(p.read_text()) if _is_json(p) else p.read_text() for p in paths}
    return {"files": files, "shapes": shapes}


def build(description, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in description["files"].items():
        path = folder / name
        path.write_text(json.dumps(content) if _is_json(path) else content)
    tensors = {name: _weight(name, shape) for name, shape in description["shapes"].items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _is_json(path):
    return path.suffix == ".json"


def _weight(name, shape):
    noise = np.frombuffer(blake3(name.encode()).digest(math.prod(shape)), np.int8) / 128
    if len(shape) > 1:
        values = noise * 2.5 / math.sqrt(math.prod(shape[1:]))
    else:
        values = noise * 0.3 + name.endswith("weight")
    return torch.from_numpy(values.astype(np.float32)).bfloat16().view(shape)
