"""What a single file name says: its extension, its splits, and whether it is data at all."""

import os
import re
import unicodedata

from xxhash import xxh3_64_intdigest

SPLIT_NAMES = ("training", "train", "validation", "valid", "val", "testing", "test", "dev", "eval")
_SHORT_SPELLINGS = {"training": "train", "validation": "val", "valid": "val", "testing": "test"}
ANY_SPLIT = f"(?i:{'|'.join(SPLIT_NAMES)})"
#: A word of its own, as in `seg_train`, `val2017` and `trainA`, but not in `contest` or `TESTS`.
SPLIT_WORD = re.compile(rf"(?<![^\W\d_]){ANY_SPLIT}(?:(?![^\W\d_])|(?<=[a-z])(?=[A-Z](?![a-z])))")

#: A heading that speaks of files.
PATH_HEADING = re.compile(r"file|path|image|img|(?<!un)name|photo|(?<![a-z])id(?![a-z])", re.I)
ARCHIVE = re.compile(r"\.(zip|tar|tar\.gz|tgz|tar\.bz2|tbz2|tar\.xz|txz)$", re.I)
_JUNK = re.compile(r"(?:^|/)(?:\.|__MACOSX/|__pycache__/|~\$|(?:Thumbs\.db|desktop\.ini|Icon\r)$)", re.I)
_DOCUMENTATION = re.compile(
    r"(?:^|/)(?:(?:readme|licen[sc]e|citation|changelog)(?:\.[^/]*)?|classes\.txt)$", re.I
)
_DIGITS = re.compile(r"[0-9]+")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def is_junk(name: str) -> bool:
    """Whether this is a hidden file, or one that a desktop leaves behind."""
    return _JUNK.search(name) is not None


def is_documentation(name: str) -> bool:
    """Whether this is a README, a licence or a list of classes, which is about no one sample."""
    return _DOCUMENTATION.search(name) is not None


def extension(name: str) -> str:
    """A file's last extension, in lower case and without its dot."""
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    """The folders before a file's name, with their last slash."""
    return path[: path.rfind("/") + 1]


def stem_of(path: str) -> str:
    """A file's name without its folders and its last extension."""
    name = base_name(path)
    return name.rpartition(".")[0] if extension(name) else name


def bare_name(path: str) -> str:
    """A file's name without its folders and any of its extensions."""
    return path.rpartition("/")[2].partition(".")[0]


def common_folder(names: list[str]) -> str:
    """The folders that all of `names` are in, ending in "/"; or nothing."""
    shared = os.path.commonprefix(names)  # noqa: RUF071 (cut at a slash below)
    return shared[: shared.rfind("/") + 1]


def split_in(path: str, word: re.Pattern[str] = SPLIT_WORD) -> str:
    """The last split that `path` names, in lower case; or nothing."""
    words: list[str] = word.findall(path)
    return words[-1].lower() if words else ""


def split_kind(path: str) -> str:
    """`split_in`, with one spelling for each split: `val` for `valid` and `validation` too."""
    split = split_in(path)
    return _SHORT_SPELLINGS.get(split, split)


def mark_splits(path: str, word: re.Pattern[str] = SPLIT_WORD) -> str:
    """`path` as a pattern, with `{split}` wherever it names one."""
    return word.sub("{split}", path)


def natural(text: str) -> str:
    """A sort key that puts 2 before 10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), text) + "\0" + text


def normalized(text: str) -> str:
    """`text` without the differences that come from who typed it: padding zeros, the coding of accents."""
    return _DIGITS.sub(lambda digits: digits[0].lstrip("0") or "0", unicodedata.normalize("NFC", text))


def printable(text: str) -> str:
    """`text` with `\\xe9` for each byte of a file's name that is not UTF-8."""
    return text if text.isascii() else _STRAY_BYTE.sub(lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", text)


def text_hash(text: str, seed: int = 0) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed)
