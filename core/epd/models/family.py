"""What the engine and the services may know about a model, whatever its family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from epd.errors import InvalidRequest, StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.language import OUTPUT_HEAD, DecoderConfig
from epd.models.layout import Clip, MediaLayout, Pixels, Preprocessing, Size, UnitShape, VideoCut
from epd.plan import Span

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from epd.models.networks.decoder import Decoder
    from epd.models.networks.loader import Loader

ChatParts = list[dict[str, str]]
ChatContent = Callable[[ChatParts], ChatParts | str]


class Tower(Protocol):
    def __call__(self, units: "list[Tensor]") -> "list[Tensor]":
        """Encode each unit's uint8 pixels, on the device, into its [rows, width] embedding."""


class Vision(ABC):
    """How a family cuts media into units, encodes them and feeds them to its language model."""

    placeholders: Mapping[str, str]
    """What the chat template writes for an "image" and, if the family takes one, a "video"."""
    markers: tuple[str, ...]
    """The control tokens that lay media out. Typed in a message, they are text."""
    width: int
    """Of a unit's embedding: the hidden size, and as much again for each later layer it feeds."""
    resolution: Mapping[str, int]
    """The fields of `Preprocessing` that set its resolution, with the checkpoint's values."""
    tiles_several_images = True
    """If not, each picture of a request that has several is cut as if its detail were low."""

    @abstractmethod
    def cut(self, image: "Image", options: Preprocessing) -> tuple[MediaLayout, list[Pixels]]:
        """Resize and cut an RGB picture into units, as the family's image processor does."""

    @abstractmethod
    def cut_bytes(self, size: Size, options: Preprocessing) -> int:
        """At least the memory that `cut` takes for such a picture, besides the picture."""

    @abstractmethod
    def picture_size(self, size: Size, options: Preprocessing) -> Size:
        """What `cut` first resizes such a picture to. A page is drawn at that, and stays sharp."""

    def cut_video(self, clip: Clip, options: Preprocessing) -> VideoCut:
        """Choose frames and their size, as the family's video processor does."""
        raise InvalidRequest("this model takes no video")

    @abstractmethod
    def rows(self, shape: UnitShape) -> int:
        """Rows in the embedding of such a unit. Raises InvalidRequest if the tower takes none."""

    @abstractmethod
    def patches(self, shape: UnitShape) -> int:
        """Rows that such a unit has inside the tower, which is what its memory grows with."""

    @abstractmethod
    def sample_shape(self) -> UnitShape:
        """The shape of a typical unit, for warming up."""

    def largest_shape(self, context_tokens: int) -> UnitShape:
        """Under the checkpoint's settings, no unit that fits the context has more patches."""
        return self.sample_shape()

    def step_values_per_patch(self, tower: Mapping[str, Any]) -> int:
        """At least what a step takes on a card, with the allocator's waste."""
        hidden = tower.get("embed_dim") or tower["hidden_size"]
        inner = tower.get("intermediate_size") or hidden * tower["mlp_ratio"]
        return int(4 * hidden + 3 * inner + self.width // 2)

    @abstractmethod
    def load_tower(self, load: "Loader") -> Tower: ...

    def chat_template(self, source: str) -> str:
        """The template to use, for a family whose processor does more than to render `source`."""
        return source

    def chat_content(self, source: str, *, shipped: bool) -> ChatContent | None:
        """What the family's own code makes of a message's parts before `source` sees them."""
        return None

    def assemble(self, span: Span, units: "list[Tensor]") -> "Tensor":
        """A span's input rows, [span.length, width], from its units' embeddings on the host."""
        import torch

        rows = self._follow_recipe(span.recipe, units[0] if len(units) == 1 else torch.cat(units))
        if len(rows) != span.length:
            raise InvalidRequest(f"a span of {span.length} tokens has units of {len(rows)} rows")
        return rows

    def _follow_recipe(self, recipe: tuple[int, ...], rows: "Tensor") -> "Tensor":
        return rows


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    language: DecoderConfig
    language_prefixes: tuple[str, ...]
    """Where the language model's tensors may be, since transformers has renamed them over time."""
    vision: Vision | None = None
    reasoning: Literal["think", "gemma4"] | None = None
    """How it marks its thinking, if replies are to be split there by default."""
    skipped: tuple[str, ...] = ()
    """How the names of the tensors that no role reads begin."""

    def load_decoder(self, load: "Loader", max_model_len: int) -> "Decoder":
        from epd.models.networks.decoder import Decoder

        landmark = f"{self.language.ends.modules[0]}.weight"
        prefix = load.weights.prefix(self.language_prefixes, landmark)
        return Decoder(self.language, load, prefix, max_model_len)

    def is_language_tensor(self, name: str) -> bool:
        parts = ("layers", *self.language.ends.modules)
        starts = tuple(f"{prefix}.{part}." for prefix in self.language_prefixes for part in parts)
        return name.startswith(starts) or name.endswith("lm_head.weight")

    def within_language(self, module: str) -> str | None:
        """A module's name in any of its spellings, without what they differ in, if it is there."""
        parts = ("layers", *self.language.ends.modules)
        for prefix in self.language_prefixes:
            rest = module.removeprefix(f"{prefix}.")
            if rest != module and rest.partition(".")[0] in parts:
                return rest
        return OUTPUT_HEAD if module.rpartition(".")[2] == OUTPUT_HEAD else None

    def context_length(self, requested: int | None) -> int:
        longest = self.language.max_positions
        if requested is not None and requested > longest:
            raise StartupError(f"--max-model-len {requested} is more than the model's {longest}")
        return requested or longest

    def embedding_bytes(self, rows: int) -> int:
        """What a budget is charged for these rows: their float32 size, whatever their type."""
        return rows * (self.vision.width if self.vision else 0) * 4
