"""A figure beside its target."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

#: Each contender's figure in each run.
Runs = dict[str, list[float]]


class Result(NamedTuple):
    """One line of the report, and the figures behind it."""

    measure: str
    figure: str
    target: str
    met: bool
    detail: str = ""

    def __str__(self) -> str:
        verdict = f" (target: {self.target}; {'met' if self.met else 'MISSED'})" if self.target else ""
        return f"{self.measure}: {self.figure}{verdict}\n    {self.detail}".rstrip()


def medians(runs: Runs) -> dict[str, float]:
    return {name: statistics.median(figures) for name, figures in runs.items()}


def beside_baseline(measure: str, runs: Runs, unit: str, *, more_is_better: bool) -> Iterator[Result]:
    """Equal code gives unequal runs, so the target is missed when every run is worse than every other's."""
    if "baseline" not in runs:
        return
    ours, theirs = runs["streamkit"], runs["baseline"]
    met = max(ours) >= min(theirs) if more_is_better else min(ours) <= max(theirs)
    ratio = statistics.median(ours) / statistics.median(theirs)
    detail = "; ".join(
        f"{name} {', '.join(f'{figure:,.2f}' for figure in runs[name])}" for name in ("streamkit", "baseline")
    )
    target = f"no {'less' if more_is_better else 'more'}, within the runs' spread"
    yield Result(measure, f"{ratio:.2f}x the baseline's {unit}", target, met, detail)
