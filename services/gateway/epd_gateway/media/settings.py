"""Where media may come from, and how large it may be."""

import json
from dataclasses import dataclass
from pathlib import Path

from epd.errors import StartupError
from epd.options import option

_MEDIA_LIMITS = {"image": 128, "video": 8}


@dataclass(frozen=True)
class MediaSettings:
    """Media"""

    allowed_media_domains: tuple[str, ...] = option(
        (),
        "Fetch media only from these hosts, which may be private. '*.example.com' matches "
        "subdomains, and '*' adds every public host. By default, any public host.",
    )
    allowed_local_media_path: Path | None = option(
        None, "Directory under which file:// URLs may be read. By default, none."
    )
    max_media_bytes: int = option(64 * 2**20, "Largest media file, in bytes.", min=1)
    max_image_pixels: int = option(128_000_000, "Largest image, as width times height.", min=1)
    max_frame_pixels: int = option(
        8192 * 4320, "Largest frame of a video, as width times height.", min=1
    )
    max_video_pixels: int = option(
        10**11, "Longest video, as the pixels of all its frames: 26 minutes of 1080p30.", min=1
    )
    max_video_frames: int = option(768, "Most frames sampled from one video.", min=1)
    max_pages: int = option(128, "Most pages of PDF and TIFF files in one request.", min=0)
    pdf_fallback_font: Path | None = option(
        None,
        "TrueType or OpenType file for PDF pages that need a font beyond Western European letters "
        "and do not embed it. By default, such a page is refused.",
    )
    mm_processor_kwargs: str = option(
        "{}",
        "Resolution and frame rate, as JSON: min_pixels, max_pixels, size, do_image_splitting, "
        "max_tiles, fps, num_frames, max_frames. Requests may choose within these bounds.",
    )
    media_fetch_timeout_s: float = option(
        15.0, "Seconds allowed for fetching one URL, redirects included.", min=0.001
    )
    limit_mm_per_prompt: str = option(
        json.dumps(_MEDIA_LIMITS), "Most media items of each kind in one request, as JSON."
    )
    pixel_cache_bytes: int = option(
        256 << 20,
        "Memory for resized pictures that wait for an encoder. Those that do not fit are decoded "
        "again when they are needed.",
        min=0,
    )

    def item_limits(self) -> dict[str, int]:
        try:
            limits = _MEDIA_LIMITS | json.loads(self.limit_mm_per_prompt)
            counts = all(isinstance(limit, int) and limit >= 0 for limit in limits.values())
            if counts and limits.keys() <= {"audio", *_MEDIA_LIMITS}:
                return dict(limits)
        except (ValueError, TypeError):
            pass
        raise StartupError(f"--limit-mm-per-prompt must be like '{json.dumps(_MEDIA_LIMITS)}'")
