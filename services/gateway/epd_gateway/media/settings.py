"""Where media may come from, and how large it may be."""

from dataclasses import dataclass
from pathlib import Path

from epd.options import option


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
    media_fetch_timeout_s: float = option(
        15.0, "Seconds allowed for fetching one URL, redirects included.", min=0.001
    )
