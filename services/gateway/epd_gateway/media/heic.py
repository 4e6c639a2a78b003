"""Opens HEIC as Pillow opens other formats, but in a process that may crash.

One flipped bit in a file is enough for a segmentation fault in pi-heif, which gets no more fixes.
"""

import json
from typing import Any

from PIL import Image
from PIL.ImageFile import ImageFile

from epd.child import run_child
from epd_gateway.media import heic_decoder

PROCESS_BYTES = 24 << 20
_CPU_LIMIT_S = 120  # only against a decoder that loops


class HeicImageFile(ImageFile):
    """The primary picture, cropped and turned upright."""

    format = "HEIC"

    def _open(self) -> None:
        self._run("header")

    def load(self) -> Any:
        if self._im is None:
            pixels, stride = self._run("pixels")
            self.im = Image.frombytes(self.mode, self.size, pixels, "raw", self.mode, stride).im
        return Image.Image.load(self)

    def _run(self, part: str) -> tuple[memoryview, int]:
        """Takes over the header, and returns the pixels and the bytes in a row of them."""
        assert self.fp is not None
        self.fp.seek(0)
        output = run_child(heic_decoder.__file__, [_CPU_LIMIT_S, part], self.fp.read())
        line_bytes = output.index(b"\n") + 1
        self._mode, size, stride, self.info, profile_bytes = json.loads(output[:line_bytes])
        self._size, rest = tuple(size), memoryview(output)[line_bytes:]
        if profile_bytes:
            self.info["icc_profile"] = bytes(rest[:profile_bytes])
        return rest[profile_bytes:], stride
