"""What contents say where names leave a doubt: whether files belong together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from streamkit.media.masks import looks_like_mask
from streamkit.media.pixels import open_image
from streamkit.sources.files import values
from streamkit.sources.files.fetch import read_file
from streamkit.sources.files.listing import Listing
from streamkit.sources.files.names import extension
from streamkit.sources.folders.columns import part_hints
from streamkit.units import MB

_MOST_CHANNELS = 4
_LARGEST = 32 * MB


class Traits(NamedTuple):
    """What an image or an array is like."""

    size: tuple[int, ...]
    kind: str
    is_mask: bool


def look_like_parts(listing: Listing, columns: Mapping[str, Sequence[int]]) -> bool:
    """Whether the contents of each column's file in a few samples show that they belong together.

    The parts of a sample have one size. Classes may too, but then every file has it, and all are alike.
    """
    try:
        traits = {column: [_traits(listing, n) for n in own] for column, own in columns.items()}
    except Exception:  # whether the files are sound is not decided here
        return False
    sizes, *others = {tuple(one.size for one in own) for own in traits.values()}
    kinds = [{one.kind for one in own} for own in traits.values()]
    masked = {column: {one.is_mask for one in own} for column, own in traits.items()}
    has_masks = {False} in masked.values() and any(
        masked[column] == {True} for column in columns if part_hints(column)
    )
    return not others and (len(set(sizes)) > 1 or has_masks or not set.intersection(*kinds))


def _traits(listing: Listing, number: int) -> Traits:
    file = listing.file(number)
    kind, data = extension(file.name), read_file(listing.store, file) if file.size < _LARGEST else b""
    if kind in values.IMAGES:
        image = open_image(data)
        return Traits(image.size, image.mode, looks_like_mask(image))
    array = values.decode(kind, data)
    size = tuple(side for side in array.shape if side > _MOST_CHANNELS)
    return Traits(size, f"{array.dtype} {array.ndim}", False)
