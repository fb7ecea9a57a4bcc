"""A dataset's versions: what each changed, and what it keeps alive."""

from streamkit.mds.stored import datasets_at, earlier_versions
from streamkit.progress import say
from streamkit.stores import Location, Options, open_store
from streamkit.units import format_size


def history(url: Location, options: Options) -> None:
    """Print a line for each version. A file counts for the newest version that uses it."""
    for store, newest in datasets_at(open_store(url, options)).values():
        indexes = earlier_versions(store, newest) | {newest.version: newest}
        counted, lines = set[str](), []
        for number, version in reversed(list(enumerate(newest.history, 1))):
            files = {file.name: file.size for file in indexes[number].files} if number in indexes else {}
            alive = sum(size for name, size in files.items() if name not in counted)
            kept = format_size(alive) if files else "pruned"
            counted.update(files)
            lines.append(f"  {number:>7}  {version.samples:>11,}  {kept:>11}  {version.change}")
        say(store.url, "  version      samples  keeps alive  change", *reversed(lines))
