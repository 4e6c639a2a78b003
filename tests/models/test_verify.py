import shutil
import subprocess
import sys

import pytest

from epd.errors import StartupError
from epd.settings import DeviceSettings, ModelSettings
from epd_cli.verification import Questions, _compare, agrees
from tests.support import families
from tests.support.checkpoints import edit_json
from tests.support.requests import chat


def verify(*arguments):
    command = [sys.executable, "-m", "epd_cli", "verify", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_confirms_a_model_on_text_and_a_picture(folder_of):
    result = verify(folder_of("qwen2_5_vl"), "--device", "cpu")
    assert result.returncode == 0, result.stderr
    text, pictures, verdict = result.stdout.splitlines()
    assert text.startswith("text: the same") and pictures.startswith("pictures: the same")
    assert verdict == "epd in float32 agrees with transformers (tolerance 0.001)"


def test_it_confirms_a_model_without_a_chat_template(tmp_path):
    settings = ModelSettings(), DeviceSettings(device="cpu"), Questions("The fox", [], 4), None
    assert agrees(str(families.opt(tmp_path, template=None)), *settings)


def test_it_notices_other_logprobs_and_another_prompt(new_fleet, folder_of, oracle_of, tmp_path):
    shutil.copytree(folder_of("qwen3"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", lambda config: config.update(rms_norm_eps=1e-3))
    body = chat("Hello", return_token_ids=True, return_tokens_as_token_ids=True)
    reply, reference = new_fleet("pd", tmp_path).post(body).json(), oracle_of("qwen3").reference
    assert [_compare(reference, ["Hello"], reply, most)[0] for most in (1e-3, 1)] == [False, True]
    within, finding = _compare(reference, ["Goodbye"], reply, 1)
    assert not within and "differ from token" in finding


def test_it_gives_the_reason_when_there_is_no_model(tmp_path):
    result = verify(tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("epd verify: ") and "no config.json" in result.stderr


def test_it_says_that_a_model_which_transformers_lacks_cannot_be_verified(folder_of):
    settings = ModelSettings(), DeviceSettings(), Questions("?", [], 1), None
    with pytest.raises(StartupError, match=r"cannot be verified: .* MiniCPM-V 2\.6"):
        agrees(str(folder_of("minicpmv")), *settings)
