"""A `Dataset`, an `IterableDataset` or a dict of either, from Hugging Face's `datasets`."""

import sys

from streamkit.errors import ConfigError
from streamkit.sources.base import Source
from streamkit.sources.documents.splits import FOLDER_NAME
from streamkit.sources.request import SourceRequest


def open_hugging_face(request: SourceRequest) -> Source | None:
    """The source for one of the library's objects, or None.

    It is also None where the user's own code shapes the rows, which are then items like any others.
    """
    library, given = sys.modules.get("datasets"), request.source
    if library is None or not hasattr(library, "IterableDatasetDict"):
        return None
    is_dict = isinstance(given, library.DatasetDict | library.IterableDatasetDict)
    splits = {str(name): dataset for name, dataset in given.items()} if is_dict else {"": given}
    stored = all(
        isinstance(d, library.Dataset) and d.format["type"] in (None, "arrow") for d in splits.values()
    )
    streamed = all(
        isinstance(d, library.IterableDataset) and d.features and not d._formatting for d in splits.values()
    )
    if (request.transform is not None and not is_dict) or not (stored or streamed):
        if is_dict:
            raise ConfigError(
                "With a format or unknown features, convert each split on its own, as in "
                "convert(splits['train'], dest, split='train')."
            )
        return None
    for name in splits:
        if is_dict and not FOLDER_NAME.fullmatch(name):
            raise ConfigError(f"The split {name!r} cannot be a folder's name. Use letters, digits and _.")
    from streamkit.sources.objects.arrow import dataset_source, streamed_source

    source = (dataset_source if stored else streamed_source)(request, splits)
    source.description = f"the rows of a Hugging Face {type(given).__name__}"
    return source
