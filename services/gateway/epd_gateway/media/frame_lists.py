"""A clip that comes as one picture for each frame."""

from collections.abc import Collection, Iterator, Sequence

from PIL import Image

from epd.errors import InvalidRequest
from epd.models.layout import Clip, Size, resize_bytes
from epd_gateway.media.footprint import picture_bytes
from epd_gateway.media.geometry import fitted, letterboxed
from epd_gateway.media.images import decode_image
from epd_gateway.media.limits import check_frame
from epd_gateway.media.loans import Loan
from epd_gateway.media.settings import MediaSettings

DEFAULT_FPS = 1.0  # as in vLLM


class FrameList:
    """Has the methods of `Video`. Its first frame sets the size."""

    def __init__(
        self, files: Sequence[bytes], fps: float, settings: MediaSettings, loan: Loan
    ) -> None:
        self._files, self._loan = files, loan
        self._settings = settings
        self.clip = Clip(len(files), fps, self._decode(0, 0).size)

    def frames(
        self, numbers: Collection[int], other_bytes: int = 0
    ) -> Iterator[tuple[int, Image.Image]]:
        screen = self.clip.size
        for number in sorted(numbers):
            # The caller still has the frame before.
            image = self._decode(number, other_bytes + picture_bytes(screen), screen)
            if image.size != screen:
                size = fitted(image.size, screen)
                image = letterboxed(image.resize(size, Image.Resampling.BICUBIC), screen)
            yield number, image

    def _decode(self, number: int, other_bytes: int, screen: Size | None = None) -> Image.Image:
        def reserve(decoding_bytes: int, size: Size | None) -> None:
            if size:
                check_frame(*size, self._settings.max_frame_pixels)
            fitting_bytes = resize_bytes(size, screen) if size and screen and screen != size else 0
            self._loan.need(other_bytes + decoding_bytes + fitting_bytes)

        try:
            return decode_image(self._files[number], self._settings.max_image_pixels, reserve)
        except InvalidRequest as error:
            raise InvalidRequest(f"Frame {number + 1} of {len(self._files)}: {error}") from None
