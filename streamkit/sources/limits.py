"""How much a file may ask of memory. Each check raises `TooLarge`, with words that follow the file's name."""

from streamkit.units import GB, MB, format_size

LONGEST_LINE = 64 * MB
#: A shard's offsets have 32 bits, so no sample can be larger.
LARGEST_SAMPLE = 4 * GB
MOST_COLUMNS = 50_000
#: In one line of JSON. Each takes some twenty times its text in memory.
MOST_CONTAINERS = 2_000_000
#: The size that any file may unpack to, and how many times its own beyond that.
STREAMED = 256 * MB, 10_000
#: As Python's values, a text takes many times its size.
HELD_IN_MEMORY = 16 * MB, 200


class TooLarge(ValueError):
    """A file is past one of the limits."""


def check_line(number: int, size: int) -> None:
    if size > LONGEST_LINE:
        raise TooLarge(f"line {number} is over the limit of 64MB; keep large values in files that it names")


def check_json_line(number: int, line: bytes) -> None:
    if len(line) > MOST_CONTAINERS:
        check_line(number, len(line))
        if line.count(b"{") + line.count(b"[") > MOST_CONTAINERS:
            raise TooLarge(f"line {number} is over the limit of {MOST_CONTAINERS:,} lists and objects")


def check_sample(size: float) -> None:
    if size >= LARGEST_SAMPLE:
        raise TooLarge(
            f"one sample takes {format_size(size)}, and the limit is 4GB; cut it into smaller ones"
        )


def check_columns(count: int) -> None:
    if count > MOST_COLUMNS:
        raise TooLarge(f"it is over the limit of {MOST_COLUMNS:,} columns; join values into lists")


def check_growth(unpacked: float, stored: int, limit: tuple[int, int] = STREAMED) -> None:
    """Refuse a file whose `stored` bytes unpack to far more, as a decompression bomb's do."""
    always, times = limit
    if unpacked > max(always, times * stored):
        raise TooLarge(
            f"its {format_size(stored)} unpack to {format_size(unpacked)} or more, and past "
            f"{format_size(always)} the limit is {times:,} times a file's size; if that is right, save it "
            "with less compression"
        )
