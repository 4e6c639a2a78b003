"""MiniCPM-V 2.6, which transformers lacks, put together from parts that it and PyTorch have."""

import json

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer

from tests.support.clips import Footage


def buckets(patches, side):
    """As the published code finds them. Idefics2's own rule rounds otherwise at some sizes."""
    fractions = torch.arange(0, 1 - 1e-6, 1 / torch.tensor(patches, dtype=torch.int32))
    return torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)


def sampled(total, fps, limit=64):
    """The frames that the model's card chooses."""
    frames = np.arange(0, total, round(fps) or 1)
    gap = len(frames) / limit
    return (frames[(np.arange(limit) * gap + gap / 2).astype(int)] if gap > 1 else frames).tolist()


class Resampler(nn.Module):
    def __init__(self, inputs, width, queries):
        super().__init__()
        self.query = nn.Parameter(torch.empty(queries, width))
        self.proj = nn.Parameter(torch.empty(width, width))
        self.kv_proj = nn.Linear(inputs, width, bias=False)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, 1e-6) for _ in range(3))
        self.attn = nn.MultiheadAttention(width, width // 128)

    def forward(self, x, rows, columns):
        quarter = len(self.proj) // 4
        rates = 1e4 ** -(torch.arange(quarter) / quarter)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        y_angles, x_angles = places.T[:, :, None] * rates
        waves = torch.cat([x_angles.sin(), x_angles.cos(), y_angles.sin(), y_angles.cos()], 1)
        values = self.ln_kv(self.kv_proj(x))
        return self.ln_post(self.attn(self.ln_q(self.query), values + waves, values)[0]) @ self.proj


class MiniCpm(nn.Module):
    def __init__(self, config):
        super().__init__()
        text = {k: v for k, v in config.items() if k not in ("model_type", "quantization_config")}
        tower = {k: v for k, v in text.pop("vision_config").items() if k != "model_type"}
        self.llm = hf.Qwen2ForCausalLM(hf.Qwen2Config(**text))
        self.vpm = Idefics2VisionTransformer(hf.Idefics2Config(vision_config=tower).vision_config)
        self.resampler = Resampler(tower["hidden_size"], text["hidden_size"], text["query_num"])

    def encode(self, pixels):
        """One normalised slice, [3, height, width]."""
        embeddings = self.vpm.embeddings
        x, side = embeddings.patch_embedding(pixels), embeddings.num_patches_per_side
        _, rows, columns = x.shape
        ids = buckets(rows, side)[:, None] * side + buckets(columns, side)
        x = x.flatten(1).T + embeddings.position_embedding(ids.flatten())
        x = self.vpm.post_layernorm(self.vpm.encoder(x[None]).last_hidden_state[0])
        return self.resampler(x, rows, columns)


class Slicer(hf.MiniCPMV4_6ImageProcessorPil):
    """Version 4.6's slicing, but to multiples of one patch."""

    def find_best_resize(self, image_size, scale_resolution, patch_size, **options):
        size = super().find_best_resize(image_size, scale_resolution, patch_size / 4, **options)
        return tuple(map(int, size))

    def reshape_by_patch(self, image, patch_size):
        self.slices.append(torch.from_numpy(np.ascontiguousarray(image)))
        return super().reshape_by_patch(image, patch_size)

    def cut(self, image, **options):
        """The normalised units, and the rows and columns of the slices among them."""
        self.slices = []
        (grid,) = self(image, **options)["grids"]
        return self.slices, grid


class Reference:
    """Stands in for `ReferenceModel`."""

    def __init__(self, folder):
        config, processor = (
            json.loads((folder / name).read_text())
            for name in ("config.json", "preprocessor_config.json")
        )
        self.tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder)
        self.processor = Slicer(
            **processor, image_mean=processor["norm_mean"], image_std=processor["norm_std"]
        )
        self.whole = MiniCpm(config).eval()
        self.whole.load_state_dict(load_file(folder / "model.safetensors"))
        self.model = self.whole.llm
        self.rows = "<unk>" * config["query_num"]

    def expand(self, image, **options):
        """A picture's text, without its number, and its units."""
        units, (rows, columns) = self.processor.cut(image, **options)
        grid = "\n".join(f"<slice>{self.rows}</slice>" * columns for _ in range(rows))
        return f"<image>{self.rows}</image>{grid}", units

    @torch.inference_mode()
    def chat_inputs(self, parts, **options):
        lines, units = [], []
        for part in parts:
            if isinstance(part, str):
                lines.append(part)
                continue
            if isinstance(part, Footage):
                frames = (part.frames[n] for n in sampled(len(part.frames), part.fps))
                cuts = [self.expand(frame, **{"max_slice_nums": 2, **options}) for frame in frames]
                lines += [text for text, _ in cuts]
            else:
                cuts = [self.expand(part, **options)]
                number = sum(line.startswith("<image_id>") for line in lines)
                lines.append(f"<image_id>{number}</image_id>{cuts[0][0]}")
            units += [unit for _, cut in cuts for unit in cut]
        ids = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": "\n".join(lines)}],
            add_generation_prompt=True,
            return_tensors="pt",
        )["input_ids"]
        rows = self.model.get_input_embeddings()(ids)
        if units:
            is_row = ids == self.tokenizer.convert_tokens_to_ids("<unk>")
            rows[is_row] = torch.cat([self.whole.encode(unit) for unit in units])
        return {"input_ids": ids, "inputs_embeds": rows, "attention_mask": torch.ones_like(ids)}
