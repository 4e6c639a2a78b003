"""transformers' own processor and model for a checkpoint, in float32 and without torchvision."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor

_PROCESSORS = {
    "idefics3": ("Idefics3Processor", "Idefics3ImageProcessorPil"),
    "smolvlm": ("Idefics3Processor", "SmolVLMImageProcessorPil"),  # its own needs num2words
    "qwen2_vl": ("Qwen2VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen3_vl": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen3_vl_moe": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen3_5": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen3_5_moe": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "gemma4": ("Gemma4Processor", "Gemma4ImageProcessorPil"),
    "minicpmv4_6": ("MiniCPMV4_6Processor", "MiniCPMV4_6ImageProcessorPil"),
    "llava_onevision": ("LlavaOnevisionProcessor", "LlavaOnevisionImageProcessorPil"),
}


class ReferenceModel:
    def __init__(self, folder: Path, template: str | None = None) -> None:
        config = hf.AutoConfig.from_pretrained(folder)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        self.tokenizer.chat_template = template or self.tokenizer.chat_template
        self.processor = _processor(folder, config, self.tokenizer)
        kind = hf.AutoModelForImageTextToText if self.processor else hf.AutoModelForCausalLM
        self.model = kind.from_pretrained(folder, dtype=torch.float32)

    def chat_inputs(self, parts: Sequence[Any], **processor_options: Any) -> dict[str, Tensor]:
        """The model's inputs for one user message of texts and pictures."""
        if self.processor is None:
            messages: list[Any] = [{"role": "user", "content": "\n".join(parts)}]
            return dict(
                self.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, return_tensors="pt"
                )
            )
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        messages = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)]
        options = {"add_special_tokens": False, "return_tensors": "pt", **processor_options}
        return dict(self.processor(text=text, images=[images] if images else None, **options))

    @torch.inference_mode()
    def logprobs(self, inputs: dict[str, Tensor], answer: Sequence[int]) -> Tensor:
        """[tokens, vocabulary]: what the model expects at each place in `answer`."""
        prompt = inputs["input_ids"].shape[1]

        def follow(_: int, tokens: Tensor) -> list[int]:
            return [answer[len(tokens) - prompt]]

        self.model.generation_config = hf.GenerationConfig(pad_token_id=0)  # no end, no penalty
        output = self.model.generate(
            **inputs,
            max_new_tokens=len(answer),
            prefix_allowed_tokens_fn=follow,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(output.logits).log_softmax(-1)


def _processor(folder: Path, config: Any, tokenizer: Any) -> Any:
    if config.model_type not in _PROCESSORS:
        return None
    kind, images = (getattr(hf, name) for name in _PROCESSORS[config.model_type])
    vision, options = config.vision_config, {"chat_template": tokenizer.chat_template}
    if (template := folder / "chat_template.json").exists():
        options["chat_template"] = json.loads(template.read_text())["chat_template"]
    if kind is hf.Idefics3Processor:
        side = vision.image_size // vision.patch_size // config.scale_factor
        options["image_seq_len"] = side**2
    elif kind is hf.LlavaOnevisionProcessor:
        options["num_image_tokens"] = (vision.image_size // vision.patch_size) ** 2
        options["vision_aspect_ratio"] = config.vision_aspect_ratio
    image_processor = images.from_pretrained(folder)
    if kind is hf.Gemma4Processor:
        options |= {"feature_extractor": None, "video_processor": None}
    elif kind is hf.MiniCPMV4_6Processor:
        options["video_processor"] = image_processor  # it only reads the options that both have
    # The check would demand a video processor, and those import torchvision.
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(image_processor=image_processor, tokenizer=tokenizer, **options)
