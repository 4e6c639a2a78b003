"""Times llama.cpp's engine, with no server or sampling, on random weights of SmolVLM-256M's shape.

It needs two packages that epd does not. Let pip compile the first, for this CPU's instructions:

    python -m venv /tmp/llama-venv && /tmp/llama-venv/bin/pip install llama-cpp-python gguf
    /tmp/llama-venv/bin/python benchmarks/llama_cpp_engine.py [--threads N]
"""

import argparse
import importlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

gguf, llama_cpp = map(importlib.import_module, ("gguf", "llama_cpp"))

LAYERS, HIDDEN, HEADS, KV_HEADS, DIM, MLP, VOCABULARY = 30, 576, 9, 3, 64, 1536, 49280
PROMPT_TOKENS, OUTPUT_TOKENS = 32, 96  # about those of `epd bench --workload text`

LAYER_SHAPES = {
    "attn_norm": (HIDDEN,),
    "attn_q": (HEADS * DIM, HIDDEN),
    "attn_k": (KV_HEADS * DIM, HIDDEN),
    "attn_v": (KV_HEADS * DIM, HIDDEN),
    "attn_output": (HIDDEN, HEADS * DIM),
    "ffn_norm": (HIDDEN,),
    "ffn_gate": (MLP, HIDDEN),
    "ffn_up": (MLP, HIDDEN),
    "ffn_down": (HIDDEN, MLP),
}


def write_model(path: Path, type_name: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(MLP)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_rope_dimension_count(DIM)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")

    table = (VOCABULARY, HIDDEN)
    shapes = {"token_embd": table, "output_norm": (HIDDEN,), "output": table}
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in LAYER_SHAPES.items()}
    kind, random = gguf.GGMLQuantizationType[type_name], np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            values = random.standard_normal(shape, np.float32) * shape[-1] ** -0.5
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def token_ms(path: Path, threads: int) -> list[float]:
    """The mean time per token in each of five replies."""
    model = llama_cpp.Llama(
        str(path), n_threads=threads, n_threads_batch=threads, use_mmap=False, verbose=False
    )
    means = []
    for _ in range(5):
        model.reset()
        model.eval(range(PROMPT_TOKENS))
        started = time.perf_counter()
        for token in range(OUTPUT_TOKENS):
            model.eval([token])
        means.append((time.perf_counter() - started) / OUTPUT_TOKENS * 1e3)
    model.close()
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    threads = parser.parse_args().threads
    print(f"llama-cpp-python {llama_cpp.__version__}, {threads} threads")
    print(llama_cpp.llama_print_system_info().decode())
    for type_name in ("F16", "Q8_0"):
        with tempfile.TemporaryDirectory() as folder:
            write_model(path := Path(folder, "random.gguf"), type_name)
            means = token_ms(path, threads)
        print(
            f"{type_name}: median {statistics.median(means):.1f} ms a token, best {min(means):.1f}"
        )


if __name__ == "__main__":
    main()
