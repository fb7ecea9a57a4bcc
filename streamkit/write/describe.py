"""A dataset's columns, in words."""

from typing import Any

from streamkit.mds.schema import Schema, Shapes


def describe_columns(schema: Schema, shapes: Shapes | None) -> dict[str, dict[str, Any]]:
    """Each column's type, encoding and shape, as `info --json` prints them."""
    columns = {}
    for field in schema.root.walk():
        if field.type:
            encoding, kind = field.type
            shape = (shapes or {}).get(field.name) if encoding.startswith("ndarray") else None
            shape = shape[:-1] if shape and "complex" in kind else shape  # stored as pairs of floats
            name = "any" if kind in ("value", "unknown") else kind.replace(":", " ") or encoding
            columns[field.name] = {"type": name, "encoding": encoding, "shape": shape and list(shape)}
    return columns


def column_lines(schema: Schema, shapes: Shapes | None) -> list[str]:
    """A line for each column, with its name, type and shape."""
    columns = describe_columns(schema, shapes)
    width, lines = max(map(len, columns)), []
    for name, column in columns.items():
        known = shapes is not None and column["encoding"].startswith("ndarray")
        shape = " (shape varies)" if column["shape"] is None else f" {tuple(column['shape'])}"
        lines.append(f"  {name:<{width}}  {column['type']}{shape if known else ''}")
    return lines
