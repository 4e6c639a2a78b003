"""Which quantised checkpoints can be read, as their config tells before any weight is fetched.

How each layer is stored is then told by its own tensors: see `networks/matrices.py`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from epd.errors import StartupError

GROUP_SIZES = tuple(32 << doublings for doublings in range(8))
"""Each is twice the last, so the number of a row's scales tells the size of its groups."""

_SUPPORTED = "fp8, compressed-tensors with fp8 or W4A16, and AWQ gemm"

Config = Mapping[str, Any]


def quantization_config(config: Config) -> Any:
    """The part of config.json that says how the weights are quantised, or None if they are not."""
    for part in (config, config.get("text_config")):
        for key in ("quantization", "quantization_config", "compression_config"):
            if isinstance(part, dict) and part.get(key):
                # MLX writes the first key and names no method.
                return {"quant_method": "MLX"} if key == "quantization" else part[key]
    return None


def check_format(name: str, config: Config) -> None:
    """Refuse the model `name` if its config.json declares a format that cannot be read."""
    if (declared := quantization_config(config)) is None:
        return
    try:
        obstacle = next(_obstacles(declared), None)
    except (AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"cannot read the quantization_config of {name}: {error}") from error
    if obstacle:
        raise StartupError(
            f"{name} is quantised with {obstacle}, which is not supported. "
            f"Supported formats: {_SUPPORTED}"
        )


def _obstacles(declared: Config) -> Iterator[str]:
    method = str(declared.get("quant_method") or "").lower()
    if method == "fp8":
        if declared.get("fmt", "e4m3") != "e4m3":
            yield f"fp8 of the type {declared['fmt']}"
        if declared.get("expert_dtype", "fp8") != "fp8":
            yield f"experts in {declared['expert_dtype']}"
        if declared.get("modules_to_convert"):
            yield "fp8 embedding tables (modules_to_convert)"
        if block := declared.get("weight_block_size"):
            yield from _block_obstacles(block)
    elif method == "awq":
        yield from _awq_obstacles(declared)
    elif method == "compressed-tensors":
        yield from _compressed_tensors_obstacles(declared)
    elif algorithm := declared.get("quant_algo"):
        yield f"{declared.get('quant_method', 'modelopt')} {algorithm}"
    elif declared.get("load_in_4bit") or declared.get("load_in_8bit"):
        yield "bitsandbytes"
    else:
        yield declared.get("quant_method") or "a method that its config does not name"


def _awq_obstacles(declared: Config) -> Iterator[str]:
    for key in ("version", "format"):
        if str(declared.get(key) or "gemm").lower() != "gemm":
            yield f"AWQ {declared[key]}"
    if declared.get("backend") == "llm-awq":
        yield "AWQ in the layout of llm-awq"
    if (bits := declared.get("bits", declared.get("w_bit", 4))) != 4:
        yield f"AWQ of {bits} bits"
    if not declared.get("zero_point", True):
        yield "AWQ without zero points"
    yield from _group_obstacles(declared.get("group_size", declared.get("q_group_size", 128)))


def _compressed_tensors_obstacles(declared: Config) -> Iterator[str]:
    if (declared.get("sparsity_config") or {}).get("format", "dense") != "dense":
        yield f"compressed-tensors sparsity ({declared['sparsity_config']['format']})"
    if declared.get("transform_config"):
        yield "compressed-tensors transforms"
    for group in (declared.get("config_groups") or {}).values():
        if isinstance(group, dict):
            yield from _scheme_obstacles(group, group.get("format") or declared.get("format"))
        else:
            yield "a compressed-tensors scheme that its config does not spell out"


def _scheme_obstacles(scheme: Config, layout: str | None) -> Iterator[str]:
    weights, inputs = scheme.get("weights"), scheme.get("input_activations")
    if not weights:
        return
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    activation_bits = inputs.get("num_bits", 8) if inputs else 16
    is_fp8 = (kind, bits) == ("float", 8) and layout in ("float-quantized", "naive-quantized")
    is_w4a16 = (kind, bits, activation_bits, layout) == ("int", 4, 16, "pack-quantized")
    if not is_fp8 and not is_w4a16:
        yield f"compressed-tensors {kind}{bits} W{bits}A{activation_bits} ({layout})"
    if kind == "float" and not weights.get("symmetric", True):
        yield "fp8 with zero points"
    if "Embedding" in scheme.get("targets", ()):
        yield "compressed-tensors on its embedding tables"
    if weights.get("strategy") not in (None, "tensor", "channel", "group", "block"):
        yield f"compressed-tensors scales by {weights['strategy']}"
    if weights.get("strategy") == "block":
        yield from _block_obstacles(weights.get("block_structure"))
    yield from _group_obstacles(weights.get("group_size") or -1)


def _block_obstacles(block: Any) -> Iterator[str]:
    height, width = map(int, block.split("x") if isinstance(block, str) else block)
    if height.bit_count() != 1 or width not in GROUP_SIZES:
        yield f"blocks of {height} by {width} (not powers of two, or narrower than 32)"


def _group_obstacles(size: int) -> Iterator[str]:
    if size not in (-1, *GROUP_SIZES):
        yield f"a group size of {size} (not a power of two from 32 to {GROUP_SIZES[-1]})"
