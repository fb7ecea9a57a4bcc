"""`random_split`, which deals each sample once: when it arrives, and by the values that it came with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from streamkit.errors import ConfigError
from streamkit.order.arrivals import Arrivals, SplitColumns, firsts_of, merge_groups_by_key, split_over_time
from streamkit.order.hashing import Hashes, Ints
from streamkit.order.mixing import apportion
from streamkit.order.splitting import split
from streamkit.order.strata import Codes, narrowest
from streamkit.read.dataset.catalog import catalog_columns, rows_by_shard
from streamkit.read.dataset.description import Description
from streamkit.read.dataset.views.columns import ColumnLike, coded, column_label, values_of, within_streams
from streamkit.read.dataset.views.former import Former, Unknowable
from streamkit.units import whole_number


def split_parts(
    view: Description,
    lengths: Sequence[float],
    seed: int,
    stratify: ColumnLike | None,
    group: ColumnLike | None,
    by_key: bool,
) -> list[Description]:
    """The views that `StreamingDataset.random_split` returns."""
    view.refuse_if_packed()
    lengths, seed = _as_lengths(lengths), whole_number(seed, "seed")
    named = {name: given for name, given in (("stratify", stratify), ("group", group)) if given is not None}
    options = "".join(f", {name}={column_label(given)}" for name, given in named.items())
    call = f"random_split({lengths!r:.100}, seed={seed}{options})"
    try:
        formers = {n: Former(view, n) for n, stream in enumerate(view.streams) if stream.origin.index.ledger}
        classes = _codes(view, formers, stratify, "stratify")
        line = SplitColumns(
            np.zeros(view.size + _count(formers), np.uint8) if classes is None else classes,
            _codes(view, formers, group, "group"),
            _key_codes(view, formers, by_key),
        )
    except Unknowable as cause:
        raise ConfigError(
            f"Samples of this dataset were corrected or deleted, and {cause} cannot tell what they were when "
            "they arrived, so a split could put held-out samples into training. Split the whole dataset "
            "first, and choose from its parts. Give `stratify` and `group` the names of columns, which "
            "`add_columns` can make. That is a new split, unless you made it so before."
        ) from None
    if formers or any(len({v.arrived for v in s.origin.index.history}) > 1 for s in view.streams):
        parts, former_parts = _split_over_time(view, formers, line, lengths, seed)
    else:
        parts = _split(line._replace(classes=within_streams(view, line.classes)), lengths, seed)
        former_parts = {}
    del line, classes
    _refuse_empty_part([int(np.count_nonzero(parts == part)) for part in range(len(lengths))], lengths)
    # An epoch of the whole's size would repeat a small part many times over.
    view = replace(
        view.with_epoch_size(None), whole_epoch_size=view.options.epoch_size or view.whole_epoch_size
    )
    return [
        view.narrowed(
            np.flatnonzero(parts == part),
            f"{call}[{part}]",
            [
                formers[n].arrivals[former_parts[n] == part] if n in formers else None
                for n in range(len(view.streams))
            ],
        )
        for part in range(len(lengths))
    ]


def _refuse_empty_part(sizes: list[int], lengths: Sequence[float]) -> None:
    if 0 in sizes:
        raise ConfigError(
            f"A fraction of {lengths[sizes.index(0)]} of {sum(sizes):,} sample(s) is an empty part. Raise it."
        )


def _as_lengths(lengths: Any) -> list[float]:
    given = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    numbers = isinstance(given, Sequence) and all(isinstance(n, Real) for n in given)
    if not numbers or not all(0 < n < math.inf for n in given):
        raise ConfigError(
            f"`random_split` takes a list of fractions or of counts, each above 0, not {lengths!r:.100}."
        )
    return [int(n) if isinstance(n, Integral) else float(n) for n in given]


def _count(formers: dict[int, Former]) -> int:
    return sum(len(former.arrivals) for former in formers.values())


def _codes(
    view: Description, formers: dict[int, Former], given: ColumnLike | None, argument: str
) -> Codes | None:
    """A code for each value of `stratify` or `group`: for the view's rows, then for its former samples."""
    if given is None:
        return None
    is_group = argument == "group"
    codes, values = coded(values_of(view, given, argument, may_be_missing=not is_group))
    if not _count(formers):
        return codes if is_group else narrowest(codes)
    from streamkit.catalog.keys import hash_values

    call = f"{argument}={column_label(given)}"
    hashes = np.concatenate(
        [hash_values(values), *(one.hashes(given, call, is_group) for one in formers.values())]
    )
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    # A sample that was deleted before it had a group is one by itself.
    former = np.where(is_group & (hashes == 0), np.arange(len(hashes)), firsts[inverse])[len(values) :]
    return np.concatenate([codes, former])


def _key_codes(view: Description, formers: dict[int, Former], by_key: bool) -> Codes | None:
    """Codes for the keys, each within its stream; or None if all differ. A missing key is unique."""
    live, former = [], []
    for number, stream in enumerate(view.streams):
        keys = _stored_keys(view, number) if by_key else None
        if (
            stream.chosen is None
            and len(view.streams) == 1
            and not formers
            and (keys is None or not len(_repeated(keys)))
        ):
            return None  # the usual case, which needs little memory
        stored = stream.numbers
        arrivals = formers[number].ledger.arrivals(stored) if number in formers else stored
        live.append(_or_own(None if keys is None else keys[stored], arrivals, number))
        if number in formers:
            one = formers[number]
            former.append(_or_own(None if keys is None else one.hashes("key", ""), one.arrivals, number))
    hashes = np.concatenate([*live, *former])
    repeated = _repeated(hashes)
    if not len(repeated):
        return None
    # Keys seldom repeat, so only those that do are looked up. Each gets the place where it first came.
    codes, repeated = np.arange(len(hashes)), np.unique(repeated)
    found = np.searchsorted(repeated, hashes).clip(max=len(repeated) - 1)
    places = np.flatnonzero(repeated[found] == hashes)
    codes[places] = places[firsts_of(found[places])]
    return np.concatenate([view.listed(codes[: view.size]), codes[view.size :]])


def _repeated(hashes: Hashes) -> Hashes:
    """Every hash that has come before, sorted."""
    ordered = np.sort(hashes)
    repeated: Hashes = ordered[1:][ordered[1:] == ordered[:-1]]
    return repeated


def _stored_keys(view: Description, stream: int) -> Hashes | None:
    """A hash of each stored sample's key, or None if the catalog has no keys."""
    if "key" not in view.streams[stream].origin.stored_names:
        return None
    from streamkit.catalog.keys import hash_values

    with suppress(ConfigError):  # it has no catalog
        if "key" in catalog_columns(view)[stream]:
            return np.concatenate([hash_values(rows["key"]) for rows in rows_by_shard(view, stream, ["key"])])
    return None


def _or_own(keys: Hashes | None, arrivals: Ints, stream: int) -> Hashes:
    """The keys' hashes, made distinct by stream. A sample with no key gets its arrival number."""
    own = arrivals.astype(np.uint64)
    hashes: Hashes = (own if keys is None else np.where(keys, keys, own)) + np.uint64(stream << 48)
    return hashes


def _split(line: SplitColumns, lengths: Sequence[float], seed: int, is_all: bool = True) -> Codes:
    """The part of each sample that a dataset began with. `is_all` says that it has had no others."""
    size, is_counted = len(line.classes), all(isinstance(n, int) for n in lengths)
    if not (is_counted and sum(lengths) == size) and not math.isclose(sum(lengths), 1, rel_tol=1e-6):
        counts = (
            f"the dataset's {size:,} samples."
            if is_all
            else (
                f"the {size:,} samples that the dataset began with. It has changed since, and other counts "
                "would move samples between the parts."
            )
        )
        raise ConfigError(
            f"The parts {lengths!r:.100} add up to {sum(lengths):,}. Give fractions that add up to 1, or "
            f"whole counts that add up to {counts}"
        )
    sizes, groups = apportion(size, lengths), line.groups
    if is_all:
        _refuse_empty_part(sizes, lengths)
    if not size:
        return np.zeros(0, np.uint8)
    if line.keys is not None and np.bincount(line.keys).max() > 1:
        keys = (np.cumsum(np.bincount(line.keys) > 0) - 1)[line.keys]
        groups = keys if groups is None else merge_groups_by_key(groups, keys)
        if line.groups is not None and np.bincount(groups).max() > max(
            *sizes, np.bincount(line.groups).max()
        ):
            raise ConfigError(
                "Samples with equal keys stay together, which makes most of the groups one. If such samples "
                "are unrelated, pass by_key=False."
            )
    if is_all and groups is not None and groups.max() + 1 < len(sizes):
        raise ConfigError(
            f"{groups.max() + 1} group(s) cannot fill {len(sizes)} parts, where equal keys are one. Ask for "
            "fewer parts, or group by another column."
        )
    return split(sizes, seed, line.classes, groups)


def _split_over_time(
    view: Description, formers: dict[int, Former], everyone: SplitColumns, lengths: Sequence[float], seed: int
) -> tuple[Codes, dict[int, Codes]]:
    """The parts of the view's rows, and by stream those of its former samples."""
    arrivals = _arrivals(view, formers)
    split_first = partial(_split, lengths=lengths, seed=seed, is_all=False)
    parts = split_over_time(
        everyone, arrivals, lengths, seed, split_first, bool(_count(formers)), len(view.streams)
    )
    ends = np.cumsum([view.size, *(len(former.arrivals) for former in formers.values())])
    rows, *former_parts = np.split(parts, ends[:-1])
    return rows, dict(zip(formers, former_parts, strict=True))


def _arrivals(view: Description, formers: dict[int, Former]) -> Arrivals:
    """When each sample came: the view's rows, and then its former samples."""
    live, former = [], []
    for number, stream in enumerate(view.streams):
        stored = stream.numbers
        ends = np.unique([version.arrived for version in stream.origin.index.history])
        if number in formers:
            one = formers[number]
            numbers = one.ledger.arrivals(stored)
            live.append(Arrivals.of(number, numbers, ends, ~np.isin(numbers, one.ledger.touched)))
            former.append(Arrivals.of(number, one.arrivals, ends))
        else:
            live.append(Arrivals.of(number, stored, ends))
    rows = Arrivals(*map(view.listed, Arrivals.join(live)))
    return Arrivals.join([rows, *former])
