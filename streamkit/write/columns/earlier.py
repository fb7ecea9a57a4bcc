"""What a function that replaces columns was given, kept until all its results are published."""

import json
from collections.abc import Mapping
from contextlib import suppress

from streamkit.errors import NotFoundError
from streamkit.mds.index import Index
from streamkit.mds.stored import Datasets
from streamkit.stores import Store
from streamkit.write.commit.journal import fingerprint


class EarlierIndexes:
    """Lets a run that was killed after publishing be run again without the function seeing its own results.

    The replaced files stay in the store, so the earlier index is all that it takes to read them.
    """

    def __init__(self, store: Store, call: str) -> None:
        self._store, self._name = store, f".replacing.{call}.json"

    def restore(self, datasets: Datasets) -> Datasets:
        """Each split as it was before the killed run, unless anything else has changed it since."""
        restored = dict(datasets)
        with suppress(NotFoundError, ValueError), self._store.looking_for(self._name):
            saved = json.loads(self._store.read(self._name))
            for split, (store, index) in datasets.items():
                if earlier := saved.get(_files(split, index)):
                    restored[split] = store, Index.parse(earlier.encode(), store.url)
        return restored

    def save(self, changes: Mapping[str, tuple[Index, Index]]) -> None:
        """`changes` has each split's index before the run, and the one that is about to be published."""
        saved = {_files(split, new): old.to_bytes().decode() for split, (old, new) in changes.items()}
        self._store.write(self._name, json.dumps(saved).encode())

    def delete(self) -> None:
        self._store.delete(self._name)


def _files(split: str, index: Index) -> str:
    return fingerprint(split, [shard.raw.name for shard in index.all_shards])
