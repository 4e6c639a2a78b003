"""Seeded words, photos, screenshots and video. Each call gives something that is new."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from epd_cli.bench.client import Part

T = TypeVar("T")

# Common words, which most tokenizers keep whole.
_WORDS = """time year people way day man thing woman life child world school state family student
group country problem hand part place case week company system program question work night point
home water room mother area money story fact month book eye job word business side kind head house
service friend father power hour game line end member law car city name team minute idea""".split()  # noqa: SIM905

ROUND_WORDS = len(_WORDS)

_PHOTO = Path(__file__).parents[1] / "samples/astronaut.jpg"


class Content:
    def __init__(self, *entropy: int) -> None:
        self._random = np.random.default_rng(entropy)

    def words(self, count: int) -> str:
        """Each round of `ROUND_WORDS` holds every word once, and so as many tokens as any other."""
        rounds = [self._random.permutation(_WORDS) for _ in range(count // ROUND_WORDS + 1)]
        return " ".join(np.concatenate(rounds)[:count])

    def pick(self, items: Sequence[T]) -> T:
        return items[int(self._random.integers(len(items)))]

    def salt(self) -> str:
        return self._random.bytes(8).hex()

    def photo(self) -> Part:
        """2048x512. The grain makes every tile new."""
        return _image_part(Image.fromarray(self._grainy(2048, 512)), "JPEG")

    def screenshots(self) -> tuple[Part, Part]:
        """1920x1080 and full of text, before and after a button appears in one of 4x3 tiles."""
        screen = Image.new("RGB", (1920, 1080), "white")
        draw, font = ImageDraw.Draw(screen), ImageFont.load_default(18)
        for top in range(10, screen.height, 45):
            draw.text((10, top), self.words(48), "black", font)
        before = _image_part(screen, "PNG")
        draw.rectangle((660, 520, 780, 560), "royalblue")
        draw.text((675, 530), self.words(1), "white", font)
        return before, _image_part(screen, "PNG")

    def video(self) -> Part:
        """Four seconds of a pan over the photo, 512x288."""
        scene, file = self._grainy(768, 288), io.BytesIO()
        with av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("mpeg4", rate=8)
            assert isinstance(stream, av.VideoStream)
            stream.width, stream.height, stream.bit_rate = 512, 288, 2_000_000
            for left in range(0, 256, 8):
                pixels = np.ascontiguousarray(scene[:, left : left + 512])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode())
        return _part("video_url", "video/mp4", file)

    def _grainy(self, width: int, height: int) -> np.ndarray:
        with Image.open(_PHOTO) as photo:
            pixels = np.asarray(photo.convert("RGB").resize((width, height)))
        grain = self._random.integers(-8, 9, (height, width, 1), np.int16)
        return np.asarray((pixels + grain).clip(0, 255), np.uint8)


def _image_part(image: Image.Image, format: str) -> Part:
    file = io.BytesIO()
    image.save(file, format, quality=90)
    return _part("image_url", f"image/{format.lower()}", file)


def _part(kind: str, media_type: str, file: io.BytesIO) -> Part:
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": kind, kind: {"url": f"data:{media_type};base64,{data}"}}
