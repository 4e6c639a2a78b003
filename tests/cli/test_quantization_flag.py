import pytest

from epd.models.registry import open_model
from epd.settings import Compute, DeviceSettings
from epd_cli.quantization import as_published
from tests.support.quantised import text_model, text_model_in


@pytest.mark.parametrize(
    ("form", "asked", "used"),
    [("fp8_block", "fp8", "none"), ("fp8_block", "int8", "int8"), (None, "fp8", "fp8")],
)
def test_fp8_rounds_nothing_more_of_a_checkpoint_in_fp8(tmp_path, form, asked, used):
    text_model_in(form, tmp_path) if form else text_model(tmp_path)
    compute = Compute(DeviceSettings(quantization=asked))
    assert as_published(compute, open_model(str(tmp_path))).device.quantization == used
