"""What an index says of each of its dataset's versions."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

EARLIER_INDEX_NAME = re.compile(r"index\.\d+\.[0-9a-f]{16}\.json")


class Version(NamedTuple):
    """One published state of a dataset. Versions are numbered from 1."""

    #: What was done, in words that name no sample.
    change: str
    samples: int
    shards: int
    #: All the samples that had been written by then, the deleted ones too.
    arrived: int
    #: A hash of its shards and added columns.
    content: str
    #: The file that keeps its index. Empty for the newest, and for one that has been pruned.
    file: str = ""

    @staticmethod
    def from_json(item: Mapping[str, Any]) -> "Version":
        version = Version(**item)
        if list(map(type, version)) != [str, int, int, int, str, str]:
            raise ValueError("its list of versions is malformed")
        if version.file and not EARLIER_INDEX_NAME.fullmatch(version.file):
            raise ValueError(f"{version.file!r:.80} cannot be the index of a version")
        return version
