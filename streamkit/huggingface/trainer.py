"""`StreamingTrainer`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from transformers import EvalPrediction, Trainer

from streamkit.errors import ConfigError
from streamkit.huggingface.internals import TrainerInternals, with_totals
from streamkit.huggingface.resume import TrainingEpochs, last_whole_checkpoint
from streamkit.huggingface.rows import RowOrder
from streamkit.read.dataset.catalog import catalog_columns
from streamkit.read.dataset.dataset import StreamingDataset
from streamkit.read.loader.batch_by import ByLength
from streamkit.read.loader.loader import StreamingDataLoader


class StreamingTrainer(TrainerInternals, Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, which reads each `StreamingDataset` through a `StreamingDataLoader`.

    Training is shuffled by the Trainer's seed. Every sample comes once in an epoch, in `evaluate` and in
    `predict`, on any number of processes. A checkpoint resumes at the next sample, and no batch before that
    is read. Other datasets are left to `Trainer`.

    Args:
        *args, **kwargs: Those of `Trainer`.

    Example:
        >>> train = StreamingDataset("gs://my-bucket/reviews", split="train")
        >>> trainer = StreamingTrainer(model, TrainingArguments("out"), train_dataset=train)
        >>> trainer.train(resume_from_checkpoint=True)
    """

    def get_train_dataloader(self) -> Any:
        """Override it to return a `StreamingDataLoader` with other arguments."""
        if not isinstance(self.train_dataset, StreamingDataset):
            return super().get_train_dataloader()
        size, drop_last = self._training_batch_size(), self.args.dataloader_drop_last
        return self._shuffled(self._loader(self.train_dataset, "Training", size, drop_last))

    def _shuffled(self, loader: StreamingDataLoader) -> StreamingDataLoader:
        """Shuffle the loader as the Trainer's own would be, unless the dataset or a checkpoint decides."""
        args = self.args
        shuffle = getattr(args, "train_sampling_strategy", "random") != "sequential"
        loader.cursor.suggest(
            shuffle=shuffle, shuffle_seed=args.seed if args.data_seed is None else args.data_seed
        )
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if not isinstance(dataset, StreamingDataset):
            return super().get_eval_dataloader(eval_dataset)
        return self._loader(dataset, "Evaluation", self.args.eval_batch_size)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, StreamingDataset):
            return super().get_test_dataloader(test_dataset)
        return self._loader(test_dataset, "test", self.args.eval_batch_size)

    def _loader(self, dataset: StreamingDataset, purpose: str, size: int, drop_last: bool = False) -> Any:
        """A prepared loader with the Trainer's arguments. `purpose` is the Trainer's word for it."""
        is_packed = dataset.data_description.is_packed
        if is_packed:
            self._refuse_own_collator()
        loader = StreamingDataLoader(
            dataset,
            size,
            collate_fn=None if is_packed else self._collator(purpose),
            batch_by=self._by_length(dataset) if purpose == "Training" else None,
            drop_last=drop_last,
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            persistent_workers=self.args.dataloader_persistent_workers,
            multiprocessing_context=getattr(self.args, "dataloader_multiprocessing_context", None),
        )
        loader.evaluates = purpose != "Training"
        return self.accelerator.prepare_data_loader(loader)

    def _refuse_own_collator(self) -> None:
        """Refuse the user's collator for a packed dataset.

        One of transformers' is passed over: it would add a mask under which documents attend to each other.
        """
        if not getattr(self.data_collator, "__module__", "").startswith("transformers."):
            raise ConfigError(
                "A packed dataset's batches are what the model takes, so leave `data_collator` out. To "
                "change its rows, give it a transform."
            )

    def _by_length(self, dataset: StreamingDataset) -> ByLength | None:
        """The `batch_by` that `group_by_length` asks for, if it does."""
        args, description = self.args, dataset.data_description
        is_wanted = (
            getattr(args, "group_by_length", False)
            or getattr(args, "train_sampling_strategy", "") == "group_by_length"
        )
        if not is_wanted or description.is_packed:
            return None
        has_lengths = args.length_column_name in catalog_columns(description)[0]
        return ByLength(
            args.length_column_name if has_lengths else getattr(self.model, "main_input_name", "input_ids")
        )

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, StreamingDataLoader | TrainingEpochs):
            return dataloader.total_dataset_length
        return super().num_examples(dataloader)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(self.args.output_dir)
        checkpoint = None if self.args.ignore_data_skip else resume_from_checkpoint
        build = self.get_train_dataloader  # which a subclass may override

        def get_train_dataloader() -> Any:
            loader = build()
            if not isinstance(loader, StreamingDataLoader):
                return loader
            stack.callback(loader.close)
            epochs = TrainingEpochs(
                self, self.accelerator.prepare_data_loader(self._shuffled(loader)), checkpoint
            )
            return stack.enter_context(epochs.followed())

        with ExitStack() as stack, _replaced(self, get_train_dataloader=get_train_dataloader):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any, *others: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader, *others)
        return with_totals(values, dataloader.plan) if isinstance(dataloader, TrainingEpochs) else values

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, StreamingDataLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.accelerator.prepare_data_loader(dataloader)
        in_order, metrics = RowOrder(self.accelerator, dataloader), self.compute_metrics

        def compute_metrics(outputs: Any) -> Any:
            fields = in_order([outputs.predictions, outputs.label_ids, outputs.inputs, outputs.losses])
            return metrics(EvalPrediction(*fields))

        gather = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        at_once = metrics and not self.args.batch_eval_metrics
        with (
            _replaced(self, gather_function=gather, compute_metrics=compute_metrics if at_once else metrics),
            # Or a rank's loss would be its part of the step's, and be weighed by its samples a second time.
            _replaced(self.args, average_tokens_across_devices=False),
            closing(dataloader),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(
            predictions=in_order(output.predictions),
            label_ids=in_order(output.label_ids),
            num_samples=dataloader.dataset.size,
        )


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of `owner` for the length of the block."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)
