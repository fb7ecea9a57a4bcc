"""The commands that work on a finished dataset. Each passes its flags to a module of `streamkit.tools`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from streamkit.cli.app import (
    Dataset,
    StorageOptions,
    parse_options,
    parse_pairs,
)


def info(
    url: Dataset,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    option: StorageOptions = None,
) -> None:
    """Show a dataset's splits, size and columns. Its catalog adds class counts and ranges."""
    from streamkit.tools.info import info

    info(url, as_json, parse_options(option))


def preview(
    url: Dataset,
    count: Annotated[int, Option(min=1, max=256, help="Samples to show from each split.")] = 8,
    png: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw their images, with any boxes, into this file.")
    ] = None,
    option: StorageOptions = None,
) -> None:
    """Show a dataset's first samples."""
    from streamkit.tools.preview import preview

    preview(url, count, png, parse_options(option))


def verify(url: Dataset, option: StorageOptions = None) -> None:
    """Check every shard, and the catalog against them. Exits with 1, and names what is bad or lost."""
    from streamkit.tools.verify import verify

    if not verify(url, parse_options(option)):
        raise Exit(1)


def mirror(
    source: Dataset,
    dest: Annotated[str, Argument(help="The folder or URL of the copy.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another dataset at DEST.")] = False,
    option: StorageOptions = None,
) -> None:
    """Copy a dataset, checking every shard. Run it again to go on, or to repair the copy."""
    from streamkit.tools.mirror import mirror

    mirror(source, dest, overwrite, parse_options(option))


def catalog(
    url: Dataset,
    rebuild: Annotated[bool, Option("--rebuild", help="Build it again, even if it looks sound.")] = False,
    local: Annotated[
        Path | None, Option(metavar="FOLDER", help="The cache that keeps it, if the store is read-only.")
    ] = None,
    option: StorageOptions = None,
) -> None:
    """Say where a dataset's catalog is. If it has none, build one in one pass over the shards."""
    from streamkit.tools.catalog import catalog

    catalog(url, rebuild, local, parse_options(option))


def plan(
    url: Annotated[list[str], Argument(metavar="URL...", help="A dataset, or the streams of a mix.")],
    weight: Annotated[list[float] | None, Option(help="Each stream's proportion, in turn.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="COLUMN=VALUE", help="Plan for the samples that have this value.")
    ] = None,
    fraction: Annotated[float, Option(help="Plan for this part of a random split.")] = 1,
    shuffle: Annotated[bool, Option(help="Evaluation reads in stored order.")] = True,
    batch_size: Annotated[int, Option(help="Per rank.")] = 32,
    ranks: Annotated[int, Option(help="Training processes, over all nodes.")] = 1,
    nodes: Annotated[int, Option(help="Machines, each with a cache of its own.")] = 1,
    workers: Annotated[int, Option(help="Per rank.")] = 0,
    cache_limit: Annotated[str | None, Option(metavar="SIZE", help="Per node.")] = None,
    memory_limit: Annotated[str | None, Option(metavar="SIZE", help="Per rank.")] = None,
    shuffle_window: Annotated[int, Option(help="Shards mixed at a time.")] = 32,
    samples: Annotated[
        str | None, Option(metavar="COUNT", help="Plan for this many samples like the ones at the URL.")
    ] = None,
    steps_per_second: Annotated[float, Option(help="The model's pace, which sets the bandwidth needed.")] = 1,
    link: Annotated[
        str | None,
        Option(metavar="RATE", help="A node's link, as in 500MB or 10Gbit, or 'measure' to try it."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with sizes in bytes.")] = False,
    option: StorageOptions = None,
) -> None:
    """Work out what training will need. It shows the RAM, disk, download and bandwidth."""
    from streamkit.tools.plan import plan

    plan(
        url,
        weights=weight or [],
        where=parse_pairs("--where", where, "label=3") or {},
        fraction=fraction,
        shuffle=shuffle,
        batch_size=batch_size,
        ranks=ranks,
        nodes=nodes,
        workers=workers,
        cache_limit=cache_limit,
        memory_limit=memory_limit,
        shuffle_window=shuffle_window,
        samples=samples,
        steps_per_second=steps_per_second,
        link=link,
        as_json=as_json,
        options=parse_options(option),
    )


def demo() -> None:
    """Try it all, with no account. It makes image pairs, uploads them, and trains through a small cache."""
    from streamkit.tools.demo import run

    run()
