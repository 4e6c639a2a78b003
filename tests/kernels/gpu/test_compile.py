"""What the compiler makes of the kernels at 7B shapes, for three cards that need not be here."""

import functools
import json
import re

import pytest

from tests.kernels.gpu.rig import ON_CARD, ROOT, run_python

SHARED_KIB = {80: 163, 89: 99, 90: 227}  # the most that one block may ask for
MULTIPLIERS = (
    "matmul_kernel",
    "grouped_matmul_kernel",
    "paged_attention_kernel",
    "varlen_attention_kernel",
)

# The first test of a card compiles for it: five minutes on a slow core that other tests share.
pytestmark = pytest.mark.timeout(1200)
each_card = pytest.mark.parametrize("card", SHARED_KIB, ids="sm_{}".format)
smallest_card = pytest.mark.parametrize("card", [89], ids="sm_{}".format)


@functools.cache
def compile_for(card):
    """In a process of its own, because Triton either interprets or compiles."""
    return run_python("-m", "tests.kernels.gpu.cross_compile", str(card), *(["--all"] * ON_CARD))


def binaries(card, stage="warm-up"):
    result = compile_for(card)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    return [binary for binary in json.loads(result.stdout) if binary["stage"] == stage]


def faults(binary, card):
    found = []
    if binary["spilled_bytes"]:
        found.append("spills")
    if binary["shared_bytes"] > SHARED_KIB[card] * 1024:
        found.append("too much shared memory")
    if binary["name"] in (*MULTIPLIERS, "one_dot") and not binary["mma"]:
        found.append("no tensor cores")
    return found


@each_card
def test_every_kernel_is_compiled(card):
    source = "".join(p.read_text() for p in (ROOT / "kernels/epd_kernels/triton").glob("*.py"))
    kernels = set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))
    assert {binary["name"] for binary in binaries(card)} == kernels


@each_card
def test_no_kernel_spills_or_outgrows_shared_memory_or_misses_the_tensor_cores(card):
    faulty = [f"{faults(b, card)}: {b}" for b in binaries(card) if faults(b, card)]
    assert not faulty, "\n".join(faulty)


@smallest_card
@pytest.mark.parametrize("fault", ["sound", "spills", "too much shared memory", "no tensor cores"])
def test_each_check_catches_a_kernel_built_to_fail_it(card, fault):
    (binary,) = binaries(card, fault)
    assert faults(binary, card) == ([] if fault == "sound" else [fault])


@each_card
@pytest.mark.parametrize("name", MULTIPLIERS)
def test_all_tiles_of_a_kernel_multiply_with_one_instruction(card, name):
    """`kWidth` decides which inputs share an instruction, so it is part of the order too."""
    variants = [b for b in binaries(card) if b["name"] == name]
    (instruction,) = {mma for binary in variants for mma in binary["mma"]}
    assert instruction.startswith("wgmma.k16" if card == 90 else "mma.k16")
    widths = {(b["options"].get("FORMAT"), *b["k_widths"]) for b in variants}
    assert len(widths) == len({weight_format for weight_format, *_ in widths})
    assert all(binary["async_loads"] for binary in variants)


@each_card
def test_w8a8_layers_multiply_on_integer_tensor_cores(card):
    variants = [b for b in binaries(card) if b["name"] == "integer_matmul_kernel"]
    (instruction,) = {mma for binary in variants for mma in binary["mma"]}
    assert instruction.startswith("wgmma.k32" if card == 90 else "mma.k32")
    assert ".s32.s8.s8" in instruction
    assert all(binary["async_loads"] for binary in variants)


@each_card
def test_the_compiler_never_chooses_where_to_fuse_a_multiply_and_an_add(card):
    assert {binary["fuses_multiply_add"] for binary in binaries(card)} == {False}


@each_card
def test_after_warm_up_no_size_or_alignment_compiles_anything(card):
    assert binaries(card, "serving") == []


@smallest_card
def test_float32_fits_the_smallest_card_and_does_not_use_tf32(card):
    variants = [binary for binary in binaries(card, "float32") if binary["name"] in MULTIPLIERS]
    assert {binary["name"] for binary in variants} == {"matmul_kernel", "paged_attention_kernel"}
    for binary in variants:
        assert binary["mma"] == []
        assert binary["shared_bytes"] <= SHARED_KIB[card] * 1024
