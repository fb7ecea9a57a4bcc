"""A dataset's settings: every argument that does not say where its samples are."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from streamkit.errors import ConfigError
from streamkit.mds.decoder import ImageForms
from streamkit.read.loader.world import World
from streamkit.read.stages.transform import Transform
from streamkit.units import parse_size, whole_number

ORDER_SETTINGS = ("shuffle", "shuffle_seed", "shuffle_window")
#: Those that a view keeps for itself when it is a stream in a mix.
SAMPLE_SETTINGS = ("transform", "compile_transform", "columns", "decode_images", "kinds", "epoch_size")
_LEAST = {"shuffle_seed": 0, "shuffle_window": 1, "batch_size": 1, "replication": 1}
_CHOICES = {"on_error": ("raise", "skip"), "on_change": ("raise", "continue")}


class DatasetOptions(NamedTuple):
    """As `StreamingDataset` takes them. None stands for a value that something else may decide."""

    shuffle: bool | None = None
    shuffle_seed: int | None = None
    shuffle_window: int | None = None
    cache_limit: Any = None  # bytes, once it is checked
    transform: Transform | None = None
    compile_transform: bool = True
    columns: Sequence[str | int] | None = None
    as_tuple: bool = False
    decode_images: ImageForms = "pil"
    kinds: Mapping[Any, str] | None = None
    epoch_size: int | str | None = None
    batch_size: int | None = None
    replication: int | None = None
    world: World | None = None
    on_error: Literal["raise", "skip"] = "raise"
    on_change: Literal["raise", "continue"] = "raise"

    @property
    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        pairs = zip(self._asdict().items(), DatasetOptions(), strict=True)
        return {name: value for (name, value), default in pairs if value != default}

    @property
    def order_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if name in ORDER_SETTINGS}

    def checked(self) -> "DatasetOptions":
        """The same, with plain numbers. Columns and transforms are checked against the data, later."""
        given = self.given
        for name, value in given.items():
            if name in _LEAST:
                given[name] = whole_number(value, name, _LEAST[name])
            elif name == "shuffle":
                given[name] = bool(value)
            elif name == "cache_limit":
                given[name] = parse_size(value, name)
            elif name == "world" and not isinstance(value, World):
                raise ConfigError(f"world={value!r} is not a World. Give streamkit.World(rank, size).")
            elif name in _CHOICES and value not in _CHOICES[name]:
                raise ConfigError(
                    f"{name}={value!r} is not known. Use {' or '.join(map(repr, _CHOICES[name]))}."
                )
        return DatasetOptions(**given)
