"""LoRA adapters in this process: PEFT's merged model is the oracle, and a mix keeps the bits."""

import functools
import itertools

import numpy as np
import pytest
import torch

from epd.engine.step import Chunk, Decodes, FirstToken, Step
from epd.errors import StartupError
from epd.models import adapter_weights
from epd.models.adapter_weights import load_adapters
from epd.models.networks.lora import Adapters, Factors
from epd.models.registry import open_model
from epd.models.shards import Shard
from epd.plan import Sampling, text_positions
from tests.support import families, quantised
from tests.support.adapters import edit_tensors, write_adapter
from tests.support.oracle import Oracle
from tests.support.ranks import ThreadedRanks

TOKENS = tuple(range(20, 50))
GREEDY = Sampling(max_tokens=2, logprobs=5)
BASE = ""


class Bench:
    """A worker's runner with these adapters, by name."""

    def __init__(self, folder, adapters, graphs=False, ranks=1, **device):
        model, flags = open_model(str(folder)), tuple(f"{n}={f}" for n, f in adapters.items())
        engine = {"lora_modules": flags, "max_num_seqs": 4, "enforce_eager": not graphs}
        self.worker = ThreadedRanks(model, ranks, device=device, **engine)
        self._language, self._numbers = model.language, [BASE, *adapters]

    def answers(self, *names):
        """For each name, two tokens after the prompt: from one step of chunks, one of decodes."""
        seats = np.arange(len(names))
        positions = text_positions(len(TOKENS), self._language.position_axes)

        def chunk(seat, name):
            table = np.array([2 * seat, 2 * seat + 1], np.int32)
            prompt = Chunk(0, TOKENS, positions, table, (), FirstToken(GREEDY, seat))
            tail = {"next_states": ((len(TOKENS), seat),), "window_table": table}
            return prompt._replace(adapter=self._numbers.index(name), **tail)

        firsts = list(self.worker.start(Step(chunks=tuple(map(chunk, seats.tolist(), names))))())
        at, blocks = np.full_like(seats, len(TOKENS)), 2 * seats + 1
        tails = blocks, seats, seats + 4
        decodes = Decodes(seats, at, at, at * 0 + 1, blocks, [GREEDY] * len(seats), (), *tails)
        return list(zip(firsts, self.worker.start(Step(decodes))(), strict=True))


def assert_agrees(answer, merged):
    with torch.inference_mode():
        logits = merged(torch.tensor([(*TOKENS, answer[0].token)])).logits[0, -2:]
    for sample, expected in zip(answer, logits.log_softmax(-1), strict=True):
        tokens, logprobs = zip(*sample.top_logprobs, strict=True)
        assert list(tokens) == expected.topk(5).indices.tolist()
        assert logprobs == pytest.approx(expected.topk(5).values.tolist(), abs=1e-3)


@pytest.fixture(scope="module")
def adapter_of(oracle_of, tmp_path_factory):
    """The folder and the merged model of an adapter for a family, by default of every layer."""

    def adapter(family, **options):
        folder = tmp_path_factory.mktemp("adapter")
        return folder, write_adapter(oracle_of(family).model, folder, **options)

    return functools.cache(adapter)


# MiniCPM-V's oracle is no model of transformers', and its language model is a Qwen.
FAMILIES = [name for name in families.MAKERS if name != "minicpmv"]


@pytest.mark.parametrize("family", [*FAMILIES, *quantised.MAKERS])
def test_an_adapter_agrees_with_the_merged_model_and_leaves_the_base_its_bits(
    family, folder_of, adapter_of
):
    # For this family PEFT takes "all-linear" to mean the routed experts too.
    options = {"target_modules": r".*self_attn\..*_proj"} if family == "qwen3_moe" else {}
    folder, merged = adapter_of(family, **options)
    adapted, base = Bench(folder_of(family), {"a": folder}).answers("a", BASE)
    assert_agrees(adapted, merged)
    assert [base] == Bench(folder_of(family), {}).answers(BASE)
    assert abs(adapted[0].logprob - base[0].logprob) > 0.01


OPTIONS = {
    "rslora": {"use_rslora": True, "r": 9},
    "patterns": {
        "rank_pattern": {"q_proj": 2, r"1\.mlp\.up_proj": 11, "proj": 1},
        "alpha_pattern": {r"^model\.layers\.0\..*": 1.5, "v_proj": 20, "^down_proj": 99},
    },
    "one_layer": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    "regex": {"target_modules": r".*\.0\.(self_attn\.[qv]|mlp\.down)_proj"},
    "head": {"target_modules": ["o_proj", "lm_head"]},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "biases_that_do_not_exist": {"target_modules": ["down_proj"], "bias": "lora_only"},
}


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("name", OPTIONS)
def test_the_options_of_ordinary_adapters_are_honoured(
    name, kernels, folder_of, oracle_of, tmp_path
):
    merged = write_adapter(oracle_of("qwen2").model, tmp_path, **OPTIONS[name])
    assert_agrees(*Bench(folder_of("qwen2"), {"a": tmp_path}, kernels=kernels).answers("a"), merged)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_an_adapter_is_not_rounded_with_the_base(quantization, folder_of, tmp_path):
    oracle = Oracle(folder_of("idefics3"))
    oracle.round_language_weights(quantization)
    merged = write_adapter(oracle.model, tmp_path)
    bench = Bench(folder_of("idefics3"), {"a": tmp_path}, quantization=quantization)
    assert_agrees(*bench.answers("a"), merged)


@pytest.mark.parametrize(
    ("family", "older"), [("qwen2_vl", "model."), ("llava_onevision", "language_model.model.")]
)
def test_the_names_of_older_transformers_give_the_same_digest(
    family, older, folder_of, oracle_of, tmp_path, cpu
):
    write_adapter(oracle_of(family).model, tmp_path)
    model = open_model(str(folder_of(family)))
    digests = load_adapters([f"a={tmp_path}"], model, cpu.kernels).digests

    def renamed(tensors):
        assert all("model.language_model." in name for name in tensors)
        return {n.replace("model.language_model.", older): t for n, t in tensors.items()}

    edit_tensors(tmp_path, renamed)
    assert load_adapters([f"a={tmp_path}"], model, cpu.kernels).digests == digests


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "gemma4", "opt", "awq"])
def test_bits_depend_on_no_other_adapter_whether_loaded_or_in_the_step(
    family, folder_of, oracle_of, adapter_of, tmp_path
):
    """They differ in rank and in which layers, and which parts of a layer, they change."""
    base, folders = oracle_of(family).model, {"all": adapter_of(family)[0]}
    layers = r"(?!.*(vis|audio)).*\.layers\."
    wide = layers + r".*(up_proj|fc1|q_proj)" + ("" if family == "awq" else "|lm_head")
    for name, rank, targets in ("wide", 70, wide), ("narrow", 1, layers + r"1\..*(down_proj|fc2)"):
        folders[name] = tmp_path / name
        write_adapter(base, folders[name], r=rank, target_modules=targets)
    alone = {
        name: Bench(folder_of(family), {name: f}).answers(name)[0] for name, f in folders.items()
    }
    (alone[BASE],) = Bench(folder_of(family), {}).answers(BASE)
    assert len(set(alone.values())) == 4

    for graphs in (False, True):
        together = Bench(folder_of(family), folders, graphs=graphs)
        for names in (["narrow", BASE, "wide", "all"], [BASE, BASE], ["all", "narrow"], ["wide"]):
            assert together.answers(*names) == [alone[name] for name in names]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe", "gemma4_moe", "opt", "fp8_block"])
def test_three_ranks_give_the_bits_of_one(family, folder_of, oracle_of, adapter_of, tmp_path):
    head = "" if family == "fp8_block" else "|lm_head"
    targets = r"(?!.*(vis|audio)).*\.layers\..*(k_proj|gate_proj|in_proj_b)" + head
    write_adapter(oracle_of(family).model, tmp_path, r=7, target_modules=targets)
    folders, names = {"all": adapter_of(family)[0], "some": tmp_path}, ("some", BASE, "all")
    three = Bench(folder_of(family), folders, graphs=True, ranks=3)
    with three.worker:
        assert three.answers(*names) == Bench(folder_of(family), folders).answers(*names)


def test_ranks_that_read_different_weights_do_not_start(folder_of, adapter_of, monkeypatch):
    numbers = itertools.count()
    monkeypatch.setattr(adapter_weights, "_digest", lambda factors: str(next(numbers)))
    with pytest.raises(StartupError, match=r"'a' .* its files changed while the ranks read them"):
        Bench(folder_of("qwen2"), {"a": adapter_of("qwen2")[0]}, ranks=2)


def test_a_zero_keeps_its_sign_in_a_base_row_and_under_another_adapters_rank(cpu):
    """The narrow adapter's product underflows to -0.0, and its rank needs no padding."""

    def signs(**ranks):
        read = {
            name: {"m": Factors("m", torch.full((rank, 1), 1e-30), torch.full((1, rank), -1e-30))}
            for name, rank in ranks.items()
        }
        adapters = Adapters(read, dict.fromkeys(ranks, ""), str, cpu.kernels)
        update = adapters.low_rank({"m": Shard().whole(1)}, 1)
        adapters.select(torch.tensor([0, 1], dtype=torch.int32))
        return update(torch.ones(2, 1), torch.full((2, 1), -0.0)).signbit().flatten().tolist()

    assert signs(narrow=8) == signs(narrow=8, wide=16) == [True, True]
