"""The commands that change a dataset, and list its versions."""

from typing import Annotated

from typer import Argument, Option

from streamkit.cli.app import (
    ClassNames,
    ColumnKinds,
    Dataset,
    StorageOptions,
    parse_names,
    parse_options,
    parse_pairs,
)

Table = Annotated[
    str, Argument(help="A CSV, TSV, JSON Lines, Parquet or Arrow file with a row for each key.")
]
KeyColumn = Annotated[str, Option(metavar="COLUMN", help="The column that names the samples.")]


def add_columns(
    url: Dataset,
    table: Table,
    on: KeyColumn = "key",
    replace: Annotated[bool, Option("--replace", help="Replace columns that the dataset has.")] = False,
    kind: ColumnKinds = None,
    classes: ClassNames = None,
    workers: Annotated[int | None, Option(help="Processes. By default one per core, up to 16.")] = None,
    option: StorageOptions = None,
) -> None:
    """Add a table's columns to a dataset. No shard is rewritten."""
    from streamkit.write.add_columns import add_columns

    add_columns(
        url,
        table,
        on=on,
        replace=replace,
        kinds=parse_pairs("--kind", kind, "gt=mask"),
        classes=parse_names(classes),
        workers=workers,
        storage_options=parse_options(option),
    )


def update(url: Dataset, table: Table, on: KeyColumn = "key", option: StorageOptions = None) -> None:
    """Correct the values that a table gives. An empty cell leaves its value as it is."""
    from streamkit.write.update import update

    update(url, table, on=on, storage_options=parse_options(option))


def delete(
    url: Dataset,
    keys: Annotated[list[str], Argument(metavar="KEY...", help="The keys of the samples.")],
    on: KeyColumn = "key",
    option: StorageOptions = None,
) -> None:
    """Remove samples. Earlier versions keep their bytes, until `streamkit prune`."""
    from streamkit.write.update import delete

    delete(url, keys, on=on, storage_options=parse_options(option))


def history(url: Dataset, option: StorageOptions = None) -> None:
    """List a dataset's versions. Each has what it changed, and the bytes that it keeps alive."""
    from streamkit.tools.history import history

    history(url, parse_options(option))


def prune(
    url: Dataset,
    keep: Annotated[int, Option(metavar="N", help="How many of the newest versions stay.")] = 1,
    option: StorageOptions = None,
) -> None:
    """Erase earlier versions for good. With them go the bytes of deleted samples."""
    from streamkit.write.prune import prune

    prune(url, keep, storage_options=parse_options(option))
