"""Qwen2.5-VL-7B's shape, and smaller ones of its architecture for a card that it does not fit."""

from dataclasses import dataclass, replace

from tests.support import published


@dataclass(frozen=True)
class Shape:
    name: str
    language: dict
    """What differs from the published config. So does `vision`, in the tower's."""
    vision: dict

    @property
    def folder_name(self):
        return f"{self.facts.config['num_hidden_layers']}-layers"

    @property
    def facts(self):
        config = published.QWEN2_5_VL.config
        tower = config["vision_config"] | self.vision
        return replace(
            published.QWEN2_5_VL, config=config | self.language | {"vision_config": tower}
        )

    @property
    def language_bytes(self):
        """Of its matrices and tables, in 16 bits. So is `vision_bytes`."""
        config = self.facts.config
        hidden = config["hidden_size"]
        layer = hidden * (2 * hidden + self._kv_values + 3 * config["intermediate_size"])
        return 2 * (config["num_hidden_layers"] * layer + 2 * hidden * config["vocab_size"])

    @property
    def vision_bytes(self):
        tower = self.facts.config["vision_config"]
        hidden = tower["hidden_size"]
        layer = hidden * (4 * hidden + 3 * tower["intermediate_size"])
        merger = 4 * hidden * (4 * hidden + tower["out_hidden_size"])
        return 2 * (tower["depth"] * layer + merger)

    @property
    def weight_bytes(self):
        return self.language_bytes + self.vision_bytes

    @property
    def kv_bytes_per_token(self):
        return 2 * self.facts.config["num_hidden_layers"] * self._kv_values

    @property
    def _kv_values(self):
        config = self.facts.config
        head = config["hidden_size"] // config["num_attention_heads"]
        return 2 * head * config["num_key_value_heads"]


_TWO_BLOCKS = {"depth": 2, "fullatt_block_indexes": [1]}

FULL = Shape("Qwen2.5-VL-7B", {}, {})
SHALLOW = Shape(
    "Qwen2.5-VL-7B cut to 2 layers and 32,768 tokens",
    {"num_hidden_layers": 2, "vocab_size": 32768},
    _TWO_BLOCKS,
)
# Largest first. All have the published widths, and so run the same kernels on the same tiles.
SHAPES = (
    FULL,
    *(Shape(f"Qwen2.5-VL-7B cut to {n} layers", {"num_hidden_layers": n}, {}) for n in (14, 4)),
    SHALLOW,
)
TINY = Shape(
    "a tiny Qwen2.5-VL",
    {"num_hidden_layers": 2, "vocab_size": 1024, "hidden_size": 112, "intermediate_size": 96}
    | {"num_attention_heads": 7, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
    _TWO_BLOCKS
    | {"hidden_size": 32, "num_heads": 2, "intermediate_size": 54}
    | {"out_hidden_size": 112},
)
