"""An Idefics3 vision tower in OpenVINO, for `tower_speed.py`, which runs it in another venv.

Usage: python benchmarks/openvino_tower.py CHECKPOINT EXPORTS TILES.npy THREADS

It prints the names of its variants. Then, for each name that it reads, it encodes the first tile,
saves the embedding in EXPORTS and prints the seconds that it took. Models that it has exported stay
in EXPORTS. NNCF calibrates the int8 one on all the tiles, with its recipe for transformers.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import openvino as ov


def export(checkpoint: str, exports: Path, tiles: np.ndarray) -> None:
    import nncf
    import torch
    from transformers import AutoModel

    class Tower(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            model = AutoModel.from_pretrained(checkpoint, dtype=torch.float32)
            self.vision, self.connector = model.vision_model, model.connector

        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            """A whole tile needs no mask, and takes every position in order."""
            embed = self.vision.embeddings
            x = embed.patch_embedding(pixels).flatten(2).transpose(1, 2)
            x = x + embed.position_embedding.weight
            for layer in self.vision.encoder.layers:
                x = layer(x, None)
            embedding: torch.Tensor = self.connector(self.vision.post_layernorm(x))
            return embedding

    with torch.no_grad():
        example = torch.from_numpy(tiles[:1])
        model = ov.convert_model(Tower().eval(), example_input=example, input=[example.shape])
    ov.save_model(model, exports / "float.xml", compress_to_fp16=False)
    samples = nncf.Dataset(list(tiles[:, None]))
    int8 = nncf.quantize(
        model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(tiles)
    )
    ov.save_model(int8, exports / "int8.xml", compress_to_fp16=False)


def main(checkpoint: str, folder: str, tiles_path: str, threads: str) -> None:
    exports, tiles, core = Path(folder), np.load(tiles_path), ov.Core()
    if not (exports / "int8.xml").exists():
        with contextlib.redirect_stdout(sys.stderr):
            export(checkpoint, exports, tiles)
    variants = {"float32": ("float", "f32"), "int8": ("int8", "f32")}
    if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):  # and then its default
        variants |= {"bfloat16": ("float", "bf16"), "int8 and bfloat16": ("int8", "bf16")}
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    towers = {
        name: core.compile_model(
            exports / f"{file}.xml", "CPU", settings | {"INFERENCE_PRECISION_HINT": rest}
        )
        for name, (file, rest) in variants.items()
    }
    print(json.dumps(list(towers)), flush=True)
    for line in sys.stdin:
        started = time.perf_counter()
        embedding = towers[line.strip()](tiles[:1])[0]
        seconds = time.perf_counter() - started
        np.save(exports / "embedding.npy", embedding[0])
        print(seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
