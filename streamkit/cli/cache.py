"""`streamkit cache`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from streamkit.units import format_size

app = typer.Typer(help="List or clear the cached shards.", rich_markup_mode=None)

Local = Annotated[
    Path | None, typer.Argument(help="The folder given as `local`. By default, this user's cache.")
]


@app.callback(invoke_without_command=True)
def _default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_()


@app.command("list")
def list_(local: Local = None) -> None:
    """Show what the cache holds of each dataset."""
    from streamkit.cache.folder import CacheFolder

    cache, sizes = CacheFolder(local), defaultdict(list)
    with cache.translate_os_errors():
        for source, size in cache.contents():
            sizes[source].append(size)
    print(f"{cache.path}: {format_size(sum(map(sum, sizes.values())))}")
    for source, own in sorted(sizes.items()):
        print(f"  {format_size(sum(own)):>8} in {len(own):,} shard(s) of {source}")


@app.command()
def clear(local: Local = None) -> None:
    """Delete the cached shards, and nothing else. Running jobs fetch what they need again."""
    from streamkit.cache.folder import CacheFolder

    cache = CacheFolder(local)
    with cache.translate_os_errors():
        print(f"Freed {format_size(cache.clear())} in {cache.path}")
