"""What is read from an adapter's files: its digest, its size, and why it is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from epd.errors import StartupError
from epd.memory import Footprint
from epd.models.adapter_weights import load_adapters
from epd.models.adapters import open_adapters, with_fetched_adapters
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd.settings import Compute, EngineSettings
from epd_kernels.cpu.layers import PackedExperts
from tests.support.adapters import WEIGHTS, edit_tensors, write_adapter
from tests.support.checkpoints import edit_json

LAYER = "base_model.model.model.text_model.layers.0"
QUERY = f"{LAYER}.self_attn.q_proj"


@pytest.fixture
def load(folder_of, cpu):
    """As a worker does. Returns the adapters' digests."""

    def load(*values, family="idefics3"):
        model = open_model(str(folder_of(family)))
        adapters = load_adapters(values, model, cpu.kernels)
        loader = Loader(Weights(model.checkpoint.weight_files), cpu.kernels, adapters=adapters)
        model.load_decoder(loader, 16)
        adapters.check_all_used()
        return adapters.digests

    return load


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(family="idefics3"):
        with pytest.raises(StartupError, match=r"^the adapter 'sql' \(--lora-modules\)") as error:
            load(f"sql={tmp_path}", family=family)
        return str(error.value)

    return refusal


@pytest.fixture
def folder(oracle_of, tmp_path):
    write_adapter(oracle_of("idefics3").model, tmp_path)
    return tmp_path


def configure(folder, **options):
    edit_json(folder / "adapter_config.json", lambda config: config.update(options))


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("idefics3", {"target_modules": ["q_proj"]}, "vision_model.encoder.layers.0.self_attn.q_"),
        ("idefics3", {"target_modules": ["proj"]}, "connector.modality_projection.proj, which is"),
        ("idefics3", {"target_modules": ["patch_embedding"]}, "outside the language model"),
        ("qwen2", {"use_dora": True}, "use_dora (DoRA)"),
        ("qwen2", {"modules_to_save": ["norm"]}, "norm.weight is a whole weight (modules_to_save"),
        ("qwen2", {"bias": "all"}, "bias is a trained bias"),
        ("qwen2", {"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias"),
        ("qwen2", {"target_modules": ["embed_tokens"]}, "LoRA on the token table"),
        ("qwen2", {"init_lora_weights": "pissa"}, "'pissa' trains against a changed base model"),
        ("qwen3_moe", {}, "target_parameters (weights on routed experts"),
    ],
)
def test_what_peft_can_write_and_we_cannot_honour_is_refused(
    family, options, cause, oracle_of, tmp_path, refusal
):
    write_adapter(oracle_of(family).model, tmp_path, **options)
    assert cause in refusal(family)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peft_type": "IA3"}, "its peft_type is IA3"),
        ({"use_a_later_variant": True}, "it sets use_a_later_variant"),
        ({"layer_replication": [[0, 2]]}, "it sets layer_replication"),
        ({"r": 5}, "adapter_config.json says rank 5"),
        ({"r": 0}, "r: Input should be greater than 0"),
        ({"lora_alpha": "much"}, "lora_alpha: Input should be a valid number"),
        ({"lora_alpha": 1e300}, "a value too large"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern: Input should be a valid regular expression"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(options, cause, folder, refusal):
    configure(folder, **options)
    assert cause in refusal()


def moved(tensors, old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors.items()}


DAMAGE = {
    "holds NaN": lambda t: t | {f"{QUERY}.lora_B.weight": t[f"{QUERY}.lora_B.weight"] * torch.nan},
    "q_proj lacks its lora_A": lambda t: {n: t[n] for n in t if n != f"{QUERY}.lora_A.weight"},
    "it holds no weights": lambda t: {},
    "is stored as torch.int8": lambda t: {name: t[name].to(torch.int8) for name in t},
    "layers.9.mlp.down_proj, which is not a linear layer": lambda t: moved(t, ".1.", ".9."),
    "which is a routed expert": lambda t: moved(t, ".mlp.", ".mlp.experts.0."),
    "it has lm_head under two names": lambda t: moved(
        moved(t, f"{LAYER}.mlp.up_proj", "lm_head"), QUERY, "model.lm_head"
    ),
    "differs from this model's output head": lambda t: (
        t | {"base_model.model.lm_head.base_layer.weight": torch.zeros(3, 3)}
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_no_tensor_is_passed_over(cause, folder, refusal):
    edit_tensors(folder, DAMAGE[cause])
    assert cause in refusal()


def test_an_adapter_of_another_model_is_refused(oracle_of, tmp_path, refusal):
    write_adapter(oracle_of("qwen3").model, tmp_path)
    assert "for another model: its model.layers.0.self_attn.q_proj has 84" in refusal("qwen2")


def test_missing_and_cut_files_are_refused(folder, refusal):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    assert "cannot read" in refusal()
    (folder / WEIGHTS).unlink()
    assert f"lacks {WEIGHTS}" in refusal()
    (folder / "adapter_config.json").unlink()
    assert "adapter_config.json: No such file" in refusal()
    shutil.rmtree(folder)
    assert "does not exist" in refusal()


def test_a_path_to_the_weights_themselves_is_refused(folder, load):
    with pytest.raises(StartupError, match="is a file: name the folder"):
        load(f"sql={folder / WEIGHTS}")


def test_weights_in_the_tower_that_were_never_trained_change_nothing(oracle_of, tmp_path, load):
    def untrained(tensors):
        return {n: t * 0 if "vision" in n and "lora_B" in n else t for n, t in tensors.items()}

    write_adapter(oracle_of("idefics3").model, tmp_path, target_modules=["q_proj"])
    edit_tensors(tmp_path, untrained)
    with_tower = load(f"a={tmp_path}")
    edit_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if "vision" not in n})
    assert load(f"a={tmp_path}") == with_tower


def test_the_digest_follows_the_numbers_and_nothing_else(folder, load):
    (first,) = load(f"a={folder}").values()
    configure(folder, lora_dropout=0.3, base_model_name_or_path="elsewhere", a_later_option=None)
    assert load(json.dumps({"name": "b", "path": str(folder)})) == {"b": first}

    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).rename(folder / "aside")
    assert load(f"a={folder}") == {"a": first}
    (folder / "aside").rename(folder / WEIGHTS)

    def nudged(tensors):
        tensors[f"{QUERY}.lora_B.weight"].view(torch.int32)[0, 0] += 1
        return tensors

    edit_tensors(folder, nudged)
    (second,) = load(f"a={folder}").values()
    configure(folder, lora_alpha=7)
    assert len({first, second, *load(f"a={folder}").values()}) == 3


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["sql"], "takes NAME=PATH"),
        (["={0}"], "takes NAME=PATH"),
        (['{{"name": "a", "path": "{0}", "scale": 2}}'], "scale: Extra inputs"),
        (["a={0}", "a={0}"], "'a' .* 2 adapters have that name"),
        (["tiny={0}"], "'tiny' .* the base model has that name"),
    ],
)
def test_a_bad_flag_is_refused(values, cause, folder, folder_of):
    engine = EngineSettings(lora_modules=tuple(value.format(folder) for value in values))
    model = open_model(str(folder_of("idefics3")))
    with pytest.raises(StartupError, match=cause):
        with_fetched_adapters(Compute(engine=engine), model, ["tiny"], None)


def test_a_hub_name_is_found_in_the_download_folder_and_passed_on_as_a_folder(
    folder, folder_of, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cache, commit = tmp_path_factory.mktemp("hub"), "a" * 40
    snapshot = shutil.copytree(folder, cache / "models--team--sql" / "snapshots" / commit)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(commit)
    model = open_model(str(folder_of("idefics3")))

    asked = Compute(engine=EngineSettings(lora_modules=("sql=team/sql",)))
    values = with_fetched_adapters(asked, model, [], cache).engine.lora_modules
    assert [(a.name, a.file) for a in open_adapters(values, model)] == [("sql", snapshot / WEIGHTS)]
    with pytest.raises(StartupError, match=r"'b' .* team/other is no folder, and downloading it"):
        open_adapters(["b=team/other"], model, cache)


def test_the_estimate_counts_what_the_kernels_hold(folder, folder_of, oracle_of, load, monkeypatch):
    write_adapter(oracle_of("idefics3").model, folder / "wide", r=30)
    values, held = (f"a={folder}", f"b={folder / 'wide'}"), []
    build = PackedExperts.__init__
    monkeypatch.setattr(PackedExperts, "__init__", lambda *a: (build(*a), held.append(a[0]))[0])
    load(*values)
    model, compute = open_model(str(folder_of("idefics3"))), Compute()
    without = Footprint.estimate(model, compute, on_gpu=False)
    compute = Compute(engine=EngineSettings(lora_modules=values))
    estimate = Footprint.estimate(model, compute, on_gpu=False)
    assert estimate.language_bytes - without.language_bytes == pytest.approx(
        sum(layer.weight_bytes for layer in held), rel=0.05
    )
    assert estimate.step_bytes > without.step_bytes
