"""Checks and times the GPU path on a card, with no download. `make gpu-check`.

It runs the kernel tests and timings, and then serves random weights of a 7B model's shape through
the real services. `--tiny` runs the same steps on a CPU, in Triton's interpreter.
Last it serves tiny models with experts, recurrent layers and windows, which `--tiny` leaves out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support import checkpoints, families, gemma4
from tests.support.requests import chat, image_part, letters, picture
from tests.support.stack import Served

ROOT = Path(__file__).resolve().parent.parent

# Qwen2.5-7B's language model, behind SigLIP-400M.
LANGUAGE = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 152064,
    "max_position_embeddings": 8192,
}
VISION = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
}


def random_checkpoint(folder, tiny):
    """Written a shard at a time, since the whole need not fit in the host's memory."""
    from transformers import AutoConfig, Idefics3ForConditionalGeneration

    checkpoints.idefics3(folder, **({} if tiny else {"tile": 448, "patch": 14}))
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    if not tiny:
        config["text_config"] |= LANGUAGE
        config["vision_config"] |= VISION
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = Idefics3ForConditionalGeneration(AutoConfig.from_pretrained(folder))

    torch.manual_seed(0)
    files, parameters = {}, list(model.named_parameters())
    for start in range(0, len(parameters), 20):
        shard = {}
        for name, parameter in parameters[start : start + 20]:
            noise = torch.randn(parameter.shape, device="cpu" if tiny else "cuda")
            matrix = parameter.dim() > 1
            values = (
                noise / noise[0].numel() ** 0.5 if matrix else 0.1 * noise + name.endswith("weight")
            )
            shard[name] = values.bfloat16().cpu()
        save_file(shard, folder / f"model-{start}.safetensors")
        files |= dict.fromkeys(shard, f"model-{start}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def workload(tiny, salt=""):
    count, text, tokens = (3, 5, 2) if tiny else (32, 60, 128)
    return [
        chat(
            *([image_part(picture(n), "low" if tiny else "high")] if n % 2 else []),
            letters(n, 1 + text * n),
            max_tokens=tokens,
            temperature=n % 3 / 2,
            top_p=0.9,
            seed=n,
            cache_salt=salt,
        )
        for n in range(count)
    ]


def seconds_for(stack, tiny):
    """The best time for the workload, with cold caches."""
    times = []
    for turn in range(1 if tiny else 3):
        bodies = workload(tiny, f"timing {turn}")
        started = time.perf_counter()
        stack.ask_together(bodies)
        times.append(time.perf_counter() - started)
    return min(times)


def check_serving(model, tiny):
    """Returns whether every comparison was equal."""
    flags = ["--kernels", "triton", "--device", "cuda"]
    if tiny:
        flags = ["--kernels", "triton", "--device", "cpu", "--topology", "epd"]
        flags += ["--max-num-seqs", 4, "--max-model-len", 128]

    def bits(replies):
        return [reply.bits for reply in replies]

    bodies = workload(tiny)
    with Served(model, *flags, "--no-enforce-eager") as stack:
        alone = bits(map(stack.cold, bodies))
        runs = {name: bits(stack.ask_together(bodies)) for name in ("batched", "batched and warm")}
        exact_s = seconds_for(stack, tiny)
    chunk = 13 if tiny else 333
    with Served(model, *flags, "--enforce-eager", "--max-num-batched-tokens", chunk) as stack:
        runs["without graphs, in other chunks"] = bits(stack.ask_together(bodies))
    with Served(model, *flags, "--no-exact") as stack:
        inexact_s = seconds_for(stack, tiny)

    for name, run in runs.items():
        print(f"{name}: {'the same bits as' if run == alone else 'DIFFERENT BITS from'} alone")
    ratio = exact_s / inexact_s
    verdict = "meaningless on a CPU" if tiny else "met" if ratio <= 1.1 else "MISSED"
    print(f"exact {exact_s:.2f} s, --no-exact {inexact_s:.2f} s")
    print(f"that is {ratio:.2f}x, against a target of at most 1.10x: {verdict}")
    return all(run == alone for run in runs.values())


def check_family(model):
    """Returns whether replies have the same bits alone, and batched in short chunks."""
    flags = ["--kernels", "triton", "--device", "cuda", "--topology", "epd"]
    flags += ["--max-num-seqs", 8, "--max-model-len", 1024]
    bodies = [chat(letters(n, 1 + 100 * n), max_tokens=32, seed=n) for n in range(8)]
    with Served(model, *flags, "--no-enforce-eager") as stack:
        alone = [stack.cold(body).bits for body in bodies]
    with Served(model, *flags, "--enforce-eager", "--max-num-batched-tokens", 29) as stack:
        return [reply.bits for reply in stack.ask_together(bodies)] == alone


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, on a CPU")
    tiny = parser.parse_args().tiny
    if tiny:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. `make gpu-check ARGS=--tiny` runs the CPU form.")

    steps = {
        "kernel tests": [
            "-m",
            "pytest",
            "-q",
            "tests/kernels/gpu",
            *(["-k", "norm and not compile"] * tiny),
        ],
        "kernel timings": ["benchmarks/triton_kernels.py", *(["--tiny"] * tiny)],
    }
    passed = {
        name: subprocess.run([sys.executable, *command], cwd=ROOT).returncode == 0
        for name, command in steps.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        model = random_checkpoint(Path(folder), tiny)
        torch.cuda.empty_cache()
        passed["serving"] = check_serving(model, tiny)
    for make in () if tiny else (families.qwen3_5_moe, gemma4.gemma4, gemma4.gemma4_moe):
        with tempfile.TemporaryDirectory() as folder:
            passed[make.__name__] = check_family(make(Path(folder)))
    for name, ok in passed.items():
        print(f"{name}: {'passed' if ok else 'FAILED'}")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
