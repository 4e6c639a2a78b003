"""A program that reads a HEIC file, and writes a line of JSON, the ICC profile and the pixels.

Its arguments are the seconds of CPU time that it may take, and `pixels` or else `header`, for
which it writes no pixels. It imports nothing of ours, to start quickly.
"""

import json
import resource
import sys

import pi_heif


def main() -> None:
    seconds, part = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (int(seconds), int(seconds) + 1))
    pi_heif.options.THUMBNAILS = pi_heif.options.DEPTH_IMAGES = pi_heif.options.AUX_IMAGES = False
    file = pi_heif.open_heif(sys.stdin.buffer.read(), hdr_to_16bit=True, remove_stride=False)
    image = file[file.primary_index]
    pixels, stride = (b"", 0) if part == "header" else (image.data, image.stride)
    profile = image.info.get("icc_profile") or b""
    info = {key: image.info[key] for key in {"bit_depth", "pixel_aspect_ratio"} & {*image.info}}
    header = [image.mode, image.size, stride, info, len(profile)]
    sys.stdout.buffer.writelines([json.dumps(header).encode(), b"\n", profile, pixels])


if __name__ == "__main__":
    main()
