"""What each rank does with the real libraries. It returns plain values, which the tests judge."""

import gc
import inspect
import io
import os
import runpy
import signal
import sys
import warnings
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import gather_object
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import pad
from torch.utils.data import DataLoader, IterableDataset
from transformers import (
    ByT5Tokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import streamkit as sk
from streamkit.huggingface import StreamingTrainer

gc.freeze()


def leave():
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def die():
    try:
        if dist.is_initialized():
            dist.barrier()
    finally:  # the first rank to leave the barrier may take the other's connection with it
        os.kill(os.getpid(), signal.SIGKILL)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except sk.StreamkitError as error:
        return error


def sources(names):
    """The source of each "module:name" that exists."""
    found = {}
    for name in names:
        module, path = name.split(":")
        with suppress(AttributeError):
            found[name] = inspect.getsource(attrgetter(path)(import_module(module)))
    return found


def script(*command):
    """What it printed."""
    sys.argv = list(command)
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(command[0], run_name="__main__")
    return printed.getvalue()


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def shuffled(data, **options):
    return sk.StreamingDataset(data, shuffle=True, **options)


class OwnIteration(sk.StreamingDataset):
    def __iter__(self):
        yield from super().__iter__()


class Wrapper(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset)


def gathered(accelerator, loader):
    """Each way to gather an epoch."""
    found = {"own": [], "tensors": [], "keys": [], "repeated": [], "gather": []}
    for batch in accelerator.prepare(loader):
        found["own"] += batch["id"].tolist()
        found["tensors"] += accelerator.gather_for_metrics({"id": batch["id"]})["id"].tolist()
        found["keys"] += accelerator.gather_for_metrics(list(batch["key"]))
        mean = batch["id"].double().mean()
        found["repeated"] += accelerator.gather_for_metrics(mean.repeat(loader.batch_size)).tolist()
        found["gather"] += accelerator.gather(batch["id"]).tolist()
    return found


def prepared_loaders(data):
    accelerator, found = Accelerator(cpu=True, gradient_accumulation_steps=5), {}
    warnings.filterwarnings("ignore", ".* are repeated at the end")

    def loader(size=4, dataset=None, **options):
        dataset = shuffled(data) if dataset is None else dataset
        return sk.StreamingDataLoader(dataset, size, pad=-1, **options)

    ours = loader()
    found["kept"] = accelerator.prepare(ours) is ours
    batch = next(iter(ours))
    found["batch"] = batch["id"].tolist(), batch["tokens"].tolist(), batch["key"]
    found["totals"] = len(ours), ours.total_batch_size, ours.total_dataset_length
    found["syncs"] = []
    for _ in ours:
        with accelerator.accumulate():
            found["syncs"].append(accelerator.sync_gradients)

    whole = shuffled(data, world=sk.World(0, 1))
    loaders = {
        "uneven end": loader(),
        "short end": loader(5, num_workers=1),
        "one by one": loader(1),
        "in order": loader(dataset=sk.StreamingDataset(data)),
        "whole world": loader(dataset=whole),
        "replicated": loader(dataset=shuffled(data, replication=accelerator.num_processes)),
        "own iteration": loader(dataset=OwnIteration(data, columns=["id", "key"])),
    }
    found["gathered"] = {name: gathered(accelerator, each) for name, each in loaders.items()}
    found["whole is untouched"] = len(whole)

    unbroken, skipping = ids(loader()), accelerator.prepare(loader())
    found["skipped"] = ids(accelerator.skip_first_batches(skipping, 3)), unbroken[3:]
    found["skipped by function"] = outcome(accelerate.skip_first_batches, skipping, 3)

    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    found["split"] = ids(splitting.prepare(splitting.prepare(loader(6))))
    found["split unevenly"] = outcome(lambda: len(splitting.prepare(loader(5))))

    if dist.is_initialized():
        accelerator.state.device_mesh = init_device_mesh(
            "cpu", (dist.get_world_size(),), mesh_dim_names=("tp",)
        )
        found["gathered"]["tensor parallel"] = gathered(accelerator, loader())
        accelerator.state.device_mesh = None
    accelerator.state.device = torch.device("meta")
    placed, left = accelerator.prepare(loader(), loader(), device_placement=[True, False])
    found["devices"] = [next(iter(each))["id"].device.type for each in (placed, left)]
    found["arrays"] = type(next(iter(accelerator.prepare(loader(batch_format="numpy"))))["id"]).__name__
    accelerator.state.device = torch.device("cpu")
    return found


def plain_loaders(data):
    def read(dataset, dispatch=None, **options):
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch)
        )
        loader = accelerator.prepare(DataLoader(dataset, 4, **options))
        return [i for batch in loader for i in accelerator.gather_for_metrics(batch["id"]).tolist()]

    def predict(dataset):
        trainer = Trainer(Model(), arguments(data + "-out"), data_collator=collate)
        return trainer.predict(dataset).predictions.tolist()

    own, whole = (partial(sk.StreamingDataset, data, columns=["id"], world=w) for w in (None, sk.World(0, 1)))
    accelerator = Accelerator(cpu=True)
    undivided = accelerate.data_loader.prepare_data_loader(
        DataLoader(own(), 4), num_processes=1, process_index=0
    )
    return {
        "dispatched": outcome(read, own()),
        "sharded": outcome(read, own(), False),
        "wrapped": outcome(read, Wrapper(own()), False),
        "wrapped, spawned": outcome(
            partial(read, Wrapper(own()), False, num_workers=1, multiprocessing_context="spawn")
        ),
        "trainer": outcome(predict, sk.StreamingDataset(data)),
        "whole, dispatched": read(whole()),
        "whole, with workers": read(whole(), num_workers=3),
        "whole, trainer": predict(sk.StreamingDataset(data, world=sk.World(0, 1))),
        "undivided": sorted(set(gather_object([i for batch in ids(undivided) for i in batch]))),
        "processes": accelerator.num_processes,
    }


def accelerate_loop(data, folder, size, kill_at=None):
    """Two epochs, from the checkpoint if there is one. It is saved two steps before the kill."""
    accelerator, checkpoint = Accelerator(cpu=True), Path(folder, "checkpoint")
    loader = accelerator.prepare(sk.StreamingDataLoader(shuffled(data), size, pad=True))
    if checkpoint.exists():
        accelerator.load_state(checkpoint)
    seen = []
    for epoch in range(loader.state_dict()["epoch"], 2):
        loader.set_epoch(epoch)
        for batch in loader:
            seen.append(batch["id"].tolist())
            if len(seen) + 2 == kill_at:
                accelerator.save_state(checkpoint)
            if len(seen) == kill_at:
                die()
    return seen


class Model(torch.nn.Module):
    """Predicts each sample's id. In evaluation, a sample's loss is its id too."""

    def __init__(self, on_batch=None, dropout=0.0):
        super().__init__()
        self.weight, self.on_batch, self.dropout = torch.nn.Parameter(torch.ones(5)), on_batch, dropout

    def forward(self, id, tokens, labels):
        if not self.training:
            return {"loss": id.double().mean(), "logits": id}
        self.on_batch(id.tolist())
        inputs = torch.nn.functional.dropout(tokens / 100, self.dropout)
        return {"loss": (inputs @ self.weight - labels % 2).square().mean()}


def collate(samples):
    numbers = torch.tensor([int(sample["id"]) for sample in samples])
    tokens = torch.stack([pad(sample["tokens"], (0, 5 - len(sample["tokens"]))) for sample in samples])
    assert "key" not in samples[0], "the model takes no such argument, so the Trainer removes it"
    return {"id": numbers, "tokens": tokens, "labels": numbers}


def arguments(folder, kind=TrainingArguments, **options):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
    steady = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "dataloader_pin_memory": False}
    return kind(folder, **quiet | steady | {"per_device_eval_batch_size": 4} | options)


class Watcher(TrainerCallback):
    def __init__(self, kill_at):
        self.kill_at, self.epochs = kill_at, []

    def on_step_end(self, args, state, control, **_):
        self.epochs.append(state.epoch)
        if state.global_step == self.kill_at:
            die()


class OwnLoader:
    def get_train_dataloader(self):
        size = self.args.per_device_train_batch_size
        collator = lambda samples: collate([{**s} for s in samples if s.pop("key")])  # noqa: E731
        return sk.StreamingDataLoader(self.train_dataset, size, collate_fn=collator, **self.loader_options)


TRAINERS = {
    "streaming": (StreamingTrainer,),
    "streaming, own loader": (OwnLoader, StreamingTrainer),
    "plain": (Trainer,),
    "plain, own loader": (OwnLoader, Trainer),
}


def train(data, folder, options):
    """Gives this rank's batches by epoch, the samples that it read, and the weights and state at the end."""
    options, batches, read = dict(options), {}, []
    watcher, resume = Watcher(options.pop("kill_at", None)), options.pop("resume", None)
    bases = TRAINERS[options.pop("trainer", "streaming")]
    kind = type("Kind", bases, {"loader_options": options.pop("loader", {})})
    settings = {"shuffle": True} | options.pop("dataset", {})
    dataset = sk.StreamingDataset(data, transform=lambda s: read.append(int(s["id"])) or s, **settings)
    model = Model(
        lambda b: batches.setdefault(int(trainer.state.epoch), []).append(b), options.pop("dropout", 0)
    )
    defaults = {"num_train_epochs": 3, "per_device_train_batch_size": 4, "save_strategy": "no"}
    trainer = kind(
        model,
        arguments(folder, **defaults | options),
        data_collator=collate,
        train_dataset=dataset,
        eval_dataset=sk.StreamingDataset(data).subset(range(9)),
        callbacks=[watcher],
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sk.StreamkitWarning)
        trainer.train(resume)
    state = trainer.state
    return {
        "batches": batches,
        "read": read,
        "weights": model.weight.tolist(),
        "epochs": watcher.epochs,
        "end": (state.epoch, state.num_train_epochs, state.global_step, state.max_steps),
        "losses": [line["eval_loss"] for line in state.log_history if "eval_loss" in line],
        "warnings": [str(w.message) for w in caught if w.category is sk.StreamkitWarning],
        "ignore_data_skip": trainer.args.ignore_data_skip,
        "gradient left": model.weight.grad is not None,
    }


def trainings(data, folder, runs):
    return {name: outcome(train, data, str(folder), options) for name, options in runs.items()}


def evaluations(data, folder):
    seen, found = [], {}

    def metrics(outputs, compute_result=True):
        seen.extend(zip(outputs.predictions.tolist(), outputs.label_ids.tolist(), strict=True))
        return {"rows": len(seen)} if compute_result else None

    def trainer(**options):
        seen.clear()
        named = {"all": whole, "few": whole.subset([3, 4]), "list": [whole[5], whole[6]]}
        return StreamingTrainer(
            Model(), arguments(folder, **options), collate, None, named, compute_metrics=metrics
        )

    whole = sk.StreamingDataset(data)
    cases = {
        "in order": (whole, {"dataloader_drop_last": True}),
        "shuffled": (shuffled(data), {"dataloader_num_workers": 1}),
        "whole world": (shuffled(data, world=sk.World(0, 1)), {}),
        "one by one": (shuffled(data), {"per_device_eval_batch_size": 1}),
        "subset": (shuffled(data).subset([50, 3, 96, 3, 17]), {}),
        "one sample": (whole.subset([7]), {}),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error", sk.StreamkitWarning)
        for name, (dataset, options) in cases.items():
            output = trainer(**options).predict(dataset)
            wanted = [dataset[i]["id"] for i in range(dataset.size)]
            found[name] = wanted, output.predictions.tolist(), list(seen), output.metrics["test_loss"]
    weighted = whole.subset([9, 2, 5, 7]).weighted([2, 1, 1, 0])
    output = trainer().predict(weighted)
    found["weighted"] = [9, 2, 5, 7], output.predictions.tolist(), list(seen), output.metrics["test_loss"]
    picky = whole.subset(range(9)).with_options(transform={"id": lambda i: i + 0 // (i % 4)}, on_error="skip")
    output = trainer(per_device_eval_batch_size=1).predict(picky)
    rows = sorted(output.predictions.tolist())
    found["skipping"] = [1, 2, 3, 5, 6, 7], rows, sorted(seen), output.metrics["test_loss"]
    return found, trainer().evaluate(), trainer(batch_eval_metrics=True).evaluate(whole)["eval_rows"]


def language_models(data, folder):
    """transformers' own models and collators, on texts of uneven length."""
    tokenizer, found = ByT5Tokenizer(), {}
    tokenizer.mask_token = "<extra_id_0>"

    def texts(labels=False):
        def tokenize(sample):
            target = {"labels": tokenizer(str(int(sample["id"])))["input_ids"]} if labels else {}
            return {**tokenizer("ab" * len(sample["tokens"]) + sample["key"]), **target}

        return shuffled(data, transform=tokenize)

    def causal(mask, **options):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1))
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=mask, mlm_probability=0.5)
        return StreamingTrainer(model, arguments(folder, **options), collator, texts())

    trainer = causal(False, per_device_eval_batch_size=1)
    found["loss"] = trainer.evaluate(texts())["eval_loss"]
    batches = (trainer.data_collator([sample]) for sample in texts()[:])
    alone = Trainer(trainer.model, arguments(folder, average_tokens_across_devices=False))
    found["losses"] = [alone.prediction_step(alone.model, batch, True)[0].item() for batch in batches]

    found["weights"] = []
    for resume in (None, f"{folder}/checkpoint-3"):
        trainer = causal(True, num_train_epochs=2, per_device_train_batch_size=2, save_steps=3)
        trainer.train(resume)
        trainer.accelerator.wait_for_everyone()
        found["weights"].append(trainer.model.lm_head.weight.tolist())

    small = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    model = T5ForConditionalGeneration(T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **small))
    settings = arguments(folder, Seq2SeqTrainingArguments, predict_with_generate=True)
    summarizer = type("Summarizer", (StreamingTrainer, Seq2SeqTrainer), {})
    output = summarizer(
        model, settings, DataCollatorForSeq2Seq(tokenizer), processing_class=tokenizer
    ).predict(texts(labels=True), max_length=4)
    found["generated"] = len(output.predictions), [tokenizer.decode(row[row > 2]) for row in output.label_ids]
    return found


def tiny_llama(attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, initializer_range=0.5, attn_implementation=attention, **sizes)
    return LlamaForCausalLM(config)


def one_by_one(model, documents):
    """The mean loss for a token, with each document in a batch of its own."""
    rows = [torch.tensor([tokens]) for tokens in documents]
    losses = [model(row, labels=row).loss * (row.numel() - 1) for row in rows]
    return sum(losses) / sum(row.numel() - 1 for row in rows)


def packed_losses(data, folder):
    """Pairs of what packing gives, and what the documents give one by one."""
    dataset, found = shuffled(data, columns=["input_ids"], world=sk.World(0, 1)), {}
    documents = [sample["input_ids"] for sample in dataset[:]]
    (batch,) = sk.StreamingDataLoader(dataset.pack("input_ids", 32), 1000)
    for attention in ("sdpa", "eager"):
        model = tiny_llama(attention)
        found[attention] = model(**batch).loss.item(), one_by_one(model, documents).item()

    model, wanted = tiny_llama(), tiny_llama()
    loss = one_by_one(wanted, documents)
    loss.backward()
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1000, "max_steps": 1}
    options |= {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "save_strategy": "no"}
    options |= {"logging_strategy": "steps", "logging_steps": 1}  # or the loss is not averaged over ranks
    packed = shuffled(data, columns=["input_ids"]).pack("input_ids", 32)
    trainer = StreamingTrainer(model, arguments(folder, **options), train_dataset=packed)
    found["trainer"] = trainer.train().training_loss, loss.item()
    weight = wanted.lm_head.weight
    found["weights"] = model.lm_head.weight.ravel().tolist(), (weight - weight.grad).ravel().tolist()
    return found


def grouped_by_length(data, folder):
    """This rank's batches under the Trainer, with a resume, and under Accelerate with a budget."""
    is_old = "group_by_length" in inspect.signature(TrainingArguments).parameters
    options = {"group_by_length": True} if is_old else {"train_sampling_strategy": "group_by_length"}
    options |= {"length_column_name": "tokens_length", "num_train_epochs": 2}
    whole = train(data, folder, options | {"save_strategy": "steps", "save_steps": 5})
    resumed = train(data, folder, options | {"resume": f"{folder}/checkpoint-5"})
    accelerator = Accelerator(cpu=True)
    loader = sk.StreamingDataLoader(shuffled(data), 8, pad=-1, batch_by=sk.ByLength("tokens", max_total=10))
    loader = accelerator.prepare(loader)
    metrics = [i for batch in loader for i in accelerator.gather_for_metrics(batch["id"]).tolist()]
    return whole, resumed, metrics
