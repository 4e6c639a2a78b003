"""What a model's weights take once they are loaded, from its config and its files' headers."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from epd.models.family import Model
from epd.models.formats import GROUP_SIZES
from epd.models.tensor_index import StoredTensor, read_index
from epd.settings import Quantization

_FLOATS = ("F16", "BF16", "F32")
_SCALE_BYTES, _ZERO_BYTES = 4, 1  # for each output and group, however the checkpoint has them
_COLUMN_BYTES = 8  # for each input of a layer that reorders them
_EMBEDS = re.compile(r"pos_embed|position_embedding|patch_embed|embed_tokens")


@dataclass
class WeightSizes:
    """Of the tensors of one half of a model."""

    narrow_values: int = 0  # in the matrices that are stored quantised
    narrow_bytes: float = 0  # of those, which is the same on every device
    plain_values: int = 0
    plain_stored_bytes: float = 0
    linear_values: int = 0  # of the plain ones, those in linear layers other than embeddings

    @property
    def stored_bytes_each(self) -> float:
        """Of a plain value."""
        return self.plain_stored_bytes / max(self.plain_values, 1)


def read_sizes(model: Model, widest_group: float) -> tuple[WeightSizes, WeightSizes]:
    """The vision tower's and the language model's, with a scale for `widest_group` at most."""
    index = read_index(model.checkpoint.weight_files)
    vision, language = WeightSizes(), WeightSizes()
    for name, tensor in index.items():
        if name.startswith(model.skipped):
            continue
        as_plain = f"{name.rpartition('.')[0]}.weight"
        sizes = language if model.is_language_tensor(as_plain) else vision
        if narrow := _narrow(name, index, widest_group):
            sizes.narrow_values += narrow[0]
            sizes.narrow_bytes += narrow[1]
        elif name.endswith("_g_idx"):
            sizes.narrow_bytes += tensor.values * _COLUMN_BYTES
        elif tensor.dtype in _FLOATS and not name.endswith(("_scale", "_scale_inv", ".scales")):
            sizes.plain_values += tensor.values
            sizes.plain_stored_bytes += tensor.values * tensor.value_bytes
            if len(tensor.shape) == 2 and name.endswith(".weight") and not _EMBEDS.search(name):
                sizes.linear_values += tensor.values
    return vision, language


def rounded_bytes_each(quantization: Quantization, widest_group: float) -> float:
    """Of a weight that is rounded as it loads."""
    return 1 + _SCALE_BYTES / widest_group if quantization == "fp8" else 1


def _narrow(
    name: str, index: Mapping[str, StoredTensor], widest_group: float
) -> tuple[int, float] | None:
    """The values and the bytes of the quantised matrix that `name` holds, if it holds one."""
    tensor = index[name]
    if tensor.dtype == "F8_E4M3":
        inputs, groups = tensor.shape[-1], 1.0
        scales = index.get(f"{name}_scale_inv") or index.get(f"{name}_scale")
        if scales and len(scales.shape) == len(tensor.shape):
            groups = min(scales.shape[-1], math.ceil(inputs / GROUP_SIZES[0]))
        scales_each = max(groups / inputs, 1 / widest_group)
        return tensor.values, tensor.values * (1 + scales_each * _SCALE_BYTES)
    for packed, scale in (("_packed", "_scale"), (".qweight", ".scales")):
        if name.endswith(packed) and (scales := index.get(name.removesuffix(packed) + scale)):
            values = 8 * tensor.values
            groups = max(scales.values, values / widest_group)
            return values, values / 2 + groups * (_SCALE_BYTES + _ZERO_BYTES)
    return None
