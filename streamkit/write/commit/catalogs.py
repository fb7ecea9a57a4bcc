"""The catalog of a dataset that is about to be published. pyarrow is imported only once there are rows."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from streamkit.errors import DataError, NotFoundError
from streamkit.mds.index import Index
from streamkit.stores import Store

if TYPE_CHECKING:
    from streamkit.catalog.file import CatalogBuilder

log = logging.getLogger("streamkit")


def continued_catalog(
    earlier: Iterable[tuple[Store, Index]], order: Sequence[int] | None = None
) -> CatalogBuilder | None:
    """A catalog that begins with the rows of these datasets. None if one has no catalog that can be used.

    Its shards would have to be downloaded then, which is left to `streamkit catalog`. `order` gives
    another order to the shards of them all.
    """
    from streamkit.catalog.file import CatalogBuilder, CatalogFile

    builder = CatalogBuilder()
    for store, index in earlier:
        if not index.catalog:
            log.warning(
                "%s has no catalog, so the result has none. `streamkit catalog` builds one.", store.url
            )
            return None
        try:
            for rows in CatalogFile.fetch(store, index).by_shard():
                builder.add(rows)
        except (DataError, NotFoundError) as error:
            log.warning("The result has no catalog. %s", error)
            return None
    if order is not None:
        builder.reorder(order)
    return builder
