"""Which samples a dataset or a view of it has, and how they are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from streamkit.cache.folder import CacheFolder
from streamkit.cache.provider import Origin
from streamkit.cache.reader import ShardReader
from streamkit.cache.sizing import check_room
from streamkit.errors import ConfigError
from streamkit.mds.classes import Classes, joined
from streamkit.mds.hashes import OWN_HASH, digest
from streamkit.mds.kinds import parse_kinds
from streamkit.mds.meaning import Meaning, check_renumbering, meaning_of
from streamkit.order.hashing import Ints
from streamkit.order.sequence import Order, Part
from streamkit.order.strata import chunks_of
from streamkit.order.weights import SampleWeights
from streamkit.read.dataset.options import DatasetOptions
from streamkit.read.dataset.shares import Weight, samples_per_epoch
from streamkit.read.loader.world import Placement, World, launched_placement, live_placement
from streamkit.read.stages.packs import Packing, PackReader
from streamkit.read.stages.pipeline import SampleProcessor
from streamkit.read.stages.spec import STREAM, SampleSpec
from streamkit.read.stages.transform import compile_recipes
from streamkit.stores import Location


@dataclass(frozen=True, eq=False)
class OpenStream:
    """One stored dataset in a mix, and the samples that are chosen from it."""

    origin: Origin
    weight: Weight
    name: str | None = None
    #: For a stream that was given as a view: that view's columns, images and transform.
    options: DatasetOptions = field(default_factory=DatasetOptions)
    chosen: Ints | None = None  # the samples' numbers, ascending; None for all
    sample_weights: SampleWeights | None = None  # one for each of them
    #: Which of the corrected and deleted samples it would have as they arrived, by their arrivals. None for
    #: all; a text names the call that cannot tell.
    former: Ints | str | None = None
    #: If its samples are rows of packed documents.
    packing: Packing | None = None

    @cached_property
    def part(self) -> Part:
        """The stream as the order sees it, but for the samples that it gives to an epoch."""
        if self.packing:
            # Chosen rows must keep their documents, or those of the other rows would come into them.
            return Part(self.packing.rows, 0, self.chosen, is_packed=self.chosen is None)
        sizes = np.array([info.samples for info in self.origin.index.shards], np.int64)
        return Part(sizes, 0, self.chosen, self.sample_weights)

    @property
    def numbers(self) -> Ints:
        """The numbers of the samples that it has, ascending."""
        return np.arange(self.part.size) if self.chosen is None else self.chosen

    @cached_property
    def identity(self) -> dict[str, Any]:
        """How a state knows the stream. Its `label` outlasts a change of samples; weighted ones have none."""
        start = OpenStream(self.origin, self.weight).fingerprint(1)
        label = None if self.sample_weights else self.name or start
        samples = self.fingerprint(len(self.part.sizes))
        return {"start": start, "label": label, "samples": samples, "version": self.origin.index.version}

    def fingerprint(self, shards: int) -> str:
        """A hash of the samples and weights that it has in its first so many shards."""
        return _fingerprint(self.stored_fingerprint(shards), [self.part.first(shards)])

    def stored_fingerprint(self, shards: int) -> str:
        """A hash of what its first so many shards store, and of how that is packed."""
        index, packing = self.origin.index, self.packing
        index = index if shards == len(index.shards) else replace(index, shards=index.shards[:shards])
        if packing is None:
            return index.fingerprint
        documents = Part(np.array([index.samples]), 0, packing.documents).first(1)
        return _fingerprint(
            f"{index.fingerprint} {packing.column} {packing.length} {packing.cut}", [documents]
        )

    def narrowed(self, rows: Ints, former: Ints | str | None) -> OpenStream:
        """The stream with only these of its samples."""
        chosen = rows if self.chosen is None else self.chosen[rows]
        weights = self.sample_weights and self.sample_weights.take(rows)
        return replace(self, chosen=chosen, sample_weights=weights, former=former)


def _fingerprint(text: str, parts: Sequence[Part]) -> str:
    """A hash of `text`, and of the streams' chosen samples and weights."""
    arrays: list[tuple[Any, str]] = [(part.chosen, "<i8") for part in parts]
    for values, classes in (part.weights for part in parts if part.weights):
        arrays += [(values, "<f8"), (classes, "<u4")]
    present = [(array, dtype) for array, dtype in arrays if array is not None]
    chosen = (
        array[rows].astype(dtype).tobytes() for array, dtype in present for rows in chunks_of(len(array))
    )
    return digest(OWN_HASH, chain([text.encode()], chosen))


def stored_columns(options: DatasetOptions) -> list[Any] | None:
    """The stored columns to read. None is all, which a mistaken value also gets until it is refused."""
    if not isinstance(options.columns, list | tuple):
        return None
    return [name for name in options.columns if name != STREAM] or ["key"]


def with_columns(streams: Sequence[OpenStream], options: DatasetOptions) -> list[OpenStream]:
    """Streams whose shards have the columns that are read. Parquet's have no others."""
    wanted = [stored_columns(stream.options._replace(**options.given)) for stream in streams]
    return [
        stream if stream.packing else replace(stream, origin=stream.origin.with_columns(columns))
        for stream, columns in zip(streams, wanted, strict=True)
    ]


def processor_for(
    streams: Sequence[OpenStream], options: DatasetOptions, local: Location | None
) -> SampleProcessor:
    """What reads the streams' samples. A stream's own transform runs before the dataset's."""
    is_named, specs, chains = any(stream.name for stream in streams), [], []
    shared = compile_recipes(options.transform) if options.compile_transform else options.transform
    classes: Classes = []
    for stream in streams:
        own, index = stream.options, stream.packing.index if stream.packing else stream.origin.index.joined
        if is_named and (index.schema.root.container != "dict" or STREAM in index.schema.names):
            raise ConfigError(
                f"The samples of {stream.origin.url} cannot carry their stream's name: they are not dicts, "
                f"or have a column {STREAM!r} already. Leave out every Stream's `name`."
            )
        read = own._replace(**options.given)
        constants: dict[Any, Any] = {STREAM: stream.name} if is_named else {}
        # A mix's `kinds` may name a column that only some of its streams have.
        given = parse_kinds(own.kinds) | parse_kinds(options.kinds)
        stored = {name for other in streams for name in other.origin.stored_names}
        meaning = meaning_of(
            index, {c: k for c, k in given.items() if c in index.schema.names or c not in stored}
        )
        classes, renumbering = joined(classes, meaning.classes)
        if renumbering:
            check_renumbering(meaning, index.shapes or {}, len(meaning.classes), stream.origin.url)
        form = read.columns, options.as_tuple, read.decode_images
        specs.append(SampleSpec(index, *form, constants, Meaning(meaning.kinds, classes), renumbering))
        chains.append([compile_recipes(own.transform) if own.compile_transform else own.transform, shared])
    cache = CacheFolder(local, options.cache_limit)
    origins = [stream.origin for stream in streams]
    packings = [stream.packing for stream in streams if stream.packing]
    if packings:
        if len(packings) < len(streams) or len({packing.index.schema for packing in packings}) > 1:
            raise ConfigError(
                "Packed streams mix only with others that have the same length and columns. Pack each of "
                "them, and choose its columns with `columns` first."
            )
        return SampleProcessor(
            PackReader(origins, packings, cache), specs, chains, options.on_error == "skip"
        )
    # Only the files that hold the chosen columns are read.
    layers = [
        origin.index.layers_for(spec.decoder.root) or origin.index.layers[:1]
        for origin, spec in zip(origins, specs, strict=True)
    ]
    shards = ShardReader(origins, layers, cache)
    return SampleProcessor(shards, specs, chains, options.on_error == "skip")


@dataclass(frozen=True, eq=False)
class Description:
    """All that a dataset is. Loaders and tools read it as `dataset.data_description`.

    Its *rows* number its own samples, as `dataset[i]` does. A sample's *number* counts all that are stored.
    """

    streams: Sequence[OpenStream]
    options: DatasetOptions
    local: Location | None
    processor: SampleProcessor
    #: For a subset that is not in stored order: each row's place in that order.
    listing: Ints | None = None
    #: Whether the samples' weights also decide how much each stream gives.
    weighs_streams: bool = False
    #: The calls that made this view, as a state names them.
    calls: tuple[str, ...] = ()
    #: For a part of a split: the `epoch_size` that it does not inherit.
    whole_epoch_size: int | str | None = None
    _parent_placement: Placement | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return {**vars(self), "_parent_placement": live_placement() if get_spawning_popen() else None}

    @cached_property
    def first_rows(self) -> Ints:
        """In stored order, where each stream's rows begin, and where the last end."""
        return np.cumsum([0, *(stream.part.size for stream in self.streams)])

    @cached_property
    def _first_numbers(self) -> Ints:
        return np.cumsum([0, *(stream.part.sizes.sum() for stream in self.streams)])

    @property
    def size(self) -> int:
        return int(self.first_rows[-1])

    @property
    def has_stream_weights(self) -> bool:
        return any(stream.weight != Weight() for stream in self.streams)

    @property
    def is_packed(self) -> bool:
        """Whether its samples are rows of packed documents. A mix has such streams only, or none."""
        return self.streams[0].packing is not None

    def listed(self, stored: Any) -> Any:
        """An array or a table with an item for each sample, from stored order to that of the rows."""
        return stored if self.listing is None else stored.take(self.listing)

    def number_of(self, row: int) -> int:
        """The stored sample that a row is."""
        place = row if self.listing is None else self.listing[row]
        stream = int(np.searchsorted(self.first_rows, place, "right")) - 1
        place, chosen = place - self.first_rows[stream], self.streams[stream].chosen
        return int(self._first_numbers[stream] + (place if chosen is None else chosen[place]))

    def by_number(self, values: np.ndarray) -> np.ndarray:
        """From a value for each row, one for each stored sample. Those that it lacks get the first row's."""
        values = values if self.listing is None else values[np.argsort(self.listing)]
        if all(stream.chosen is None for stream in self.streams):
            return values
        stored = np.full(self._first_numbers[-1], values[0])
        for stream, first, own in zip(
            self.streams, self._first_numbers, np.split(values, self.first_rows[1:-1]), strict=False
        ):
            stored[first:][slice(len(own)) if stream.chosen is None else stream.chosen] = own
        return stored

    def refuse_if_packed(self) -> None:
        if self.is_packed:
            raise ConfigError(
                "A packed dataset has no catalog, and no views but `subset`: a row holds other documents "
                "in each epoch. Filter and split the documents, and then pack each part."
            )

    def rows_of(self, numbers: Ints) -> Ints:
        """The reverse of `number_of`."""
        streams = np.searchsorted(self._first_numbers, numbers, "right") - 1
        places = numbers - self._first_numbers[streams]
        for stream in set(streams.tolist()):
            chosen = self.streams[stream].chosen
            if chosen is not None:
                places[streams == stream] = np.searchsorted(chosen, places[streams == stream])
        places += self.first_rows[streams]
        return places if self.listing is None else np.argsort(self.listing)[places]

    @cached_property
    def order(self) -> Order:
        """The order under the dataset's own settings. Weights repeat samples, so they shuffle by default."""
        parts = self._with_counts([stream.part for stream in self.streams])
        order = Order(parts, **{"shuffle": any(part.weights for part in parts)} | self.options.order_settings)
        check_room(self.processor.shards, order)
        return order

    def _with_counts(self, parts: Sequence[Part]) -> list[Part]:
        """Each stream's part, with the samples that it gives to an epoch."""
        shares = [stream.weight for stream in self.streams]
        totals = [part.weights.total if part.weights else part.size for part in parts]
        sizes = [part.size for part in parts]
        if self.weighs_streams:
            shares = list(map(Weight, totals))
        else:  # a stream whose samples all weigh nothing has none to give
            sizes = [size if total else 0 for size, total in zip(sizes, totals, strict=True)]
        counts = samples_per_epoch(shares, sizes, self.options.epoch_size)
        return [part._replace(per_epoch=count) for part, count in zip(parts, counts, strict=True)]

    def order_with(self, settings: Mapping[str, Any]) -> Order:
        """The order with some of its settings replaced."""
        order = Order(self.order.parts, **{**self.order.settings, **settings})
        if order.settings == self.order.settings:
            return self.order
        check_room(self.processor.shards, order)
        return order

    @cached_property
    def identity(self) -> dict[str, str]:
        """For a state: "dataset" decides whether it fits, and the others say why not."""
        return self._identity(self.order.parts)

    def before_appends(self, shards: Sequence[int]) -> tuple[dict[str, str], list[Part]]:
        """Its `identity` and its order's parts, when the streams had only so many shards."""
        parts = self._with_counts(
            [stream.part.first(n) for stream, n in zip(self.streams, shards, strict=True)]
        )
        return self._identity(parts), parts

    def _identity(self, parts: Sequence[Part]) -> dict[str, str]:
        stored = (
            stream.stored_fingerprint(len(part.sizes))
            for stream, part in zip(self.streams, parts, strict=True)
        )
        indexes, counts = ",".join(stored), [part.per_epoch for part in parts]
        return {
            "dataset": _fingerprint(f"{indexes} {','.join(map(str, counts))}", parts),
            "data": _fingerprint(indexes, []),
            "view": f"{'.'.join(self.calls)}, with {sum(counts):,} samples an epoch" if self.calls else "",
        }

    def as_saved(self, fingerprint: str) -> Description:
        """Itself; or with the whole's `epoch_size`, for a state from when a split's parts inherited that."""
        if self.whole_epoch_size and not self.options.epoch_size:
            earlier = self.with_epoch_size(self.whole_epoch_size)
            if earlier.identity["dataset"] == fingerprint:
                return earlier
        return self

    def placement(self) -> Placement:
        """This process's rank: as the user gave it, or else as a trainer or a launcher says."""
        if self.options.world:
            return Placement(self.options.world, self.options.world)
        return live_placement() or self._parent_placement or launched_placement()

    def world(self) -> World:
        """This process among all."""
        return self.placement().world

    def share(self) -> World:
        """This process among those that read different samples."""
        return self.placement().share(self.options.replication or 1)

    def with_options(self, options: DatasetOptions) -> Description:
        streams = with_columns(self.streams, options)
        processor = processor_for(streams, options, self.local)
        return replace(self, streams=streams, options=options, processor=processor)

    def with_epoch_size(self, epoch_size: int | str | None) -> Description:
        return replace(self, options=self.options._replace(epoch_size=epoch_size))

    def narrowed(self, rows: Ints, call: str, former: Sequence[Ints | str | None]) -> Description:
        """The view with these rows alone, in this order. `former` has `OpenStream.former` for each stream."""
        places, listing = rows if self.listing is None else self.listing[rows], None
        if (places[1:] < places[:-1]).any():
            by_place = np.argsort(places, kind="stable")
            places, listing = places[by_place], np.argsort(by_place)
        by_stream = np.split(places, np.searchsorted(places, self.first_rows[1:-1]))
        streams = [
            stream.narrowed(own - first if first else own, before)
            for stream, own, first, before in zip(
                self.streams, by_stream, self.first_rows, former, strict=False
            )
        ]
        return self._view(call, streams=streams, listing=listing)

    def reweighted(self, weights: SampleWeights, epoch_size: int | str | None, call: str) -> Description:
        """The view with a new weight for each row."""
        self.refuse_if_packed()
        weights = weights if self.listing is None else weights.take(np.argsort(self.listing))
        rows = map(slice, self.first_rows, self.first_rows[1:])
        streams = [replace(stream, sample_weights=weights.take(next(rows))) for stream in self.streams]
        sized = self if epoch_size is None else self.with_epoch_size(epoch_size)
        return sized._view(call, streams=streams, weighs_streams=not self.has_stream_weights)

    def _view(self, call: str, **changes: Any) -> Description:
        view = replace(self, calls=(*self.calls, call), **changes)
        if all(stream.sample_weights and not stream.sample_weights.values.any() for stream in view.streams):
            raise ConfigError(
                f"After {'.'.join(view.calls)}, all the weights are zero. Give some sample a weight above 0."
            )
        return view

    @cached_property
    def each_once(self) -> Description:
        """The same samples, with no weights and no `epoch_size`."""
        streams = [replace(stream, weight=Weight(), sample_weights=None) for stream in self.streams]
        return replace(self.with_epoch_size(None), streams=streams, weighs_streams=False)
