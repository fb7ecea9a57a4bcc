"""Checks that stop the benchmark if a contender is fast because it gives something else."""

import io

import numpy as np
import torch
from PIL import Image

from benchmarks.common.contenders import Job


def check_batch(job: Job, batch: dict) -> None:
    """A batch must be the source's samples, stacked. What was drawn at random is compared by shape alone."""
    generator = torch.get_rng_state()
    expected = job.finish(job.data.make(int(batch["number"][-1])))
    drew = not torch.equal(generator, torch.get_rng_state())
    for name, value in expected.items():
        if torch.is_tensor(value):
            assert batch[name].shape == (job.data.batch_size, *value.shape), f"{name} has another shape"
            assert batch[name].dtype == value.dtype, f"{name} has another type"
            assert drew or torch.equal(batch[name][-1], value), f"{name} differs from the source"
        else:
            assert batch[name][-1] == value


def difference_from_torchvision(job: Job) -> float:
    """The largest in a batch. streamkit cannot see into a function, so it runs the recipe there as it is."""
    fused = next(iter(job.loader()))
    unfused = next(iter(job._replace(transform=lambda image: job.transform(image)).loader()))
    assert torch.equal(fused["number"], unfused["number"])
    _check_stored(job, int(fused["number"][-1]))
    return max(float((fused[column] - unfused[column]).abs().max()) for column in job.image_columns)


def _check_stored(job: Job, number: int) -> None:
    """What the recipe starts from must be the source's sample, or a fair reduction of it."""
    stored = job.options.streamkit(job.name).StreamingDataset(job.folder)[number]
    source = job.data.make(number)
    for column in job.image_columns:
        expected = Image.open(io.BytesIO(source[column])) if job.data.images else source[column]
        if job.data.resize:
            assert min(stored[column].size) == job.data.resize
            expected = expected.resize(stored[column].size, Image.Resampling.BICUBIC)
        error = np.abs(np.asarray(stored[column], np.float32) - np.asarray(expected, np.float32)).mean()
        assert error <= (5 if job.data.resize else 0), f"{column} differs from the source by {error:.1f}"
