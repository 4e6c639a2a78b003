"""SmolVLM2's published weights on a clip."""

from PIL import Image

from epd_cli.console import SAMPLE_PICTURE
from tests.support.clips import Footage, body_of
from tests.support.oracle import Oracle
from tests.support.stack import Fleet

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def test_it_describes_a_clip_as_transformers_does(weights):
    cat = Image.open(SAMPLE_PICTURE).convert("RGB").resize((480, 320))
    pan = [cat.crop((8 * step, 0, 8 * step + 416, 320)) for step in range(8)]
    parts = [Footage(pan, fps=4), "Describe this video."]
    with Fleet(weights).with_workers("e/pd") as fleet:
        reply = fleet.ask(body_of(parts))
    assert reply.encoded == 2
    assert "cat" in reply.text.lower(), reply.text
    Oracle(weights).assert_agrees(reply, parts)
