"""From a sample's bytes back to its value."""

import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args

from streamkit.errors import ConfigError
from streamkit.mds.codecs.images import ImageForm
from streamkit.mds.columns import codec_for, may_hold_images
from streamkit.mds.kinds import PHOTO, Kinds
from streamkit.mds.schema import Field, Key, Schema
from streamkit.media.errors import ImageError
from streamkit.stores.store import Buffer

#: A value of `decode_images`: one form for all images, or one for each column that is named.
ImageForms = ImageForm | Mapping[Any, ImageForm]


def assemble(field: Field, values: Sequence[Any]) -> Any:
    """The container of `field`, holding one value for each of its children."""
    if field.container == "dict":
        return {key: value for (key, _), value in zip(field.children, values, strict=True)}
    return tuple(values) if field.container == "tuple" else list(values)


def _field_named(root: Field, name: Key) -> Field:
    fields: dict[Key, Field] = {field.name: field for field in root.walk() if field.name}
    field = (fields | dict(root.children)).get(name)
    if field is None:
        raise ConfigError(f"There is no column {name!r}. Choose from {', '.join(map(repr, fields))}.")
    return field


def _forms_by_column(schema: Schema, images: ImageForms) -> dict[str, ImageForm]:
    """Check the argument `decode_images`, and return the form that it gives each column."""
    asked = images.values() if isinstance(images, Mapping) else [images]
    for form in asked:
        if form not in get_args(ImageForm):
            raise ConfigError(
                f"decode_images={images!r} is not known. Use 'pil', 'tensor', 'mask' or 'bytes', or a dict "
                "of them by column."
            )
    if not isinstance(images, Mapping):
        return dict.fromkeys(schema.names, images)
    forms: dict[str, ImageForm] = dict.fromkeys(schema.names, "pil")
    named = [(_field_named(schema.root, name), form) for name, form in images.items()]
    # A column's own entry comes after that of the dict or tuple around it.
    for field, form in sorted(named, key=lambda entry: len(entry[0].name)):
        held = [name for name, column in field.column_types().items() if may_hold_images(column)]
        if not held:
            raise ConfigError(f"`decode_images` names {field.name!r}, which holds no images. Leave it out.")
        forms |= dict.fromkeys(held, form)
    return forms


def _project(root: Field, columns: Sequence[Key]) -> Field:
    """A root field that has only the chosen `columns`."""
    children = tuple((name, _field_named(root, name)) for name in columns)
    return Field(root.name if root.container else "", None, root.container or "dict", children)


class Decoder:
    """Decodes the samples of one schema. `columns`, `images` and `kinds` choose what they come back as.

    With `as_files`, image files stay `ImageFile`s, which can be written again unchanged.
    """

    def __init__(
        self,
        schema: Schema,
        columns: Sequence[Key] | None = None,
        images: ImageForms = "pil",
        as_files: bool = False,
        kinds: Kinds | None = None,
    ) -> None:
        self.schema, self._arguments = schema, (schema, columns, images, as_files, kinds)
        self.root = schema.root if columns is None else _project(schema.root, columns)
        forms = _forms_by_column(schema, images)
        self.codecs = {
            name: codec_for(column, "file" if as_files else forms[name], (kinds or {}).get(name, PHOTO))
            for name, column in zip(schema.names, schema.types, strict=True)
        }
        self._head = struct.Struct(f"<{schema.sizes.count(None)}I")
        self._columns = list(zip(schema.names, schema.sizes, strict=True))
        self._below = {field.name: field.all_names() for field in schema.root.walk()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, self._arguments  # a Struct cannot be pickled

    def split(self, data: Buffer) -> dict[str, memoryview]:
        """Each column's bytes. Raises ValueError if the sizes in `data` do not add up."""
        view, start = memoryview(data), self._head.size
        if len(view) < start:
            raise ValueError("it is shorter than its list of column sizes")
        sizes, parts = iter(self._head.unpack_from(view)), {}
        for name, size in self._columns:
            end = start + (next(sizes) if size is None else size)
            parts[name], start = view[start:end], end
        if start != len(view):
            raise ValueError(f"its columns take {start} bytes, but it has {len(view)}")
        return parts

    def decode(self, data: Buffer, nulls: Collection[str] = ()) -> Any:
        return self.build(self.split(data), nulls)

    def build(self, parts: Mapping[str, Buffer], nulls: Collection[str] = ()) -> Any:
        """The sample, from its columns' bytes. A column that is not among them is None."""
        # A chosen column may lie inside a field that is None.
        absent = {inner for name in nulls for inner in self._below[name]} if nulls else ()
        return self._build(self.root, parts, absent)

    def _build(self, field: Field, parts: Mapping[str, Buffer], absent: Collection[str]) -> Any:
        if field.name in absent:
            return None
        if field.type:
            try:
                return self.codecs[field.name].decode(parts[field.name]) if field.name in parts else None
            except ImageError as error:
                raise ImageError(f"column {field.name!r} {error}") from None
        return assemble(field, [self._build(child, parts, absent) for _, child in field.children])
