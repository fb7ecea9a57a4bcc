"""A sound file's duration, where its header states it."""

import math
import re
import struct
from contextlib import suppress

#: How sound files begin: these, and AIFF, MP4's kin, AMR and AAC. An MP3 has a tag, or starts on a frame.
SOUND_START = re.compile(
    rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xfb\xfa\xf3\xf2\xe3\xf1\xf9]|FORM....AIF|....ftypM4[AB]|#!AMR", re.S
)
_MP3_RATES = (44100, 48000, 32000)


def duration(data: bytes, start: int, end: int) -> float:
    """The seconds that the WAV, FLAC, Ogg or MP3 file in `data[start:end]` lasts, or NaN."""
    file = memoryview(data)[start:end]
    with suppress(struct.error, ArithmeticError, LookupError, ValueError):
        if bytes(file[:3]) == b"ID3":  # its size has seven bits in each byte
            file = file[10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(file[6:10])) :]
        return {b"RIFF": _wav, b"fLaC": _flac, b"OggS": _ogg}.get(bytes(file[:4]), _mp3)(file)
    return math.nan


def _wav(file: memoryview) -> float:
    place, bytes_a_second = 12, 0
    while bytes(file[8:12]) == b"WAVE":
        name, size = struct.unpack_from("<4sI", file, place)
        if name == b"fmt ":
            (bytes_a_second,) = struct.unpack_from("<I", file, place + 16)
        if name == b"data":  # a writer that could not seek leaves the size too large
            return float(min(size, len(file) - place - 8) / bytes_a_second)
        place += 8 + size + size % 2
    return math.nan


def _flac(file: memoryview) -> float:
    (packed,) = struct.unpack_from(">Q", file, 18)
    return float(packed % (1 << 36) / (packed >> 44)) or math.nan


def _ogg(file: memoryview) -> float:
    """The last page says how many samples there are."""
    packet, tail = file[27 + file[26] :], bytes(file[-(1 << 16) :])
    (samples,) = struct.unpack_from("<q", tail, tail.rindex(b"OggS\0") + 6)
    if bytes(packet[:8]) == b"OpusHead":
        return float((samples - struct.unpack_from("<H", packet, 10)[0]) / 48000)
    return (
        float(samples / struct.unpack_from("<I", packet, 12)[0])
        if bytes(packet[:7]) == b"\x01vorbis"
        else math.nan
    )


def _mp3(file: memoryview) -> float:
    """Only a first frame with a Xing or Info tag counts the others."""
    head = bytes(file[:48])
    flags, frames = struct.unpack_from(">II", head, head.index(b"Xing" if b"Xing" in head else b"Info") + 4)
    version = head[1] >> 3 & 3  # 3 is MPEG 1, 2 is MPEG 2, and 0 is MPEG 2.5
    rate = _MP3_RATES[head[2] >> 2 & 3] // {3: 1, 2: 2, 0: 4}[version]
    return (
        float(frames * (1152 if version == 3 else 576) / rate) if flags & 1 and head[0] == 0xFF else math.nan
    )
