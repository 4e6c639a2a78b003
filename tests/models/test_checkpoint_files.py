"""Older checkpoints' files, what is downloaded, and the formats that are refused before that."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file
from tokenizers import Tokenizer

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from tests.support import quantised
from tests.support.checkpoints import CORPUS, edit_json


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "torch's first format"])
@pytest.mark.parametrize("shards", [1, 2])
def test_pickled_weights_are_read_as_they_were_saved(folder, shards, zipped):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["strided"] = torch.nn.Parameter(torch.randn(5, 9).half().T[2:])
    (folder / "model.safetensors").unlink()
    files = (
        [f"pytorch_model-{n}.bin" for n in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    )
    homes = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        shard = {name: tensor for name, tensor in tensors.items() if homes[name] == file}
        torch.save(shard, folder / file, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))

    weights = Weights(Checkpoint(folder).weight_files)
    for name, tensor in tensors.items():
        read = weights.tensor(name, *weights.shape(name))
        assert read.dtype == tensor.dtype
        assert torch.equal(read, tensor)


@pytest.mark.parametrize("key", ["decoder.norm.weight", "model.decoder.norm.weight"])
def test_opts_tensors_have_one_name_with_or_without_their_prefix(key, tmp_path):
    torch.save({key: torch.ones(3)}, tmp_path / "pytorch_model.bin")
    weights = Weights(Checkpoint(tmp_path).weight_files)
    assert weights.tensor("model.decoder.norm.weight", 3).tolist() == [1, 1, 1]


def test_a_pickle_that_holds_code_is_refused_and_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": MakesAFile()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"pytorch_model\.bin.*only tensors are loaded"):
        Weights(Checkpoint(tmp_path).weight_files)
    assert not (tmp_path / "ran").exists()


def test_code_that_a_config_of_our_family_names_is_not_run(folder):
    (folder / "mine.py").write_text("raise SystemExit('it ran')")
    names = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit_json(folder / "config.json", lambda config: config.update(auto_map=names))
    assert open_model(str(folder)).language.hidden_size == 72


def test_a_vocabulary_and_merges_are_the_tokenizer_that_transformers_makes(folder):
    from transformers import AutoTokenizer

    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    text = f"{CORPUS} é<|im_end|>x"
    for starts in (True, False):  # as OPT's does, and then not, which must not come from the cache
        config = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": starts}
        config |= dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|im_end|>")
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        ids = Tokenizer.from_str(Checkpoint(folder).tokenizer_json()).encode(text).ids
        assert ids == AutoTokenizer.from_pretrained(folder)(text).input_ids
        assert ids.count(1) == 1 + starts
    (folder / "merges.txt").unlink()
    with pytest.raises(StartupError, match=r"no tokenizer\.json, nor vocab\.json and merges\.txt"):
        Checkpoint(folder).tokenizer_json()


@pytest.fixture
def downloads(folder, tmp_path, monkeypatch):
    """Any model on the hub is `folder`, and what is fetched of it comes to the one returned."""
    (target := tmp_path / "downloads").mkdir()

    def download(model, revision, cache_dir, **patterns):
        for name in filter_repo_objects((path.name for path in folder.iterdir()), **patterns):
            shutil.copy(folder / name, cache_dir or target)
        return cache_dir or target

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return target


def test_a_download_goes_to_the_folder_that_was_asked_for(downloads, tmp_path):
    (chosen := tmp_path / "chosen").mkdir()
    model = open_model("a/b", download_dir=chosen)
    assert model.checkpoint.weight_files == [chosen / "model.safetensors"]
    assert not any(downloads.iterdir())


def test_pickles_are_downloaded_only_where_there_are_no_safetensors(folder, downloads):
    for name in ("pytorch_model.bin", "training_args.bin"):
        (folder / name).touch()
    assert open_model("a/b").checkpoint.weight_files == [downloads / "model.safetensors"]
    assert not any(downloads.glob("*.bin"))
    for each in (folder, downloads):
        (each / "model.safetensors").unlink()
    assert open_model("a/b").checkpoint.weight_files == list(downloads.glob("*.bin"))


def test_shards_are_downloaded_whatever_their_index_calls_them(folder, downloads):
    index = {"weight_map": {"a": "layers-0.safetensors", "b": "outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in (*index["weight_map"].values(), "consolidated.safetensors"):
        (folder / name).touch()
    files = open_model("a/b").checkpoint.weight_files
    assert files == sorted(downloads.glob("*.safetensors"))
    assert [path.name for path in files] == list(index["weight_map"].values())


def compressed(layout, inputs=None, **weights):
    return quantised.compressed(layout, None, inputs, **weights).config


W4A16, AWQ, FP8 = (quantised.FORMATS[name].config for name in ("w4a16", "awq", "fp8_block"))
INT4 = {"type": "int", "num_bits": 4}
REFUSED = {
    "gptq": {"quant_method": "gptq", "bits": 4},
    "bitsandbytes": {"load_in_4bit": True},
    "mxfp4": {"quant_method": "mxfp4"},
    "modelopt NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "nvfp4-pack-quantized": compressed("nvfp4-pack-quantized", type="float", num_bits=4),
    "mxfp8-quantized": compressed("mxfp8-quantized", type="float", num_bits=8),
    "int8 W8A8": compressed("int-quantized", {"num_bits": 8}, type="int", num_bits=8),
    "int8 W8A16": compressed("pack-quantized", type="int", num_bits=8),
    "int4 W4A8": compressed("pack-quantized", {"num_bits": 8}, **INT4),
    "marlin-24": compressed("marlin-24", **INT4),
    "sparse-24-bitmask": W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "transforms": W4A16 | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
    "group size of 16": quantised.w4a16(16).config,
    "group size of 96": quantised.awq(96).config,
    "AWQ GEMV": AWQ | {"version": "GEMV"},
    "AWQ of 8 bits": AWQ | {"bits": 8},
    "blocks of 16 by 16": FP8 | {"weight_block_size": [16, 16]},
    "e5m2": FP8 | {"fmt": "e5m2"},
    "experts in fp4": FP8 | {"expert_dtype": "fp4"},
    "cannot read the quantization_config": "fp8",
}


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        *((reason, {"quantization_config": config}) for reason, config in REFUSED.items()),
        ("gptq", {"text_config": {"quantization_config": REFUSED["gptq"]}}),
        ("MLX", dict.fromkeys(("quantization", "quantization_config"), {"bits": 4})),  # noqa: RUF024
    ],
)
def test_another_format_is_refused_by_name_before_its_weights_come(
    reason, change, folder, downloads
):
    edit_json(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(StartupError, match=reason):
        open_model("a/b")
    assert not any(downloads.glob("*.safetensors"))


def test_a_format_that_only_a_file_of_its_own_declares_is_refused_too(folder, downloads):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(StartupError, match="modelopt NVFP4"):
        open_model("a/b")
    assert not any(downloads.glob("*.safetensors"))


@pytest.mark.parametrize("form", quantised.FORMATS)
def test_a_format_that_can_be_read_gets_as_far_as_its_weights(form, folder, downloads):
    declared = quantised.FORMATS[form].config
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=declared))
    assert open_model("a/b").checkpoint.weight_files == [downloads / "model.safetensors"]


@pytest.fixture
def cached(folder, tmp_path, monkeypatch):
    """The snapshot of a/b in an offline cache, which knows of more files than it holds."""
    commit, repository = "c" * 40, tmp_path / "hub" / "models--a--b"
    snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
    unread = ["LICENSE.txt", "merges.txt", "vocab.json", "trainer_state.json", "pytorch_model.bin"]
    names = [*(path.name for path in snapshot.iterdir()), *unread]
    tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": commit} for name in names}}
    for name, content in {"refs/main": commit, f"trees/{commit}.json": json.dumps(tree)}.items():
        (repository / name).parent.mkdir()
        (repository / name).write_text(content)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return snapshot


def test_offline_a_cache_need_not_hold_the_files_that_are_never_read(cached):
    assert open_model("a/b").checkpoint.weight_files == [cached / "model.safetensors"]


@pytest.mark.parametrize(
    "name", ["generation_config.json", "chat_template.jinja", "model.safetensors"]
)
def test_offline_a_missing_file_that_would_change_answers_is_named(name, cached):
    (cached / name).unlink()
    with pytest.raises(StartupError, match=name):
        open_model("a/b").checkpoint.weight_files  # noqa: B018
