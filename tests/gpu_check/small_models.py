"""Serves a small checkpoint, and compares it with transformers and with itself."""

from dataclasses import dataclass
from functools import partial

import torch

from tests.gpu_check import agreement, bits, checkpoint
from tests.gpu_check.agreement import ask, check_agreement, question
from tests.gpu_check.shapes import SHALLOW
from tests.support import checkpoints, families, quantised
from tests.support.client import Reply
from tests.support.clips import footage, video_file
from tests.support.oracle import Oracle
from tests.support.requests import letters, picture

# Short steps, so that a prompt is cut elsewhere in a batch than alone.
_SHORT_STEPS = ("--max-num-batched-tokens", 61)
_LIMITS = ("--max-num-seqs", 8, "--max-model-len", 2048, "--kv-cache-memory-bytes", 128 << 20)
_LIMITS += ("--max-batched-patches", 4096, "--max-local-prefill-tokens", 0)


@dataclass(frozen=True)
class Case:
    make: object  # writes the checkpoint into a folder
    pictures: bool = False
    video: bool = False
    experts: bool = False
    dtype: str = "bfloat16"
    quantization: str = "none"
    flags: tuple = _SHORT_STEPS
    has_tails: bool = False
    """Recurrent states and sliding windows cross between workers by a path of their own."""

    @property
    def tolerance(self):
        if self.dtype == "bfloat16":
            return agreement.BFLOAT16_EXPERTS if self.experts else agreement.BFLOAT16
        return {"float16": agreement.FLOAT16, "float32": agreement.FLOAT32}[self.dtype]


WIDE = Case(partial(checkpoint.write, SHALLOW), pictures=True, flags=())


def _experts_in_format(form, folder):
    return quantised.quantise(families.qwen3_moe(folder), form)


def cases():
    """By the name of their part."""
    found = {
        f"families/{name}": Case(
            make,
            pictures=make not in families.TEXT_ONLY,
            video=make in families.WITH_VIDEO,
            experts=name.endswith("_moe"),
            has_tails=name in ("qwen3_5", "gemma4"),
        )
        for name, make in families.MAKERS.items()
    }
    for form in quantised.FORMATS:
        found[f"formats/{form}"] = Case(partial(quantised.text_model_in, form))
    for form in ("fp8_block", "awq_32"):
        found[f"formats/{form}-experts"] = Case(partial(_experts_in_format, form), experts=True)
    for name in ("int8", "fp8"):
        found[f"formats/{name}-flag"] = Case(checkpoints.idefics3, True, quantization=name)
    for dtype in ("float16", "float32"):
        found[f"formats/{dtype}"] = Case(families.qwen2_5_vl, pictures=True, dtype=dtype)
    no_exact = (*_SHORT_STEPS, "--no-exact")
    return found | {"formats/no-exact": Case(families.qwen2_5_vl, pictures=True, flags=no_exact)}


def messages_for(bench, case):
    """The long one fills more than one of attention's pieces."""
    messages = [["What is there to say?"], ["The quick brown fox", letters(0, 700)]]
    if case.pictures:
        messages += [
            [picture(1, 310, 270), "Describe the image."],
            ["Compare", picture(2, 30, 100), "with", picture(3, 150, 64), "please"],
        ]
    if case.video and _can_write_video(bench):
        messages += [["Does", footage(2, 23, 7), "show", picture(4, 200, 131), "?"]]
    return messages


def _can_write_video(bench):
    try:
        video_file([picture(0, 16, 16)])
    except Exception as error:
        bench.note(f"video was NOT checked: {error}")
        return False
    return True


def check(bench, case):
    torch.set_num_threads(1)
    folder = bench.shared / bench.logs.name
    folder.mkdir()
    case.make(folder)
    flags, env = (*_LIMITS, "--dtype", case.dtype, "--quantization", case.quantization), None
    messages, tokens, tolerance = messages_for(bench, case), 16, case.tolerance
    if bench.tiny and case.dtype == "float16":
        # The one case that the rehearsal runs on Triton, whose interpreter takes seconds a step.
        flags, env = (*flags, "--kernels", "triton"), {"TRITON_INTERPRET": "1"}
        flags += ("--max-num-seqs", 2, "--no-enforce-eager")
        messages, tokens = [["Hi"], [picture(1, 56, 56)]], 2
    elif bench.tiny:
        tolerance = agreement.FLOAT32  # which is all that the cpu kernels compute in

    bodies = [question(parts, tokens) for parts in messages]
    with bench.serve(folder, "--topology", "epd", *flags, *case.flags, env=env) as server:
        replies = [ask(server, body) for body in bodies]
        alone = [Reply().add(reply) for reply in replies]
        if "--no-exact" not in case.flags:
            salted = [body | {"cache_salt": "batch"} for body in bodies]
            bits.compare(bench, "in a batch", server.ask_together(salted), alone)
    check_agreement(bench, _oracle(folder, case), messages, replies, tolerance)
    if case.has_tails:
        with bench.serve(folder, "--topology", "ep/d", *flags, "--enforce-eager") as server:
            bits.compare(bench, "in two eager processes", server.ask_together(bodies), alone)
            bits.check_transfer(bench, server)


def _oracle(folder, case):
    twin = folder / quantised.TWIN
    oracle = Oracle(twin if twin.exists() else folder)
    if case.quantization != "none":
        oracle.round_language_weights(case.quantization)
    return oracle
