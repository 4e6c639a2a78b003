"""transformers' video processors, run from their installed source with Pillow for torchvision.

Their rules for sampling, sizing and patching are the real ones. Only resizing and normalising,
which their base class leaves to torchvision, are done here.
"""

import __future__

import ast
import math
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import image_utils
from transformers.image_processing_utils import get_size_dict
from transformers.video_utils import VideoMetadata, default_sample_indices_fn

SOURCES = {"qwen2_5_vl": "qwen2_vl"}
SOURCES |= dict.fromkeys(("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3_vl")  # noqa: RUF024


class PillowVideoProcessor:
    num_frames = fps = None
    default_to_square = False

    def __init__(self, **config):
        vars(self).update(config)

    def sample_frames(self, metadata, **options):
        return default_sample_indices_fn(metadata, **options)

    def resize(self, image, size, resample, **_):
        """uint8 [..., 3, height, width]"""
        frames = image.flatten(0, -4).permute(0, 2, 3, 1).numpy()
        resized = [Image.fromarray(f).resize((size.width, size.height), resample) for f in frames]
        return (
            torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2).unflatten(0, image.shape[:-3])
        )

    def normalise(self, video):
        mean, std = (torch.tensor(x)[:, None, None] for x in (self.image_mean, self.image_std))
        return ((video / 255 - mean) / std).contiguous()


def video_processor(family, config):
    name = SOURCES.get(family, family)
    path = Path(transformers.__file__).parent / "models" / name / f"video_processing_{name}.py"
    tree = ast.parse(path.read_text())
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant))
        or (isinstance(node, ast.ClassDef) and node.name.endswith("VideoProcessor"))
    ]
    kind = next(node for node in tree.body if isinstance(node, ast.ClassDef))
    kind.body = [node for node in kind.body if not ast.unparse(node).startswith("valid_kwargs")]
    for node in ast.walk(tree):
        node.decorator_list = [d for d in getattr(node, "decorator_list", ()) if "static" in str(d)]
    names = vars(image_utils) | {"BaseVideoProcessor": PillowVideoProcessor, "math": math}
    names |= {"torch": torch, "get_size_dict": get_size_dict}
    exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), names)
    return names[kind.name](**config)


def metadata(frames, fps):
    return VideoMetadata(frames, float(fps), duration=frames / float(fps))
