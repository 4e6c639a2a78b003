"""What LoRA adapters take once they are loaded, from their files' headers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from epd.models.adapters import Adapter, Update

_STACKED_WITH = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "in_proj_z": "in_proj_qkv",
    "in_proj_b": "in_proj_a",
}
_RANK_STEP = 8
_CARD_TILE, _HOST_TILE = 128, 64  # the kernels pad outputs to these, and on a card inputs too


@dataclass(frozen=True)
class AdapterSizes:
    values: int = 0
    widest: int = 0  # the most outputs of a changed layer that every token passes

    @staticmethod
    def of(adapters: Sequence[Adapter], *, on_gpu: bool) -> "AdapterSizes":
        layers: dict[str, dict[str, list[Update]]] = defaultdict(lambda: defaultdict(list))
        for adapter in adapters:
            for update in adapter.updates:
                if update.projection:
                    parent, dot, name = update.projection.rpartition(".")
                    layer = parent + dot + _STACKED_WITH.get(name, name)
                    layers[layer][adapter.name].append(update)
        tile, input_step = (_CARD_TILE, _CARD_TILE) if on_gpu else (_HOST_TILE, _RANK_STEP)
        values = widest = 0
        for layer, by_adapter in layers.items():
            updates = {each.projection: each for own in by_adapter.values() for each in own}
            outputs = sum(update.b.shape[0] for update in updates.values())
            inputs = max(update.a.shape[1] for update in updates.values())
            rank = max(sum(update.a.shape[0] for update in own) for own in by_adapter.values())
            down = _padded(rank, tile) * _padded(inputs, input_step)
            up = _padded(outputs, tile) * _padded(rank, input_step)
            values += len(by_adapter) * (down + up)
            widest = max(widest, outputs if layer.startswith("layers.") else 0)
        return AdapterSizes(values, widest)


def _padded(size: int, step: int) -> int:
    return size + -size % step
