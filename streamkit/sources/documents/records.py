"""The samples that documents list, each with the files that its paths lead to."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from streamkit.sources.base import Skip
from streamkit.sources.documents.paths import ABSENT, WrittenPath
from streamkit.sources.documents.splits import check_split_column, name_splits
from streamkit.sources.files.listed import ListedSource
from streamkit.sources.folders.columns import optional_flags
from streamkit.sources.request import SourceRequest


class Record(NamedTuple):
    """What a document says of one sample."""

    #: How a message about it starts, and its key in the list of skipped samples.
    where: str
    skip_key: str
    #: Its files by column.
    paths: Mapping[str, WrittenPath]
    fields: Mapping[str, Any]
    fault: str | None = None
    #: By default the key is its first file's name, and the split the document's.
    key: str | None = None
    split: str | None = None


def add_records(
    source: ListedSource, request: SourceRequest, records: Mapping[str, Sequence[Record]], option: str
) -> None:
    """Fill `source` with the records of each document. `option` is the flag that names such documents."""
    alike = len({frozenset({*own[0].paths, *own[0].fields}) for own in records.values() if own}) == 1
    splits = name_splits(list(records), option, bool(request.chosen), alike)
    moves = {
        (name, one.split or "") for name, own in zip(splits, records.values(), strict=True) for one in own
    }
    check_split_column(moves, request.listing.url)
    paths = [path for own in records.values() for record in own for path in record.paths.values()]
    files = request.finder.resolve(paths) if paths else {}
    for default, own in zip(splits, records.values(), strict=True):
        for record in own:
            found = {column: files[path] for column, path in record.paths.items()}
            numbers = {column: number for column, number in found.items() if isinstance(number, int)}
            split, fault = record.split or default, record.fault
            for column in found.keys() - numbers.keys():
                is_absent = str(found[column]).startswith(ABSENT)
                if not (fault or (is_absent and column in request.optional)):
                    fault = f"{record.paths[column].path} {found[column]}"
                    if is_absent and numbers:
                        fault += f". To keep such samples add {optional_flags([column])}"
            if fault:
                source.refuse(split, Skip(record.skip_key, f"{record.where}: {fault}."), numbers.values())
                continue
            key = record.key or next((request.listing[n] for n in numbers.values()), record.skip_key)
            gaps = {column: None for column in found if column not in numbers}
            source.add(split, key, numbers, {**record.fields, **gaps})
    source.finish(records)
