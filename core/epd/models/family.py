"""What the engine and the services may know about a model, whatever its family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from epd.errors import InvalidRequest, StartupError
from epd.models.checkpoint import Checkpoint
from epd.plan import Span

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from epd.models.networks.decoder import Decoder
    from epd.models.networks.weights import Weights
    from epd_kernels.ops import Kernels

Detail = Literal["low", "high"]
Pixels = NDArray[np.uint8]  # [frames, height, width, 3]
UnitShape = tuple[int, ...]


@dataclass(frozen=True)
class DecoderConfig:
    """A Llama-style language model."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    activation: str
    rope: Mapping[str, Any]
    max_positions: int
    tied_embeddings: bool
    position_axes: int = 1

    @staticmethod
    def read(config: Mapping[str, Any], *, tied_embeddings: bool) -> "DecoderConfig":
        rope = config["rope_parameters"]
        if rope["rope_type"] != "default":
            raise StartupError(f"RoPE scaling of type {rope['rope_type']} is not supported")
        heads = config["num_attention_heads"]
        return DecoderConfig(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            norm_eps=config["rms_norm_eps"],
            activation=config["hidden_act"],
            rope=rope,
            max_positions=config["max_position_embeddings"],
            tied_embeddings=tied_embeddings,
        )

    @property
    def kv_values_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        layer = self.hidden_size * (attention + 3 * self.intermediate_size)
        return self.layers * layer + 2 * self.vocab_size * self.hidden_size


@dataclass(frozen=True)
class SpanLayout:
    length: int
    units: tuple[int, ...]  # indexes into the item's units
    recipe: tuple[int, ...] = ()


@dataclass(frozen=True)
class MediaLayout:
    """How one media item appears in a prompt."""

    text: str  # replaces the item's placeholder; its media tokens are the spans, in order
    spans: tuple[SpanLayout, ...]
    size: tuple[int, int]  # width and height after resizing


class Tower(Protocol):
    def __call__(self, units: "list[Tensor]") -> "list[Tensor]":
        """Encode each unit's uint8 pixels, on the device, into its [rows, width] embedding."""


class Vision(ABC):
    """How a family cuts media into units, encodes them and feeds them to its language model."""

    placeholders: Mapping[str, str]
    """What the chat template writes for an "image" and, if the family takes one, a "video"."""
    markers: tuple[str, ...]
    """The control tokens that lay media out. Typed in a message, they are text."""
    media_token_id: int
    width: int
    """Of a unit's embedding."""

    @abstractmethod
    def cut(self, image: "Image", detail: Detail) -> tuple[MediaLayout, list[Pixels]]:
        """Resize and cut an RGB picture into units, as the family's image processor does."""

    @abstractmethod
    def rows(self, shape: UnitShape) -> int:
        """Rows in the embedding of such a unit. Raises InvalidRequest if the tower takes none."""

    @abstractmethod
    def patches(self, shape: UnitShape) -> int:
        """Rows that such a unit has inside the tower, which is what its memory grows with."""

    @abstractmethod
    def sample_shape(self) -> UnitShape:
        """The shape of a typical unit, for warming up."""

    @abstractmethod
    def load_tower(self, weights: "Weights", kernels: "Kernels") -> Tower: ...

    def chat_template(self, shipped: str | None) -> str | None:
        """The template to use, for a family whose processor does not always use the shipped one."""
        return shipped

    def assemble(self, span: Span, units: "list[Tensor]") -> "Tensor":
        """A span's input rows, [span.length, width], from its units' embeddings."""
        import torch

        rows = units[0] if len(units) == 1 else torch.cat(units)
        if len(rows) != span.length:
            raise InvalidRequest(f"a span of {span.length} tokens has units of {len(rows)} rows")
        return rows


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    language: DecoderConfig
    language_prefix: str
    """Where the language model's tensors are in the checkpoint."""
    vision: Vision | None = None

    def load_decoder(
        self, weights: "Weights", kernels: "Kernels", max_len: int, *, samples: bool
    ) -> "Decoder":
        from epd.models.networks.decoder import Decoder

        return Decoder(self.language, weights, self.language_prefix, kernels, max_len, samples)

    def is_language_tensor(self, name: str) -> bool:
        return name.startswith((f"{self.language_prefix}.", "lm_head."))

    def context_length(self, requested: int | None) -> int:
        longest = self.language.max_positions
        if requested is not None and requested > longest:
            raise StartupError(f"--max-model-len {requested} is more than the model's {longest}")
        return requested or longest

    def embedding_bytes(self, rows: int) -> int:
        """What a budget is charged for these rows: their float32 size, whatever their type."""
        return rows * (self.vision.width if self.vision else 0) * 4
