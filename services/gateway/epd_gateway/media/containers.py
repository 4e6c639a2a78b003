"""Walks the trees of MP4 and Matroska files, for the little that FFmpeg does not tell."""

import itertools
from collections.abc import Callable, Iterator

_Children = Callable[[memoryview], Iterator[tuple[bytes, memoryview]]]

MAX_CHILDREN = 1 << 14


def declared_samples(mp4: bytes) -> int:
    """FFmpeg makes an index of them as it opens the file, and a few bytes can declare billions."""
    count, top = 0, memoryview(mp4)
    for track in find(boxes, top, b"moov", b"trak"):
        is_sound = b"soun" in [bytes(each[8:12]) for each in find(boxes, track, b"mdia", b"hdlr")]
        for table in find(boxes, track, b"mdia", b"minf", b"stbl"):
            tables = dict(boxes(table))
            # Plain sound has a sample for each tick, and is indexed by the chunk.
            if not (is_sound and tables.get(b"stts", b"")[12:] == (1).to_bytes(4)):
                count += int.from_bytes(tables.get(b"stsz", b"")[8:12])
    runs = find(boxes, top, b"moof", b"traf", b"trun")
    return count + sum(int.from_bytes(run[4:8]) for run in runs)


def find(children: _Children, parent: memoryview, *path: bytes) -> list[memoryview]:
    """The contents of all that lie at the end of `path`."""
    found = [parent]
    for wanted in path:
        matches = (content for each in found for name, content in children(each) if name == wanted)
        found = list(itertools.islice(matches, MAX_CHILDREN))
    return found


def boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """ISO base media: a length, a name and the content."""
    for _ in range(MAX_CHILDREN):
        if len(data) < 8:
            return
        length, start = int.from_bytes(data[:4]) or len(data), 8
        if length == 1:
            length, start = int.from_bytes(data[8:16]), 16
        yield bytes(data[4:8]), data[start:length]
        data = data[max(length, start) :]


def elements(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """EBML: a name, a length and the content. The first set bit of each of the two ends it."""
    for _ in range(MAX_CHILDREN):
        if not data or len(data) <= (name_bytes := 9 - data[0].bit_length()):
            return
        length_bytes = 9 - data[name_bytes].bit_length()
        start = name_bytes + length_bytes
        length = int.from_bytes(data[name_bytes:start]) & (1 << 7 * length_bytes) - 1
        is_open = length == (1 << 7 * length_bytes) - 1  # as in a live recording
        end = len(data) if is_open else start + length
        yield bytes(data[:name_bytes]), data[start:end]
        data = data[end:]
