"""What transformers computes for a request, in float32 with its PIL image processor."""

import json
from pathlib import Path

import pytest
import torch


class Oracle:
    def __init__(self, folder):
        import transformers as hf

        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        config = hf.AutoConfig.from_pretrained(folder)
        if config.model_type == "llama":
            self.processor = None
            self.model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            return
        vision, template = config.vision_config, Path(folder) / "chat_template.json"
        self.processor = hf.Idefics3Processor(
            hf.Idefics3ImageProcessorPil.from_pretrained(folder),
            self.tokenizer,
            image_seq_len=(vision.image_size // vision.patch_size // config.scale_factor) ** 2,
            chat_template=json.loads(template.read_text())["chat_template"]
            if template.exists()
            else self.tokenizer.chat_template,
        )
        self.model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, parts, split=True):
        """`parts` are the texts and pictures of one user message."""
        if self.processor is None:
            messages = [{"role": "user", "content": "\n".join(parts)}]
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        messages = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)] or None
        return self.processor(
            text=text, images=images, do_image_splitting=split, return_tensors="pt"
        )

    @torch.inference_mode()
    def assert_agrees(self, reply, parts, split=True, tolerance=1e-3):
        """`reply` is greedy: its tokens must be transformers', and its logprobs close."""
        inputs = self.inputs(parts, split)
        assert reply.usage["prompt_tokens"] == inputs["input_ids"].shape[1]
        output = self.model.generate(
            **inputs,
            max_new_tokens=len(reply.tokens),
            do_sample=False,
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
