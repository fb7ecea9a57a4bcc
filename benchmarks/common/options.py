"""What a run of the benchmarks was asked for."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class Options(NamedTuple):
    """The command line's choices, which every measure is given."""

    root: Path
    runs: int
    peers: bool
    baseline: Path | None
    cases: tuple[str, ...]
    workers: tuple[int, ...]
    scale: float

    @property
    def ours(self) -> tuple[str, ...]:
        """The contenders that are streamkit: this checkout, and any other that it is compared with."""
        return ("streamkit", "baseline") if self.baseline else ("streamkit",)

    def contenders(self, peers: tuple[str, ...]) -> tuple[str, ...]:
        return self.ours + peers if self.peers else self.ours

    def streamkit(self, name: str) -> ModuleType:
        """Import a contender's checkout. Both have one name, so call this only in a process apart."""
        checkout = self.baseline if name == "baseline" else Path(__file__).resolve().parents[2]
        sys.path.insert(0, str(checkout))
        package = importlib.import_module("streamkit")
        assert Path(package.__file__).parents[1] == checkout, f"{package.__file__} is not in {checkout}"
        for public in package.__all__:
            getattr(package, public)  # they are imported on first use, which no clock should see
        return package
