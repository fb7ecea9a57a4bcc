"""A failure here names what a new Lightning has moved. Mend it in `streamkit/lightning/internals.py`."""

from operator import attrgetter

import pytorch_lightning as pl

from streamkit.lightning import StreamingDataModule
from tests.lightning.support import QUIET, Recorder

ATTRIBUTES = """
fit_loop.epoch_progress.load_state_dict
fit_loop.epoch_progress.increment_ready
fit_loop.epoch_progress.increment_started
fit_loop.on_iteration_done
fit_loop.restarting
fit_loop.update_restart_stage
fit_loop._data_fetcher.iterator._iterator._idx
fit_loop.epoch_loop.batch_progress.total.ready
fit_loop.epoch_loop.batch_progress.load_state_dict
fit_loop.epoch_loop._batches_that_stepped
fit_loop.epoch_loop._should_accumulate
fit_loop.epoch_loop.restarting
fit_loop.epoch_loop.update_lr_schedulers
fit_loop.epoch_loop.reset_restart_stage
fit_loop.epoch_loop.val_loop.reset_restart_stage
fit_loop.is_resuming
fit_loop._combined_loader._mode
fit_loop._combined_loader_states_to_load
fit_loop._data_fetcher.fetched
predict_loop._predictions
_checkpoint_connector._loaded_checkpoint
_active_loop._combined_loader
_results
"""
SAVED = [
    ("state_dict", "combined_loader"),
    ("epoch_progress", "current", "completed"),
    ("epoch_loop.batch_progress", "total", "processed"),
    ("epoch_loop.batch_progress", "is_last_batch"),
]


def is_missing(find):
    try:
        find()
    except (AttributeError, KeyError):
        return True
    return False


def lookup(value, keys):
    return lookup(value[keys[0]], keys[1:]) if keys else value


def test_lightning_still_has_the_private_names_that_a_resume_sets(rows):
    missing = {}

    class Probe(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            loop = trainer.fit_loop.state_dict()
            missing["trainer"] = [
                n for n in ATTRIBUTES.split() if is_missing(lambda n=n: attrgetter(n)(trainer))
            ]
            missing["checkpoint"] = [
                keys for keys in SAVED if is_missing(lambda keys=keys: lookup(loop, keys))
            ]
            metric = trainer._results["training_step.train_id"]
            missing["metric"] = [
                n for n in ("cumulated_batch_size", "value", "_defaults") if not hasattr(metric, n)
            ]

    pl.Trainer(max_steps=1, callbacks=[Probe()], **QUIET).fit(
        Recorder(), StreamingDataModule(rows, batch_size=8)
    )
    assert missing == {"trainer": [], "checkpoint": [], "metric": []}
