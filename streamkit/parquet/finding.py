"""Which Parquet files a place holds, and their splits; or why it is no dataset."""

import os
import re
from collections import defaultdict

from streamkit.errors import ConfigError, NotFoundError, StoreError
from streamkit.quoting import flag
from streamkit.sources.documents.document import PARQUET, Document
from streamkit.sources.question import Question
from streamkit.sources.request import SourceRequest
from streamkit.sources.tables.choice import goes_along, in_splits, main_tables
from streamkit.stores import Location, Options

#: What shows one of our own datasets, whole or not.
_OURS = re.compile(r"(?:^|/)(?:\.upload/|(?:shard\.[^/]+\.mds[^/]*|(?:catalog|ledger)\.\w{16}\.parquet)$)")


def upload_command(url: str) -> str:
    return f"`{flag('streamkit upload', url)} DEST`"


def find_parquet(place: Location, options: Options, no_index: NotFoundError) -> dict[str, list[Document]]:
    """The Parquet files at `place`, by split. Raises `no_index` if it holds nothing, or our own files."""
    request = SourceRequest(os.fspath(place), storage_options=options)
    try:
        listing = request.own_files
    except (StoreError, ConfigError):  # there is nothing, or it cannot be listed
        raise no_index from None
    if any(map(_OURS.search, (*listing, *listing.junk))) or all(map(goes_along, listing)):
        raise no_index
    try:
        tables = listing.with_extension("parquet", "parq", "pq") and (request.named or main_tables(request))
    except Question:
        raise ConfigError(
            f"{listing.url} holds tables of several formats. To read only its Parquet files, end the "
            f"address in /**/*.parquet. For the others, run {upload_command(listing.url)}."
        ) from None
    if not tables or any(table.format != PARQUET or table.file.member for table in tables):
        raise NotFoundError(
            f"{listing.url} holds files such as {listing.examples(range(len(listing)))}, and only MDS and "
            f"Parquet can be read where they lie. Convert them with {upload_command(listing.url)}, and open "
            "DEST."
        )
    by_split = defaultdict(list)
    for table, split in zip(*in_splits(request, tables), strict=True):
        by_split[split].append(table)
    return by_split
