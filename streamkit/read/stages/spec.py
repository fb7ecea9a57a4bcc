"""What a stream's samples look like to the user, and how to reach a field within one."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from streamkit.errors import ConfigError
from streamkit.mds.classes import Renumbering, renumbered
from streamkit.mds.codecs.images import FileCodec
from streamkit.mds.decoder import Decoder, ImageForms
from streamkit.mds.index import Index, Layer
from streamkit.mds.kinds import PHOTO, UNSETTLED
from streamkit.mds.meaning import Meaning
from streamkit.mds.schema import Field, Key
from streamkit.stores.store import Buffer

#: The column in which samples carry the name of their stream.
STREAM = "stream"
#: The keys that lead from a sample to one of its fields.
Path = tuple[Key, ...]


class SampleSpec:
    """The chosen columns of one stream: where each lies in a sample, and what a batch can do with it.

    `constants` are columns that are not stored, and have one value throughout the stream. In a mix,
    `meaning` has the classes of the streams up to this one, to which its labels come by `renumbering`.
    """

    def __init__(
        self,
        index: Index,
        columns: Sequence[Key] | None,
        as_tuple: bool,
        images: ImageForms,
        constants: Mapping[Key, Any],
        meaning: Meaning,
        renumbering: Renumbering,
    ) -> None:
        if columns is not None and (
            isinstance(columns, str) or not columns or len({*columns}) < len(columns)
        ):
            raise ConfigError(
                f"columns={columns!r} is not a list of different names, such as ['A', 'label']."
            )
        self.index, self._as_tuple = index, as_tuple
        self.meaning, self.renumbering = meaning, renumbering
        stored = columns and [name for name in columns if name not in constants]
        self.decoder = Decoder(index.schema, stored, images, kinds=meaning.kinds)
        #: Streams that agree in this can be read into one batch column by column.
        self.layout = index.schema, index.shapes, stored, images
        keys = [key for key, _ in self.decoder.root.children]
        # A tuple of chosen columns holds no others.
        self.constants = {
            k: v for k, v in constants.items() if not (as_tuple and columns and k not in columns)
        }
        self._keys = list(dict.fromkeys([*(columns or keys), *self.constants]))
        self.fields = _fields(self.decoder.root)
        #: By each name that `transform` and `pad` may use.
        self.paths: dict[Key, Path] = {field.name: path for path, field in self.fields if field.name}
        self.paths |= zip(keys, [path for path, _ in self.fields if len(path) == 1], strict=True)
        self.paths |= {name: (name,) for name in self.constants}
        #: Fields that a batch does not stack: where each is decoded, and where it ends up.
        self.ragged = [(path, self.final(path)) for path, field in self.fields if self._is_ragged(field)]
        #: The kind of each column that is read and has one.
        self.kinds = {path: meaning.kinds[f.name] for path, f in self.fields if f.name in meaning.kinds}
        self.unsettled = UNSETTLED in meaning.kinds.values()
        #: Where a decoded sample has labels that change.
        self.renumbered = [path for path, f in self.fields if renumbering and f.name in meaning.numbered]
        #: Where the finished sample has images.
        self.images = {
            self.final(path): self.kinds.get(path, PHOTO)
            for path, field in self.fields
            if field.type and field.type.encoding in ("jpeg", "png", "pil")
        }
        #: Where the decoded sample has image files that Pillow has opened but not yet read.
        self.lazy_images = [path for path, field in self.fields if self._is_lazy_image(field)]

    def _is_lazy_image(self, field: Field) -> bool:
        codec = self.decoder.codecs.get(field.name)
        return isinstance(codec, FileCodec) and codec.form == "pil"

    def of(self, layer: Layer) -> "SampleSpec":
        """What fetching needs to know of the columns in one layer's files."""
        if layer.index is self.index:
            return self
        part = copy.copy(self)
        part.index, part.decoder = layer.index, Decoder(layer.index.schema)
        part.fields = [(path, field) for path, field in self.fields if field.name in layer.fields]
        return part

    def varies(self, field: Field) -> bool:
        """Whether the index says that a field's shape differs among samples, or that it can be None."""
        return (self.index.shapes or {}).get(field.name, ()) is None

    def has_rows(self, path: Path) -> bool:
        """Whether a column holds arrays or lists, and not single numbers or texts."""
        column = dict(self.fields)[path].type
        return column is not None and column.encoding.startswith(("ndarray", "json", "bytes", "list"))

    def _is_ragged(self, field: Field) -> bool:
        if self.varies(field) or field.type is None:
            return self.varies(field)
        return not self.decoder.codecs[field.name].numeric and field.type.encoding != "str"

    def final(self, path: Path) -> Path:
        """Where a field lies after `finish`."""
        if self._as_tuple and self.decoder.root.container == "dict" and path:
            return self._keys.index(path[0]), *path[1:]
        return (0,) if self._as_tuple and not path else path

    def blank(self) -> Any:
        """A finished sample, or batch, with None for each column."""
        return self.finish(self.build({}))

    def build(self, cells: Mapping[str, Buffer], nulls: Sequence[str] = ()) -> Any:
        """A sample, from its columns' bytes."""
        sample = self.decoder.build(cells, nulls)
        for path in self.renumbered:
            value = value_at(sample, path)
            if value is not None:
                sample = with_value(sample, path, renumbered(value, self.renumbering))
        return sample | self.constants if self.constants else sample

    def finish(self, sample: Any) -> Any:
        """The sample as the user gets it: a tuple, under `as_tuple`.

        `as_tuple` comes last, so that a transform still sees the columns by name.
        """
        if not self._as_tuple or isinstance(sample, tuple):
            return sample
        if not self._keys:
            return (sample,)
        if isinstance(sample, Mapping):
            same = len(sample) == len(self._keys) and all(key in sample for key in self._keys)
            return tuple(sample[key] for key in self._keys) if same else tuple(sample.values())
        return tuple(sample) if isinstance(sample, list) else sample


def _fields(field: Field, path: Path = ()) -> list[tuple[Path, Field]]:
    """A field and all the fields below it, with their paths."""
    found = [(path, field)]
    for place, (key, child) in enumerate(field.children):
        found += _fields(child, (*path, key if field.container == "dict" else place))
    return found


def is_within(path: Path, outer: Iterable[Path]) -> bool:
    """Whether `path` is one of the `outer` paths, or lies below one."""
    return any(path[: len(one)] == one for one in outer)


def value_or_none(sample: Any, path: Path) -> Any:
    """`value_at`, or None where a function has given the sample another form."""
    try:
        return value_at(sample, path)
    except (LookupError, TypeError):
        return None


def value_at(sample: Any, path: Path) -> Any:
    """The field at `path`, which is None if anything above it is."""
    for key in path:
        if sample is None:
            break
        sample = sample[key]
    return sample


def with_value(sample: Any, path: Path, value: Any) -> Any:
    """`sample` with `value` at `path`. A dict or a list is changed in place."""
    if not path:
        return value
    items: Any = list(sample) if isinstance(sample, tuple) else sample
    items[path[0]] = with_value(sample[path[0]], path[1:], value)
    return tuple(items) if isinstance(sample, tuple) else items
