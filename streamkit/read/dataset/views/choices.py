"""What `subset`, `filter`, `balanced` and `weighted` choose, given their arguments and the catalog."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from streamkit.errors import ConfigError
from streamkit.order.strata import counts_of, narrowest
from streamkit.order.weights import Floats, SampleWeights
from streamkit.read.dataset.description import Description
from streamkit.read.dataset.views.columns import (
    ColumnLike,
    codes_of,
    column_label,
    evaluate_expression,
    is_expression,
    results_of,
    values_of,
    within_streams,
)
from streamkit.read.dataset.views.former import former_members

if TYPE_CHECKING:
    import pyarrow as pa


def subset(view: Description, indices: Any) -> Description:
    """The view with only these rows, given as numbers or as a mask."""
    chosen = np.asarray(indices if hasattr(indices, "__getitem__") else list(indices))
    if chosen.dtype == bool and chosen.shape == (view.size,):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or not len(chosen):
        raise ConfigError(f"A subset takes one or more whole numbers, or a mask of {view.size} booleans.")
    if chosen.min() < -view.size or chosen.max() >= view.size:
        raise ConfigError(f"A subset's indices must lie within the dataset's {view.size} samples.")
    if isinstance(indices, list) and any(getattr(index, "variant", 0) for index in indices):
        raise ConfigError("A subset has packed rows as the first epoch has them. Use `dataset[numbers]`.")
    call = "subset(indices)"
    return view.narrowed(chosen.astype(np.int64) % view.size, call, [call] * len(view.streams))


def filtered(view: Description, condition: Any) -> Description:
    """The view with only the rows that meet `condition`."""
    call = f"filter({column_label(condition)})"
    if is_expression(condition):
        values = evaluate_expression(view, condition, "filter")
        if values.type != "bool":
            raise ConfigError(f"{call} needs true or false, but gets {values.type}. Compare it.")
        kept = values.fill_null(False).to_numpy()
    elif callable(condition):
        kept = view.listed(np.fromiter(map(_truth, results_of(view, condition, "filter")), bool, view.size))
    else:
        raise ConfigError(
            "`filter` takes a function of a row, or an expression such as "
            "pyarrow.compute.field('label') < 3. To choose by numbers or a mask, use `subset`."
        )
    if not kept.any():
        raise ConfigError(f"{call} keeps none of the {view.size:,} samples. `catalog()` shows their values.")
    return view.narrowed(np.flatnonzero(kept), call, former_members(view, condition, call))


def _truth(result: Any) -> bool:
    try:
        return bool(result)
    except (ValueError, RuntimeError):
        raise ConfigError(
            f"`filter`'s function must return true or false, but returned {result!r:.100}. Give an "
            "expression to `filter` as it is, and reduce an array with `any` or `all`."
        ) from None


def _weights_so_far(view: Description) -> SampleWeights:
    """Each row's weight in the view as it is. A sample that has no weight yet weighs 1."""
    by_stream = [stream.sample_weights or SampleWeights(np.ones(stream.part.size)) for stream in view.streams]
    values, classes = zip(*by_stream, strict=True)
    has_classes = all(own is not None for own in classes)
    weights = SampleWeights(np.concatenate(values), np.concatenate(classes) if has_classes else None)
    return weights if view.listing is None else weights.take(view.listing)


def balanced(view: Description, column: ColumnLike, epoch_size: int | str | None) -> Description:
    """The view with weights that give each class in `column` an equal share."""
    classes = codes_of(values_of(view, column, "balanced"))
    if view.has_stream_weights:  # the streams' shares are settled, so each is balanced by itself
        classes = within_streams(view, classes)
    classes = narrowest(classes)
    if any(stream.sample_weights for stream in view.streams):
        before = _weights_so_far(view).values
        totals = np.bincount(classes, before)
        weights = SampleWeights(before / np.where(totals, totals, 1)[classes], classes)
    else:
        weights = SampleWeights((1 / counts_of(classes).clip(1))[classes], classes)
    return view.reweighted(weights, epoch_size, f"balanced({column_label(column)})")


def weighted(view: Description, column: ColumnLike, epoch_size: int | str | None) -> Description:
    """The view with its weights multiplied by `column`."""
    values = _as_weights(values_of(view, column, "weighted"))
    before = _weights_so_far(view)
    values *= before.values
    weights = before._replace(values=values)
    return view.reweighted(weights, epoch_size, f"weighted({column_label(column)})")


def _as_weights(column: pa.ChunkedArray) -> Floats:
    """A column's numbers, checked and scaled so that the largest is 1."""
    from pyarrow import types

    kinds = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal
    if not any(is_kind(column.type) for is_kind in kinds):
        raise ConfigError(f"Weights must be numbers, not {column.type}. For classes, use `balanced`.")
    values: Floats = column.to_numpy().astype(np.float64)
    bad = np.flatnonzero((values < 0) | np.isinf(values))
    if len(bad):
        raise ConfigError(
            f"{len(bad):,} weight(s) are negative or infinite, such as {values[bad[0]]} for sample {bad[0]}. "
            "Give finite numbers, 0 or more."
        )
    values /= values.max() or 1
    return values
