"""A failure here names what a new version has moved. Mend it in `streamkit/huggingface/`."""

import importlib.metadata

import pytest

from tests.huggingface.ranks import run

pytestmark = pytest.mark.frameworks

#: What each function or class must still say.
RELIED_ON = {
    "accelerate.accelerator:Accelerator.prepare_data_loader": [
        'getattr(data_loader, "_is_accelerate_prepared"',
        "device_placement",
    ],
    "accelerate.accelerator:Accelerator._prepare_device_mesh": [],
    "accelerate.accelerator:Accelerator.gather_for_metrics": ["self.gather(", "remainder > 0"],
    "accelerate.checkpointing:save_accelerator_state": ['"use_stateful_dataloader"'],
    "accelerate.checkpointing:load_accelerator_state": ['"use_stateful_dataloader"'],
    "accelerate.state:GradientState": ["_add_dataloader", "_remove_dataloader", "active_dataloader"],
    "accelerate.data_loader:skip_first_batches": ["getattr(dataloader, k, _PYTORCH_DATALOADER_KWARGS[k])"],
    "accelerate.data_loader:DataLoaderDispatcher": [
        "self.state =",
        "self.dataset.set_epoch(",
        "self.skip_batches =",
    ],
    "accelerate.data_loader:DataLoaderShard": ["self.dataset.set_epoch("],
    "accelerate.data_loader:IterableDatasetShard": ["self.num_processes =", "self.split_batches ="],
    "transformers.trainer:Trainer._get_collator_with_removed_columns": [],
    "transformers.trainer:Trainer.get_train_dataloader": ["self._train_batch_size"],
    "transformers.trainer:Trainer.evaluation_loop": ["self.gather_function("],
    "transformers.trainer:Trainer.set_initial_training_values": [
        "return ( num_train_epochs,",
        " max_steps, )",
    ],
}
IN_VERSION_5 = {
    "transformers.trainer:Trainer._inner_training_loop": [
        "self._run_epoch( model=model, epoch=epoch, train_dataloader=",
        "steps_in_epoch=",
    ]
}


def test_the_libraries_still_have_the_private_interfaces():
    relied_on = RELIED_ON | ({} if importlib.metadata.version("transformers")[:2] == "4." else IN_VERSION_5)
    (sources,) = run("sources", 1, list(relied_on))
    moved = [name for name in relied_on if name not in sources]
    for name, source in sources.items():
        moved += [f"{name}: {text}" for text in relied_on[name] if text not in " ".join(source.split())]
    assert moved == []
