"""What an upload raises where it would have to guess."""

from collections.abc import Mapping

from streamkit.errors import ConfigError


class Question(ConfigError):
    """Files that can be read in more ways than one. `readings` has the flags for each, by what they do."""

    def __init__(self, doubt: str, readings: Mapping[str, str] | None = None) -> None:
        self.readings = readings or {}
        super().__init__(doubt + "".join(f" {aim} add {flags}." for aim, flags in self.readings.items()))
