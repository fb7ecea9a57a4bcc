"""The application, and the options that its commands share."""

import json
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import streamkit
from streamkit.errors import ConfigError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)

Dataset = Annotated[
    str, typer.Argument(help="A dataset's folder or URL, or the folder that holds its splits.")
]
Mirrors = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="Another place that receives the same dataset.")
]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        "-o",
        metavar="KEY=VALUE",
        help="A storage option, such as token=anon. Prefix it to limit it to one store: s3.anon=true.",
    ),
]
ColumnKinds = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=KIND", help="What a column holds: photo, mask, label, boxes:xyxy or none."),
]
ClassNames = Annotated[
    str | None, typer.Option(metavar="NAME,NAME", help="The classes, in the order of their numbers.")
]


def parse_names(given: str | None) -> list[str] | None:
    return [name.strip() for name in given.split(",")] if given else None


def parse_pairs(flag: str, given: list[str] | None, example: str) -> dict[str, str] | None:
    pairs: dict[str, str] = {}
    for pair in given or ():
        name, _, value = pair.partition("=")
        if not name or not value or name in pairs:
            raise ConfigError(f"{flag} {pair} is not understood. Name each column once: {flag} {example}.")
        pairs[name] = value
    return pairs or None


class EachOptionOnce(TyperCommand):
    """A command that refuses a second value for an option, where the parser would drop the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                raise ConfigError(
                    f"{'/'.join(option.opts + option.secondary_opts)} is given {count} times, but takes one "
                    "value. Keep one. In the name of a table or a COCO file, * can match several."
                )
        return super().parse_args(ctx, args)


def parse_options(pairs: list[str] | None) -> dict[str, Any]:
    """`storage_options` from `-o` flags. Dots nest, and true, false, null, {...} and [...] are JSON."""
    options: dict[str, Any] = {}
    for pair in pairs or ():
        path, equals, text = pair.partition("=")
        *outer, name = path.strip().split(".")
        if not equals or not name:
            raise ConfigError("Each -o takes KEY=VALUE, as in `-o token=anon`.")  # the text may be a secret
        scope = options
        for part in outer:
            scope = scope.setdefault(part, {})
            if not isinstance(scope, dict):
                raise ConfigError(f"-o {part} is given both a value and options under it. Keep one.")
        scope[name] = _value(name, text)
    return options


def _value(name: str, text: str) -> Any:
    if text.lower() in ("true", "false", "null"):
        return json.loads(text.lower())
    # Keys and passwords can look like numbers, so only names that count something are read as such.
    counts = name.endswith(("timeout", "size", "port", "retries", "connections", "concurrency", "minute"))
    try:
        return json.loads(text) if counts or text.startswith(("{", "[")) else text
    except ValueError:
        return text


def _print_version(asked: bool) -> None:
    if asked:
        print(streamkit.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Put datasets in any store as MDS shards, and stream them into training."""
