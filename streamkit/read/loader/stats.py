"""What a loader has done, which stage takes its time, and what to change if it keeps the model waiting."""

import logging
import time
from collections.abc import Callable, Mapping

from streamkit.stores.transfer.connections import LinkReport
from streamkit.units import format_size

log = logging.getLogger("streamkit")

STAGES = ("fetch", "decode", "transform", "collate", "deliver")
_PATIENCE = 10.0  # seconds of waiting, after the first batch, before any advice
_STARVED = 0.3  # of the time
_MORE_WORKERS = "raise `num_workers` (now {workers}) if there are idle cores"
_FEWER_BYTES = (
    "use a bucket in this machine's region, or store fewer bytes (`streamkit upload --cast` or "
    "`--compression`)"
)
_ADVICE = {
    "download": f"the download: raise `cache_limit`, {_FEWER_BYTES}",
    "link": "the download, and the link is full at {rate}/s: more than {connections} connections bring no "
    f"more. Get a faster link, {_FEWER_BYTES}",
    "cap": "the download, at {rate}/s on all {connections} connections that are allowed: raise the storage "
    "option `max_connections`",
    "server": "the download: the store is refusing or dropping requests, so only {connections} connections "
    "are in use. Raise its quota, or read from a mirror",
    "fetch": "fetching samples from the disk: put the data on a faster one, or store fewer bytes",
    "decode": f"decoding: {_MORE_WORKERS}, or choose fewer `columns`",
    "transform": f"the transform: {_MORE_WORKERS}, or augment whole batches on the GPU",
    "collate": "collating: move what `collate_fn` does to each sample into the transform",
    "deliver": "delivering batches: make them smaller, as by keeping images as uint8",
}


class Stopwatch:
    """Shares out the time that passes among the stages."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self._last = time.perf_counter()

    def restart(self) -> None:
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        """The time since the last lap went to `stage`."""
        now = time.perf_counter()
        self.seconds[stage] += now - self._last
        self._last = now


class LoaderStats(dict[str, float]):
    """A loader's totals as a dict of numbers, which any logger takes, and the name of its `slowest_stage`."""

    slowest_stage: str

    def __repr__(self) -> str:
        return f"<slowest stage: {self.slowest_stage}; {super().__repr__()}>"


class StatsRecorder:
    """Keeps a loader's totals, and logs advice once if the training loop waits too much."""

    def __init__(self, link: Callable[[], LinkReport] = LinkReport) -> None:
        self._link = link
        self.samples = self.batches = self.skipped = 0
        self.seconds = self.wait_seconds = self.download_seconds = 0.0
        self._stages = dict.fromkeys(STAGES, 0.0)
        self._at_first_batch = (0.0, 0.0, 0.0)
        self._last = time.perf_counter()
        self._advised = False

    def begin_epoch(self) -> None:
        self._last = time.perf_counter()

    def add(self, stopwatch: Stopwatch) -> None:
        for stage, seconds in stopwatch.seconds.items():
            self._stages[stage] += seconds

    def served(self, samples: int, skipped: int, waited: float, workers: int) -> None:
        """Count a batch for which the loop has `waited` so many seconds, and give advice if it is due."""
        now = time.perf_counter()
        self.samples += samples
        self.skipped += skipped
        self.batches += 1
        self.wait_seconds += waited
        self.seconds += now - self._last
        self._last = now
        if self.batches == 1:
            self._at_first_batch = self.seconds, self.wait_seconds, self.download_seconds
        elif not self._advised:
            seconds, waited, _ = self._steady_state()
            if waited > max(_PATIENCE, _STARVED * seconds):
                self._advised = True
                link = self._link()
                rate = format_size(link.bytes_per_second)
                advice = _ADVICE[self._bottleneck(link)].format(
                    workers=workers, rate=rate, connections=link.connections
                )
                share = 100 * waited / seconds
                log.warning(
                    "Training waits for data %.0f%% of the time. The bottleneck is %s.", share, advice
                )

    def _steady_state(self) -> tuple[float, float, float]:
        """Seconds in all, of waiting, and of waiting for downloads. A cold start says nothing about them."""
        seconds, waited, download = self._at_first_batch
        return self.seconds - seconds, self.wait_seconds - waited, self.download_seconds - download

    def _bottleneck(self, link: LinkReport) -> str:
        """The key in `_ADVICE` of what holds the loader up."""
        _, waited, download = self._steady_state()
        if download > waited / 2:
            return link.limited_by or "download"
        return max(STAGES, key=self._stages.__getitem__)

    def report(self, others: Mapping[str, float]) -> LoaderStats:
        """The totals so far, together with the `others`."""
        stats = LoaderStats({name: value for name, value in vars(self).items() if not name.startswith("_")})
        stats["samples_per_second"] = self.samples / self.seconds if self.seconds else 0.0
        stats.update({f"{stage}_seconds": seconds for stage, seconds in self._stages.items()}, **others)
        link = self._link()
        bottleneck = self._bottleneck(link)
        stats.update(connections=link.connections, link_bytes_per_second=link.bytes_per_second)
        stats["link_is_limit"] = int(bottleneck == "link")
        stats.slowest_stage = bottleneck if bottleneck in STAGES else "fetch"
        return stats
