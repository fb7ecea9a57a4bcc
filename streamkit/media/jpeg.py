"""An ordinary JPEG's header. Pillow takes as long to open such a file as an upload does to store it."""

import struct

#: Pillow's names for it. An MPO is a JPEG with more images after the first.
FORMATS = ("JPEG", "MPO")
START, END = b"\xff\xd8\xff", b"\xff\xd9"

_FRAMES, _SCAN, _QUANTISATION = {0xFFC0, 0xFFC1, 0xFFC2}, 0xFFDA, 0xFFDB
# Huffman tables, restarts, comments and applications' data.
_OTHERS = {0xFFC4, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}
_EXIF = 0xFFE1
_BEFORE_FRAME = _OTHERS - {_EXIF} | {_QUANTISATION}
#: A segment's marker and length, and what a frame's goes on with: bits, height, width and bands.
_segment = struct.Struct(">HHBHHB").unpack_from
_SEGMENT_BYTES = 10


def stated_size(data: bytes, start: int, end: int) -> tuple[int, int] | None:
    """The width and height of `data[start:end]`, or None if it may be turned, or Pillow must find them."""
    place = start + 2 if data.startswith(START, start) else end
    while place + _SEGMENT_BYTES <= end:
        marker, length, _, height, width, _ = _segment(data, place)
        if marker not in _BEFORE_FRAME:
            return (width, height) if marker in _FRAMES and width and height else None
        place += 2 + length
    return None


def plain_size(data: bytes) -> tuple[int, int] | None:
    """The stored size, if Pillow is sure to accept the whole header. Otherwise None."""
    place, size = 2 if data.startswith(START) else len(data), None
    while place + _SEGMENT_BYTES <= len(data):
        marker, length, bits, height, width, bands = _segment(data, place)
        if marker == _SCAN:
            return size if place + 2 + length <= len(data) else None
        if marker in _FRAMES:
            if bits != 8 or bands not in (1, 3, 4) or length != 8 + 3 * bands or not width * height:
                break
            size = width, height
        elif marker == _QUANTISATION:  # tables of 64 bytes, each after its number
            if length % 65 != 2 or data[place + 4 : place + 2 + length : 65].strip(b"\0\1\2\3"):
                break
        elif marker not in _OTHERS:
            break
        place += 2 + length
    return None


def with_orientation_1(data: bytes, orientation: int) -> bytes | None:
    """The file with its EXIF `orientation` set to upright. None if the tag is not written as usual."""
    start = data.find(b"Exif\0\0")
    byte_order = "<" if data.startswith(b"II", start + 6) else ">"
    entry = struct.Struct(f"{byte_order}HHIH").pack  # the tag, its type, how many values, and the value
    head, old, tail = data.partition(entry(0x0112, 3, 1, orientation))
    return head + entry(0x0112, 3, 1, 1) + tail if old else None
