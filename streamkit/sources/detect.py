"""The kinds of source, and the choice among them."""

import importlib
import logging
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from streamkit import sources
from streamkit.errors import ConfigError
from streamkit.sources.base import Source
from streamkit.sources.files.names import printable
from streamkit.sources.request import SourceRequest

log = logging.getLogger("streamkit")

Opener = Callable[[SourceRequest], Source | None]
#: The turns in which kinds are tried: by a format of their own, by a file that lists samples, and the rest.
BY_FORMAT, BY_ANNOTATIONS, LAST = range(3)


class SourceKind(NamedTuple):
    """One registration."""

    open: Opener
    option: str
    turn: int


_kinds: list[SourceKind] = []


def register(option: str = "", turn: int = BY_FORMAT) -> Callable[[Opener], Opener]:
    """Add a kind of source. Every file in this package is imported, so a new one needs no other edit.

    The function gives None for data that is not of its kind.

    Args:
        option: The argument of `convert` that asks for this kind alone, or "items" for Python objects.
        turn: When it is tried. If two kinds accept the data in the same turn, the user has to choose.

    Example:
        class LineSource(Source):
            def __init__(self, lines):
                self.lines = lines

            def __len__(self):
                return len(self.lines)

            def __getitem__(self, index):
                return {"text": self.lines[index]}

        @register()
        def open_lines(request):
            texts = [request.read(file).decode() for file in request.files("lines")]
            return LineSource([line for text in texts for line in text.splitlines()]) if texts else None
    """

    def add(opener: Opener) -> Opener:
        _kinds.append(SourceKind(opener, option, turn))
        return opener

    return add


def open_source(request: SourceRequest) -> Source:
    """The source of the kind that the user asked for, or else of the first that accepts the data."""
    for module in pkgutil.walk_packages(sources.__path__, f"{sources.__name__}."):
        if "arrow" not in module.name:
            importlib.import_module(module.name)
    for turn in (BY_FORMAT, BY_ANNOTATIONS, LAST):
        kinds = [kind for kind in _kinds if kind.turn == turn and request.option in ("", kind.option)]
        found = {kind: source for kind in kinds if (source := kind.open(request)) is not None}
        if len(found) > 1:
            readings = " and ".join(source.description for source in found.values())
            flags = " or ".join(f"--{kind.option}" for kind in found if kind.option)
            advice = f"Choose with {flags}." if flags else "Upload them apart."
            raise ConfigError(f"{request.listing.url} holds both {readings}. {advice}")
        for source in found.values():
            left_out = [] if request.option == "items" else request.listing.left_out
            source.notes = [printable(note) for note in (*source.notes, *left_out)]
            if left_out and not request.progress:  # the notes are not printed then
                log.warning("%s", printable(f"In {request.listing.url}: {' '.join(left_out)}"))
            return source
    raise AssertionError("the kinds of the last turn accept their data, or say why not")
