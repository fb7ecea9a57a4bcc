"""`convert`: any source to a dataset, in parallel, and resumable."""

import codecs
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, get_args

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.compression import check_compression
from streamkit.mds.meaning import Meaning
from streamkit.sources.detect import detect
from streamkit.sources.files.open_files import close_open_files
from streamkit.sources.objects.sequences import generators_kept
from streamkit.sources.request import SourceRequest
from streamkit.stores import Location, Options, open_store
from streamkit.units import whole_number
from streamkit.write.commit.transaction import Mode, OnConflict, check_mode
from streamkit.write.encode.casts import CAST_TYPES
from streamkit.write.encode.resize import parse_resize
from streamkit.write.encode.transform import Transform
from streamkit.write.plan.splits import parse_shares
from streamkit.write.plan.workforce import Workforce, default_workers
from streamkit.write.upload import Conversion, Upload
from streamkit.write.writer import as_list, check_size_limit

_SAMPLE_REMEDY = "Mend it and run again, which keeps any finished shards, or add `--on-error skip`."


def convert(
    source: Any,
    dest: Location,
    *,
    transform: Callable[[Any], Any] | None = None,
    batch_size: int | None = None,
    columns: Mapping[str, str] | None = None,
    rows: bool | None = None,
    coco: Location | None = None,
    table: Location | None = None,
    encoding: str | None = None,
    optional: Collection[str] = (),
    split: str | Mapping[str, float] | None = None,
    shuffle: bool = True,
    compression: str | None = None,
    shard_size: int | str | None = None,
    cast: Mapping[str, str] | None = None,
    resize: Mapping[str, int | str] | None = None,
    kinds: Mapping[Any, str] | None = None,
    classes: Sequence[str] | Mapping[int, str] | None = None,
    mode: Mode = "create",
    on_conflict: OnConflict = "raise",
    mirrors: Location | Sequence[Location] = (),
    on_error: Literal["raise", "skip"] = "raise",
    workers: int | None = None,
    scheduler: str | None = None,
    part: str | None = None,
    dry_run: bool = False,
    storage_options: Options | None = None,
    progress: bool = True,
) -> Conversion:
    """Write `source` as a dataset at `dest`. Calling it again goes on from where it stopped.

    Args:
        source: A folder, file, glob or URL; anything with `len()` and `[i]`; a Hugging Face `Dataset` or
            `DatasetDict`; or any other iterable, which is read once into a scratch file.
        dest: A folder or URL. Each split lands in `dest/<split>`.
        transform: Makes the sample that is stored from each of the source's items, rows or samples.
        batch_size: With this, `transform` gets a dict of lists of so many, and returns one of any length.
        columns: A pattern for each column's files, such as `{"A": "{split}_A_{key}.pt"}`.
        rows: Whether array or HDF5 files hold one sample per row.
        coco, table: The COCO file, or the CSV, TSV, JSON Lines, Parquet or Arrow file, that lists the
            samples.
        encoding: Of tables and text files that are not in UTF-8, UTF-16 or UTF-32, such as `cp1252`.
        optional: Columns whose file a sample may lack. It then holds None there.
        split: Shares such as `{"train": 0.8, "val": 0.2}`. A sample's key decides where it goes.
        shuffle: Whether to store the samples in a shuffled order, which is the same every time.
        compression: `zstd`, `snappy`, `gz`, `bz2` or `br`, with an optional level (`zstd:7`).
        shard_size: The most bytes in a shard before compression. By default it suits the total.
        cast: By column: `float16`, any integer type, or `bytes` to leave its files unparsed.
        resize: By column: the shorter side, in pixels, that larger images are shrunk to. The masks, boxes and
            arrays that lie on a photo go with it.
        kinds: By column: `photo`, `mask`, `label` or `boxes:xyxy`, where the source or the guess is wrong.
        classes: The names of the labels' numbers; or, for a source that has names, their order.
        mode: `create` refuses a different dataset at `dest`; `append` adds what it lacks; `overwrite`
            replaces it.
        on_conflict: For an append, where a key is stored with other content: `raise`, `replace` the stored
            sample, `keep` it, or `add` the new one beside it. A deleted key comes back only with `add`.
        mirrors: More places that receive the same dataset.
        on_error: `skip` leaves out samples that cannot be read, and lists them beside the dataset.
        workers: Processes. By default one per core, up to 16.
        scheduler: The address of a Dask scheduler, whose workers then do the work.
        part: `"I/N"` does one of N shares of the work; `merge_index(dest)` publishes them all.
        dry_run: Say what was found, and write nothing.
        storage_options: Passed to the stores.
        progress: Whether to print what was found, and a progress bar.

    Returns:
        A `Conversion`, with the number of samples in each split and those that were skipped.

    Example:
        A folder with a subfolder of photos for each class, divided into two splits:

        >>> sk.convert("photos", "gs://bucket/photos", split={"train": 0.9, "val": 0.1})

        Any sequence, with a function that makes a sample from each item:

        >>> sk.convert(range(1000), "squares", transform=lambda n: {"n": n, "square": n * n})
    """
    if cast is not None and not isinstance(cast, Mapping):
        raise ConfigError(f"cast={cast!r} is not understood. Give a dict, as in {{'x': 'float16'}}.")
    cast = {str(column): kind for column, kind in (cast or {}).items()}  # a tuple's columns are numbers
    shares, share = parse_shares(split), _parse_part(part)
    wrong = [kind for kind in cast.values() if kind not in CAST_TYPES]
    if wrong:
        raise ConfigError(f"Cannot cast to {wrong[0]!r}. Choose from {', '.join(CAST_TYPES)}.")
    if on_error not in ("raise", "skip"):
        raise ConfigError(f"on_error={on_error!r} is not known. Use 'raise' or 'skip'.")
    check_mode(mode)
    if on_conflict not in get_args(OnConflict) or (on_conflict != "raise" and mode != "append"):
        raise ConfigError(
            f"on_conflict={on_conflict!r} is not allowed. An append takes 'raise', 'replace', 'keep' or "
            "'add'."
        )
    if not callable(transform) and (transform is not None or batch_size is not None):
        raise ConfigError(
            "`transform` must be a function that makes a sample from an item, or rows from a batch."
        )
    workers = default_workers() if workers is None else whole_number(workers, "workers")
    options = {
        "split": shares,
        "shuffle": bool(shuffle),
        "compression": check_compression(compression),
        "shard_size": None if shard_size is None else check_size_limit(shard_size, "shard_size"),
        "cast": cast,
    }
    rules = parse_resize(resize)
    if rules:  # only then, since the options are part of an upload's identity
        options["resize"] = {column: str(rule) for column, rule in rules.items()}
    if batch_size is not None:
        options["batch_size"] = batch_size = whole_number(batch_size, "batch_size", 1)
    if encoding is not None:
        options["encoding"] = _known_encoding(encoding)
    _check_layout(columns, {"coco": coco, "table": table})
    options |= Meaning.parse(kinds, classes).notes
    roots = [open_store(place, storage_options) for place in (dest, *as_list(mirrors))]
    raw = [column for column, kind in cast.items() if kind == "bytes"]
    request = SourceRequest(
        source,
        None if batch_size else transform,
        columns,
        rows,
        coco,
        table,
        _column_names(optional),
        raw,
        shares or (),
        storage_options,
        roots,
        progress,
        dry_run,
        on_error == "skip",
        encoding,
        mode == "append",
        batch_size is not None,
    )
    with request.resources as resources:
        resources.callback(close_open_files)
        try:
            found = detect(request)
            is_applied = found.applies_transform and request.transform is not None
            own = None if is_applied or transform is None else Transform(transform, batch_size)
            upload = Upload(found, own, roots, mode, request.skip, Workforce(workers, scheduler, progress))
            del request  # with the layout, which is as large as the listing
            resources.enter_context(generators_kept())
            upload.prepare(options, on_conflict)
            upload.report(dry_run, share)
            if not dry_run:
                upload.write(share, in_parts=part is not None)
        except SampleError as error:
            if on_error == "skip":
                raise
            raise SampleError(f"{error} {_SAMPLE_REMEDY}") from error.__cause__
    if part is not None and not dry_run:
        for each in upload.splits.values():
            each.check_plan_on_file()
        upload.say(f"Part {part} is done. When all are, run `streamkit merge {roots[0].url}`.")
    elif not dry_run:
        upload.publish()
    return upload.result()


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError):
        raise ConfigError(f"encoding={name!r:.100} is not known. Give one such as 'cp1252'.") from None
    return codecs.lookup(name).name


def _check_layout(columns: Any, documents: Mapping[str, Any]) -> None:
    patterns = {} if columns is None else columns
    if not isinstance(patterns, Mapping) or not all(
        text and isinstance(text, str) for pair in patterns.items() for text in pair
    ):
        raise ConfigError(
            f"columns={columns!r:.100} is not understood. Give a dict of patterns by column, as in "
            "{'image': 'images/{key}.png'}."
        )
    for name, place in documents.items():
        if not isinstance(place, str | os.PathLike | None):
            raise ConfigError(f"{name}={place!r:.100} is not understood. Give the file's path or URL.")


def _column_names(optional: Any) -> list[str]:
    names = [optional] if isinstance(optional, str) else optional or ()
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"optional={optional!r:.100} is not understood. Give a list of columns' names.")
    return list(names)


def _parse_part(part: str | None) -> tuple[int, int]:
    """The number, from 0, and the count of the parts in "I/N"."""
    if part is None:
        return 0, 1
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", str(part))
    if not match or int(match[1]) > int(match[2]):
        raise ConfigError(f"part={part!r} is not understood. Give I/N, such as 3/8.")
    return int(match[1]) % int(match[2]), int(match[2])  # job arrays count from 0 or from 1
