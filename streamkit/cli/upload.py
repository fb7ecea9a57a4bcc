"""`streamkit upload`, and `streamkit merge`, which publishes its parts."""

from typing import Annotated, Any

from typer import Argument, Option

from streamkit.cli.app import (
    ClassNames,
    ColumnKinds,
    Mirrors,
    StorageOptions,
    parse_names,
    parse_options,
    parse_pairs,
)
from streamkit.errors import ConfigError


def upload(
    source: Annotated[str, Argument(help="A folder, an archive or a file of samples, here or at a URL.")],
    dest: Annotated[str, Argument(help="A folder or URL. Each split lands in DEST/<split>.")],
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATTERN", help="A column's files, such as A='{split}_A_{key}.pt'."),
    ] = None,
    rows: Annotated[bool | None, Option(help="Whether array or HDF5 files hold one sample per row.")] = None,
    coco: Annotated[str | None, Option(metavar="FILE", help="The COCO file that lists the images.")] = None,
    table: Annotated[
        str | None, Option(metavar="FILE", help="The CSV, TSV, JSON Lines, Parquet or Arrow file of samples.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of tables and text files that are not Unicode: cp1252.")
    ] = None,
    optional: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Keep the samples that lack this column's file.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="SHARES", help="Divide by key: train=0.7,val=0.15,test=0.15.")
    ] = None,
    shuffle: Annotated[bool, Option(help="Store the samples in a shuffled order.")] = True,
    compression: Annotated[
        str | None, Option(metavar="NAME", help="zstd, snappy, gz, bz2 or br; zstd:7 gives a level.")
    ] = None,
    shard_size: Annotated[
        str | None, Option(metavar="SIZE", help="Such as 64MB. By default it suits the total.")
    ] = None,
    cast: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=TYPE", help="Store a column as float16, an integer type or bytes."),
    ] = None,
    resize: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=SIZE", help="Shrink images to this shorter side: image=256, gt=256:mask."),
    ] = None,
    kind: ColumnKinds = None,
    classes: ClassNames = None,
    append: Annotated[bool, Option("--append", help="Add what the dataset at DEST lacks.")] = False,
    on_conflict: Annotated[
        str,
        Option(metavar="raise|replace|keep|add", help="For --append, where a stored key has other content."),
    ] = "raise",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the dataset at DEST.")] = False,
    mirror: Mirrors = None,
    on_error: Annotated[
        str, Option(metavar="raise|skip", help="skip leaves out bad samples, and lists them at DEST.")
    ] = "raise",
    workers: Annotated[int | None, Option(help="Processes. By default one per core, up to 16.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    part: Annotated[
        str | None, Option(metavar="I/N", help="Do one of N shares; `streamkit merge` publishes them.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what was found, and write nothing.")] = False,
    option: StorageOptions = None,
) -> None:
    """Turn files into a dataset. Run it again to go on after any interruption."""
    from streamkit.write.convert import convert

    if append and overwrite:
        raise ConfigError("--append and --overwrite exclude each other. Keep one.")
    checked_later: dict[str, Any] = {"on_error": on_error, "on_conflict": on_conflict}
    convert(
        source,
        dest,
        columns=parse_pairs("--column", column, "image='images/{key}.png'"),
        rows=rows,
        coco=coco,
        table=table,
        encoding=encoding,
        optional=optional or (),
        split=split,
        shuffle=shuffle,
        compression=compression,
        shard_size=shard_size,
        cast=parse_pairs("--cast", cast, "image=uint8"),
        resize=parse_pairs("--resize", resize, "image=256"),
        kinds=parse_pairs("--kind", kind, "gt=mask"),
        classes=parse_names(classes),
        mode="append" if append else "overwrite" if overwrite else "create",
        mirrors=mirror or (),
        workers=workers,
        scheduler=scheduler,
        part=part,
        dry_run=dry_run,
        storage_options=parse_options(option),
        **checked_later,
    )


def merge(
    dest: Annotated[str, Argument(help="The DEST of `upload --part`, or a folder of datasets.")],
    mirror: Mirrors = None,
    option: StorageOptions = None,
) -> None:
    """Make one dataset of several. They are the parts of an upload, or the datasets in a folder."""
    from streamkit.write.merge import merge_and_report

    merge_and_report(dest, mirror or (), parse_options(option))
