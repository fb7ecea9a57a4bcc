"""What `filter`, `random_split`, `balanced` and `weighted` choose, given their arguments and the catalog."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import chain
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streamkit.errors import ConfigError
from streamkit.order.mixing import apportion
from streamkit.order.splitting import split
from streamkit.order.strata import CHUNK, Codes
from streamkit.order.weights import Floats, SampleWeights
from streamkit.read.dataset.catalog import catalog_columns, catalog_contents, catalog_of, stream_catalogs
from streamkit.read.dataset.description import Description
from streamkit.units import whole_number

if TYPE_CHECKING:
    import pyarrow as pa

#: The name of a column in the catalog, a pyarrow expression, a function of a row, or each sample's value.
ColumnLike = str | Callable[[dict[str, Any]], Any] | Sequence[Any] | Any


def subset(view: Description, indices: Any) -> Description:
    chosen = np.asarray(indices if hasattr(indices, "__getitem__") else list(indices))
    if chosen.dtype == bool and chosen.shape == (view.size,):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or not len(chosen):
        raise ConfigError(f"A subset takes one or more whole numbers, or a mask of {view.size} booleans.")
    if chosen.min() < -view.size or chosen.max() >= view.size:
        raise ConfigError(f"A subset's indices must lie within the dataset's {view.size} samples.")
    return view.narrowed(chosen.astype(np.int64) % view.size, "subset(indices)")


def filtered(view: Description, condition: Any) -> Description:
    call = f"filter({_shown(condition)})"
    if _is_expression(condition):
        values = _evaluated(view, condition, "filter")
        if values.type != "bool":
            raise ConfigError(f"{call} needs true or false, but gets {values.type}. Compare it.")
        kept = values.fill_null(False).to_numpy()
    elif callable(condition):
        kept = view.listed(np.fromiter(map(_truth, _results(view, condition, "filter")), bool, view.size))
    else:
        raise ConfigError(
            "`filter` takes a function of a row, or an expression such as "
            "pyarrow.compute.field('label') < 3. To choose by numbers or a mask, use `subset`."
        )
    if not kept.any():
        raise ConfigError(f"{call} keeps none of the {view.size:,} samples. `catalog()` shows their values.")
    return view.narrowed(np.flatnonzero(kept), call)


def _truth(result: Any) -> bool:
    try:
        return bool(result)
    except (ValueError, RuntimeError):
        raise ConfigError(
            f"`filter`'s function must return true or false, but returned {result!r:.100}. Give an "
            "expression to `filter` as it is, and reduce an array with `any` or `all`."
        ) from None


def _is_expression(given: Any) -> bool:
    import pyarrow.compute as pc

    return isinstance(given, pc.Expression)


def _evaluated(view: Description, expression: pa.compute.Expression, argument: str) -> pa.ChunkedArray:
    import pyarrow as pa
    import pyarrow.dataset

    from streamkit.catalog.file import stacked

    # An expression does not list its columns, but its text has their names, unless it gives their numbers.
    text, known = str(expression), chain.from_iterable(catalog_columns(view))
    tables = stream_catalogs(view, [name for name in known if name in text or "FieldPath(" in text])
    if "is_null(" in text or "is_valid(" in text:  # it says itself what becomes of samples with no value
        each = list(tables)
        tables = iter([stacked(each, list(dict.fromkeys(name for t in each for name in t.column_names)))])
    try:
        # Stream by stream, so that a column which one lacks is an error, and not null for all its samples.
        values = [pyarrow.dataset.dataset(t).to_table({"value": expression}) for t in tables if len(t)]
    except pa.ArrowException as error:
        cause = str(error).partition("\n")[0].partition(" in ")[0]
        raise ConfigError(
            f"`{argument}` cannot work out {text:.200}: {cause}. {catalog_contents(view)}"
        ) from None
    return view.listed(stacked(values, ["value"]))["value"]


def _results(view: Description, function: Callable[[dict[str, Any]], Any], argument: str) -> Iterator[Any]:
    """What a function gives for each row of the catalog, in stored order."""
    for number, row in enumerate(chain.from_iterable(map(_rows, stream_catalogs(view)))):
        try:
            yield function(row)
        except _UnknownColumnError as error:
            raise ConfigError(f"`{argument}` asks for the column {error}. {catalog_contents(view)}") from None
        except Exception as error:
            error.add_note(f"`{argument}` was given row {number}: {row!r:.500}")
            raise


def _rows(table: pa.Table) -> Iterator[_Row]:
    names = table.column_names
    for chunk in table.to_batches(CHUNK):
        for values in zip(*(column.to_pylist() for column in chunk.columns), strict=True):
            yield _Row(zip(names, values, strict=True))


class _UnknownColumnError(KeyError):
    """Tells a column that the catalog lacks from a key that some dict of the user's lacks."""


class _Row(dict[str, Any]):
    """A row of the catalog."""

    def __missing__(self, name: str) -> Any:
        raise _UnknownColumnError(name)


def split_parts(
    view: Description,
    lengths: Sequence[float],
    seed: int,
    stratify: ColumnLike | None,
    group: ColumnLike | None,
) -> list[Description]:
    lengths, seed = _as_lengths(lengths), whole_number(seed, "seed")
    sizes = _part_sizes(lengths, view.size)
    classes: Codes = np.zeros(view.size, np.uint8)
    if stratify is not None:
        classes = _codes(_values(view, stratify, "stratify", may_be_missing=True))
    groups = _copies(view) if group is None else _codes(_values(view, group, "group"))
    if groups is not None and groups.max() + 1 < len(sizes):
        raise ConfigError(
            f"{groups.max() + 1} group(s) cannot fill {len(sizes)} parts. Ask for fewer parts, or group by "
            "another column."
        )
    parts = split(sizes, seed, _by_stream(view, classes), groups)
    del classes, groups
    named = {"stratify": stratify, "group": group}
    options = "".join(f", {name}={_shown(given)}" for name, given in named.items() if given is not None)
    call = f"random_split({lengths!r:.100}, seed={seed}{options})"
    # An epoch of the whole's size would repeat a small part many times over.
    view = replace(
        view.with_epoch_size(None), whole_epoch_size=view.options.epoch_size or view.whole_epoch_size
    )
    return [view.narrowed(np.flatnonzero(parts == n), f"{call}[{n}]") for n in range(len(sizes))]


def _as_lengths(lengths: Any) -> list[float]:
    given = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    numbers = isinstance(given, Sequence) and all(isinstance(n, Real) for n in given)
    if not numbers or not all(0 < n < math.inf for n in given):
        raise ConfigError(
            f"`random_split` takes a list of fractions or of counts, each above 0, not {lengths!r:.100}."
        )
    return [int(n) if isinstance(n, Integral) else float(n) for n in given]


def _part_sizes(lengths: Sequence[float], total: int) -> list[int]:
    counted = all(isinstance(n, int) for n in lengths) and sum(lengths) == total
    if not counted and not math.isclose(sum(lengths), 1, rel_tol=1e-6):
        raise ConfigError(
            f"The parts {lengths!r:.100} add up to {sum(lengths):,}. Give fractions that add up to 1, or "
            f"whole counts that add up to the dataset's {total:,} samples."
        )
    if 0 in (sizes := apportion(total, lengths)):
        raise ConfigError(
            f"A fraction of {lengths[sizes.index(0)]} of {total:,} sample(s) is an empty part. Raise it."
        )
    return sizes


def _copies(view: Description) -> Codes | None:
    """Where a subset names a sample twice, its copies are a group."""
    if all(stream.chosen is None or np.diff(stream.chosen).all() for stream in view.streams):
        return None
    numbers = [np.arange(s.part.size) if s.chosen is None else s.chosen for s in view.streams]
    is_new = np.concatenate([np.diff(own, prepend=-1) > 0 for own in numbers])
    groups: Codes = view.listed(np.cumsum(is_new) - 1)
    return groups


def _by_stream(view: Description, classes: Codes) -> Codes:
    """A class of its own for each class in each stream."""
    if len(view.streams) == 1:
        return classes
    streams = view.listed(np.repeat(np.arange(len(view.streams)), np.diff(view.first_rows)))
    by_stream: Codes = classes.astype(np.int64) * len(view.streams) + streams
    return by_stream


def _weights_so_far(view: Description) -> SampleWeights:
    """By row. A sample that has no weight yet weighs 1."""
    by_stream = [stream.sample_weights or SampleWeights(np.ones(stream.part.size)) for stream in view.streams]
    values, classes = zip(*by_stream, strict=True)
    has_classes = all(own is not None for own in classes)
    weights = SampleWeights(np.concatenate(values), np.concatenate(classes) if has_classes else None)
    return weights if view.listing is None else weights.take(view.listing)


def balanced(view: Description, column: ColumnLike, epoch_size: int | str | None) -> Description:
    classes = _codes(_values(view, column, "balanced"))
    if view.has_stream_weights:  # the streams' shares are settled, so each is balanced by itself
        classes = _by_stream(view, classes)
    before = _weights_so_far(view).values
    totals = np.bincount(classes, before)
    weights = SampleWeights(before / np.where(totals, totals, 1)[classes], classes)
    return view.reweighted(weights, epoch_size, f"balanced({_shown(column)})")


def weighted(view: Description, column: ColumnLike, epoch_size: int | str | None) -> Description:
    values = _as_weights(_values(view, column, "weighted"))
    before = _weights_so_far(view)
    values *= before.values
    weights = before._replace(values=values)
    return view.reweighted(weights, epoch_size, f"weighted({_shown(column)})")


def _as_weights(column: pa.ChunkedArray) -> Floats:
    from pyarrow import types

    kinds = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal
    if not any(is_kind(column.type) for is_kind in kinds):
        raise ConfigError(f"Weights must be numbers, not {column.type}. For classes, use `balanced`.")
    values: Floats = column.to_numpy().astype(np.float64)
    if len(bad := np.flatnonzero((values < 0) | np.isinf(values))):
        raise ConfigError(
            f"{len(bad):,} weight(s) are negative or infinite, such as {values[bad[0]]} for sample {bad[0]}. "
            "Give finite numbers, 0 or more."
        )
    values /= values.max() or 1
    return values


def _values(
    view: Description, given: ColumnLike, argument: str, may_be_missing: bool = False
) -> pa.ChunkedArray:
    import pyarrow as pa

    wanted = f"`{argument}` needs a column, or one number or text for each of the {view.size:,} samples"
    if isinstance(given, str):
        given = catalog_of(view, [given])[given]
    elif _is_expression(given):
        given = _evaluated(view, given, argument)
    elif callable(given):
        results = list(_results(view, given, argument))
        given = results if view.listing is None else [results[place] for place in view.listing]
    elif isinstance(given, Mapping | Set | bytes) or not hasattr(given, "__len__"):
        raise ConfigError(f"{wanted}, not a {type(given).__name__}.")
    try:
        if isinstance(given, torch.Tensor):  # numpy has no bfloat16
            given = (given.cpu().double() if given.is_floating_point() else given).numpy(force=True)
        values = given if isinstance(given, pa.ChunkedArray) else pa.chunked_array([pa.array(given)])
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ConfigError(f"{wanted}: {error}.") from None
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if len(values) != view.size or pa.types.is_nested(values.type):
        raise ConfigError(f"{wanted}, but was given {len(values):,} of type {values.type}.")
    if not may_be_missing and len(missing := np.flatnonzero(values.is_null(nan_is_null=True).to_numpy())):
        raise ConfigError(
            f"`{argument}` needs a value for every sample, but {len(missing):,} are None or NaN, such as "
            f"sample {missing[0]}'s. Give them one, or leave them out with `filter`."
        )
    return values


def _codes(values: pa.ChunkedArray) -> Codes:
    """Equal values get one number, counted in the order in which they first appear."""
    chunks = values.dictionary_encode("encode").chunks
    return np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


def _shown(column: ColumnLike) -> str:
    if _is_expression(column):
        return f"{' '.join(str(column).split()):.200}"
    if callable(column):
        return getattr(column, "__name__", type(column).__name__)
    return repr(column) if isinstance(column, str) else "values"
