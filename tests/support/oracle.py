"""What transformers computes for a request, in float32 with its PIL image processor."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.clips import Footage

NUMBERS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905


class Oracle:
    def __init__(self, folder):
        from epd_cli.reference_model import ReferenceModel

        self.folder = Path(folder)
        self.family = json.loads((self.folder / "config.json").read_text())["model_type"]
        if self.family == "minicpmv":
            from tests.support.minicpm_oracle import Reference

            self.reference = Reference(self.folder)
        else:
            self.reference = ReferenceModel(self.folder)
        self.tokenizer = self.reference.tokenizer
        self.processor = self.reference.processor
        self.model = self.reference.model

    def inputs(self, parts, split=True, sampling=None, **options):
        """`parts` are the texts, pictures and `Footage` of one user message.

        `options` go to the processor, and `sampling` to its rule for choosing frames.
        """
        if not split:
            options["do_image_splitting"] = False
        if self.family == "minicpmv" or not any(isinstance(part, Footage) for part in parts):
            return self.reference.chat_inputs(parts, **options)
        (clip,) = (part for part in parts if isinstance(part, Footage))
        video = self.video_inputs(clip, sampling or {}, **options)
        if self.family == "smolvlm":
            return self._smolvlm_inputs(parts, video)
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "video" if part is clip else "image"}
            for part in parts
        ]
        messages = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str | Footage)]
        stand_in = mock.Mock(
            return_value=video, merge_size=2, temporal_patch_size=2, valid_kwargs=None
        )
        stand_in.downsample_mode = options.get("downsample_mode", "16x")
        stand_in.fetch_videos = lambda videos, **_: videos
        with mock.patch.object(self.processor, "video_processor", stand_in):
            inputs = self.processor(
                text=text,
                images=[images] if images else None,
                videos=[np.stack(clip.frames)],
                return_tensors="pt",
                **options,
            )
        unused = ("video_metadata", "num_soft_tokens_per_video")
        return {name: value for name, value in inputs.items() if name not in unused}

    def video_processor(self):
        from tests.support.video_processors import video_processor

        names = ("video_preprocessor_config.json", "preprocessor_config.json")
        names += ("processor_config.json",)
        path = next(self.folder / name for name in names if (self.folder / name).exists())
        config = json.loads(path.read_text())
        return video_processor(self.family, config.get("video_processor", config))

    def video_inputs(self, clip, sampling, **options):
        from transformers.image_utils import SizeDict

        from tests.support.video_processors import metadata

        processor, facts = self.video_processor(), metadata(len(clip.frames), clip.fps)
        # These two families' processors leave the default to their callers.
        defaults = {"llava_onevision": {"num_frames": min(32, len(clip.frames))}}
        defaults |= dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), {"fps": 2})  # noqa: RUF024
        chosen = processor.sample_frames(facts, **(sampling or defaults.get(self.family, {})))
        facts.frames_indices = list(map(int, chosen))
        frames = np.stack([clip.frames[index] for index in facts.frames_indices])
        video = torch.from_numpy(frames).permute(0, 3, 1, 2)[None]
        if self.family in ("gemma4", "minicpmv4_6"):
            return {**processor.whole(video[0], facts, **options), "video_metadata": [facts]}
        options = {"size": SizeDict(**processor.size), "resample": processor.resample}
        if not self.family.startswith("qwen"):
            pixels = processor.normalise(processor.resize(video, **options))
            return {"pixel_values_videos": pixels, "video_metadata": [facts]}
        video = processor.resize(
            video, factor=2 * processor.patch_size, temporal_factor=2, **options
        )
        patches, *grid = processor.patchify(processor.normalise(video), processor.patch_size, 2, 2)
        return {
            "pixel_values_videos": patches[0],
            "video_grid_thw": torch.tensor([grid]),
            "video_metadata": [facts],
        }

    def _smolvlm_inputs(self, parts, video):
        """Its processor takes no pictures beside a video, so each item is processed alone."""
        from transformers.models.smolvlm import processing_smolvlm as source

        names = {"fake_image_token": "<fake_token_around_image>", "image_token": "<image>"}
        names |= {"global_image_token": "<global-img>"}
        processor = SimpleNamespace(image_seq_len=self.processor.image_seq_len, **names)
        content, pixels = [], []
        for part in parts:
            if isinstance(part, Footage):
                with mock.patch.object(source, "num2words", NUMBERS.__getitem__):
                    part = source.SmolVLMProcessor.replace_video_token(processor, video, 0)
                pixels.append(video["pixel_values_videos"])
            elif not isinstance(part, str):
                image = self.processor.image_processor(
                    part, return_row_col_info=True, return_tensors="pt"
                )
                part = source.SmolVLMProcessor.replace_image_token(processor, image, 0)
                pixels.append(image["pixel_values"])
            content.append({"type": "text", "text": part})
        messages = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        return {**self.tokenizer(text, return_tensors="pt"), "pixel_values": torch.cat(pixels, 1)}

    def logprobs(self, inputs, answer):
        """[tokens, vocabulary]: what the model expects at each place in `answer`."""
        from epd_cli.reference_model import ReferenceModel

        return ReferenceModel.logprobs(self.reference, inputs, answer)  # which needs only `model`

    def round_language_weights(self, quantization):
        """As `--quantization` does, for an Idefics3."""
        largest, to_nearest = {
            "int8": (127, torch.round),
            "fp8": (448, lambda x: x.to(torch.float8_e4m3fn).float()),
        }[quantization]
        for name, layer in self.model.named_modules():
            if isinstance(layer, torch.nn.Linear) and ("text_model" in name or name == "lm_head"):
                step = layer.weight.data.abs().amax(1, keepdim=True) * (1 / largest)
                layer.weight.data = to_nearest(layer.weight.data / step) * step

    @torch.inference_mode()
    def assert_agrees(self, reply, parts, split=True, tolerance=1e-3, **options):
        """`reply` is greedy: its tokens must be transformers', and its logprobs close."""
        inputs = self.inputs(parts, split, **options)
        assert reply.usage["prompt_tokens"] == inputs["input_ids"].shape[1]
        if "downsample_mode" in options:  # which the model must be told as well
            inputs["downsample_mode"] = options["downsample_mode"]
        output = self.model.generate(
            **inputs,
            max_new_tokens=len(reply.tokens),
            do_sample=False,
            use_cache=True,
            eos_token_id=self.model.get_input_embeddings().num_embeddings,  # never
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for entry, logits in zip(reply.tokens, output.logits, strict=True):
            top = logits[0].log_softmax(-1).topk(len(entry["top_logprobs"]))
            expected = self.tokenizer.decode(
                [int(top.indices[0])], clean_up_tokenization_spaces=False
            )
            assert bytes(entry["bytes"]).decode(errors="replace") == expected
            ours = [entry["logprob"], *(other["logprob"] for other in entry["top_logprobs"])]
            assert ours == pytest.approx(
                [float(top.values[0]), *top.values.tolist()], abs=tolerance
            )
