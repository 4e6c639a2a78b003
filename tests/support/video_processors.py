"""transformers' video processors, run from their installed source with Pillow for torchvision.

Their rules for sampling, sizing and patching are the real ones. Only resizing and normalising,
which their base class leaves to torchvision, are done here.
"""

import __future__

import ast
import inspect
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import image_transforms, image_utils, video_utils
from transformers.image_processing_utils import BatchFeature, get_size_dict
from transformers.video_utils import VideoMetadata, default_sample_indices_fn

SOURCES = {"qwen2_5_vl": "qwen2_vl"}
SOURCES |= dict.fromkeys(("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3_vl")


class PillowVideoProcessor:
    num_frames = fps = None
    default_to_square = False
    rescale_factor = 1 / 255

    def __init__(self, **config):
        vars(self).update(config)

    def sample_frames(self, metadata, **options):
        return default_sample_indices_fn(metadata, **(options or {"num_frames": self.num_frames}))

    def whole(self, video, facts, **options):
        """All that it does to sampled frames, uint8 [frames, 3, height, width]."""
        names = inspect.signature(self._preprocess).parameters
        options = {name: getattr(self, name) for name in names if hasattr(self, name)} | options
        return self._preprocess([video], video_metadata=[facts], return_tensors="pt", **options)

    def rescale_and_normalize(self, video, *_):
        return self.normalise(video)

    @staticmethod
    def resize(image, size, resample, **_):
        """uint8 [..., 3, height, width]"""
        frames = image.flatten(0, -4).permute(0, 2, 3, 1).numpy()
        resized = [Image.fromarray(f).resize((size.width, size.height), resample) for f in frames]
        return (
            torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2).unflatten(0, image.shape[:-3])
        )

    def normalise(self, video):
        mean, std = (torch.tensor(x)[:, None, None] for x in (self.image_mean, self.image_std))
        return ((video / 255 - mean) / std).contiguous()


def _resize(video, size, interpolation, **_):
    size = image_utils.SizeDict(height=size[0], width=size[1])
    return PillowVideoProcessor.resize(video, size, interpolation)


def video_processor(family, config):
    name = SOURCES.get(family, family)
    path = Path(transformers.__file__).parent / "models" / name / f"video_processing_{name}.py"
    tree = ast.parse(path.read_text())
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant | ast.Tuple))
        or (isinstance(node, ast.ClassDef) and node.name.endswith("VideoProcessor"))
    ]
    kind = next(node for node in tree.body if isinstance(node, ast.ClassDef))
    kind.body = [node for node in kind.body if not ast.unparse(node).startswith("valid_kwargs")]
    for node in ast.walk(tree):
        node.decorator_list = [d for d in getattr(node, "decorator_list", ()) if "static" in str(d)]
    names = vars(image_transforms) | vars(video_utils) | vars(image_utils)
    names |= {"BaseVideoProcessor": PillowVideoProcessor, "BatchFeature": BatchFeature}
    names |= {"math": math, "torch": torch, "get_size_dict": get_size_dict}
    names["tvF"] = SimpleNamespace(resize=_resize)
    exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), names)
    return names[kind.name](**config)


def metadata(frames, fps):
    return VideoMetadata(frames, float(fps), duration=frames / float(fps))
