"""Writes ISO base media boxes: HEIC files, which no installed library encodes, and added boxes."""

import io
import struct

import av
import numpy as np

# What turns the stored picture upright, for each EXIF orientation.
_TURNS = {
    2: [(b"imir", 1)],
    3: [(b"irot", 2)],
    4: [(b"imir", 0)],
    5: [(b"irot", 3), (b"imir", 1)],
    6: [(b"irot", 3)],
    7: [(b"irot", 3), (b"imir", 0)],
    8: [(b"irot", 1)],
}
_FULL = bytes(4)  # a box's version and flags
_ALPHA = b"urn:mpeg:hevc:2015:auxid:1\0"


def box(name, *contents):
    content = b"".join(contents)
    return struct.pack(">I4s", 8 + len(content), name) + content


def content_of(data, name):
    start = data.index(name) - 4
    return data[start + 8 : start + int.from_bytes(data[start : start + 4])]


def appended(data, path, addition):
    """Puts `addition` at the end of the last box of `path`, whose others are around that one."""
    data, start = bytearray(data), 0
    for name in path:
        start = data.index(name, start + 8) - 4
        length = int.from_bytes(data[start : start + 4])
        struct.pack_into(">I", data, start, length + len(addition))
    return bytes(data[: start + length] + addition + data[start + length :])


def clean_aperture(size, left, top, right, bottom):
    across, down = left + right - size[0], top + bottom - size[1]
    return box(
        b"clap", struct.pack(">4IiIiI", right - left, 1, bottom - top, 1, across, 2, down, 2)
    )


def heic(images, exif=b"", orientation=1, icc_profile=None, properties=()):
    """Lossless. The first picture is the primary one, and `properties` are more boxes for it."""
    first = images[0]
    turns = [box(name, bytes([value])) for name, value in _TURNS.get(orientation, [])]
    items = [_hevc_item(image) for image in images]
    items[0][2].extend([box(b"colr", b"prof", icc_profile)] if icc_profile else [])
    items[0][2].extend([*properties, *turns])
    references = []
    if first.mode == "RGBA":
        items.append(_hevc_item(first.getchannel("A")))
        items[-1][2].append(box(b"auxC", _FULL, _ALPHA))
        references.append(box(b"auxl", struct.pack(">3H", len(items), 1, 1)))
    if exif:
        items.append((b"Exif", struct.pack(">I", 6) + exif, []))
        references.append(box(b"cdsc", struct.pack(">3H", len(items), 1, 1)))
    return container(b"heic", items, references)


def container(brand, items, references=()):
    """Each item is its type, its bytes and its properties."""

    def head(offset):
        places, names, properties, associations = b"", b"", [], b""
        for id, (kind, data, own) in enumerate(items, start=1):
            places += struct.pack(">3H2I", id, 0, 1, offset, len(data))
            names += box(b"infe", b"\2\0\0\0", struct.pack(">2H", id, 0), kind, b"\0")
            associations += struct.pack(">HB", id, len(own))
            for each in own:
                properties.append(each)
                is_essential = each[4:8] in (b"hvcC", b"clap", b"irot", b"imir")
                associations += bytes([len(properties) | is_essential << 7])
            offset += len(data)
        count = len(items).to_bytes(2)
        return box(b"ftyp", brand, bytes(4), b"mif1", brand) + box(
            b"meta",
            _FULL,
            box(b"hdlr", _FULL, bytes(4), b"pict", bytes(13)),
            box(b"pitm", _FULL, b"\0\1"),
            box(b"iloc", _FULL, b"\x44\0", count, places),
            box(b"iinf", _FULL, count, names),
            box(b"iref", _FULL, *references) if references else b"",
            box(
                b"iprp",
                box(b"ipco", *properties),
                box(b"ipma", _FULL, b"\0\0", count, associations),
            ),
        )

    return head(len(head(0)) + 8) + box(b"mdat", *(data for _, data, _ in items))


def _hevc_item(image):
    if image.mode == "I;16":
        frame = av.VideoFrame.from_ndarray(np.asarray(image) >> 6, "gray10le")
    elif image.mode == "L":
        frame = av.VideoFrame.from_ndarray(np.asarray(image), "gray")
    else:
        frame = av.VideoFrame.from_ndarray(np.asarray(image.convert("RGB")), "gbrp")
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        options = {
            "x265-params": "lossless=1:log-level=none:info=0:pools=none:bframes=0:range=full"
        }
        stream = file.add_stream("libx265", 1, options | {"preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = *image.size, frame.format.name
        file.mux([*stream.encode(frame), *stream.encode()])
    movie = buffer.getvalue()
    properties = [
        box(b"hvcC", content_of(movie, b"hvcC")),
        box(b"ispe", _FULL, struct.pack(">2I", *image.size)),
    ]
    if frame.format.is_rgb:
        properties.append(box(b"colr", b"nclx", struct.pack(">3HB", 1, 13, 0, 0x80)))
    return b"hvc1", content_of(movie, b"mdat"), properties
