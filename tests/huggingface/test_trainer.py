import shutil

import pytest
import torch

import streamkit as sk
from tests.huggingface.ranks import run

pytestmark = pytest.mark.frameworks
COUNT = 97
ALL = list(range(COUNT))
# 13 batches of 2 x 4 make 5 steps an epoch, the last of one batch. Step 7 ends 48 samples into epoch 1.
RUN = {"gradient_accumulation_steps": 3, "dropout": 0.5, "eval_strategy": "steps", "eval_steps": 4}


def train(data, folder, processes, **runs):
    """By the name of each run, what each rank found."""
    ranks = run("trainings", processes, data, folder, runs)
    return {name: [rank[name] for rank in ranks] for name in runs}


def steps(ranks, epoch):
    """The samples of each global batch."""
    batches = zip(*(rank["batches"].get(epoch, []) for rank in ranks), strict=True)
    return [sorted(i for batch in step for i in batch) for step in batches]


def samples(ranks, epoch):
    return sorted(i for step in steps(ranks, epoch) for i in step)


@pytest.fixture(scope="module")
def folder(texts, tmp_path_factory):
    """The checkpoints of a run on two processes, which was killed in step 8."""
    folder = tmp_path_factory.mktemp("trainer")
    options = RUN | {"save_strategy": "steps", "save_steps": 1, "kill_at": 8}
    run("trainings", 2, texts(COUNT), folder, {"killed": options}, killed=True)
    return folder


@pytest.fixture(scope="module")
def two(texts, folder):
    halved = RUN | {"resume": True, "per_device_train_batch_size": 2}
    return train(
        texts(COUNT),
        folder,
        2,
        unbroken=RUN,
        resumed=RUN | {"resume": True},
        own_loader=RUN | {"resume": True, "trainer": "streaming, own loader"},
        at_epoch_end=RUN | {"resume": str(folder / "checkpoint-5")},
        restored_callbacks=halved | {"restore_callback_states_from_checkpoint": True},
        plain={"trainer": "plain"},
    )


@pytest.fixture(scope="module")
def one(texts, folder):
    resume, other = RUN | {"resume": True}, {"dataset": {"shuffle_seed": 1}}
    return train(
        texts(COUNT),
        folder,
        1,
        same_batch=resume | {"per_device_train_batch_size": 8},
        smaller_batch=resume,
        larger_batch=resume | {"per_device_train_batch_size": 20},
        nothing_left=resume | {"per_device_train_batch_size": 60, "dataloader_drop_last": True},
        max_steps=resume | {"max_steps": 20},
        finished=resume | {"max_steps": 7},
        ignoring=resume | {"per_device_train_batch_size": 8, "ignore_data_skip": True},
        other_order=resume | other,
        other_order_between_epochs=RUN | other | {"resume": str(folder / "checkpoint-5")},
    )


def test_each_epoch_has_every_sample_once_in_an_order_of_its_own(two):
    ranks = two["unbroken"]
    assert [samples(ranks, epoch) for epoch in range(3)] == [ALL] * 3
    assert len({str(steps(ranks, epoch)) for epoch in range(3)}) == 3
    assert all(rank["end"] == (3, 3, 15, 15) and rank["losses"][:3] == [4, 4, 4] for rank in ranks)


@pytest.mark.parametrize(
    ("name", "step", "done"), [("resumed", 7, 6), ("own_loader", 7, 6), ("at_epoch_end", 5, 0)]
)
def test_a_resume_gives_the_batches_and_weights_of_an_unbroken_run(two, name, step, done):
    for resumed, unbroken in zip(two[name], two["unbroken"], strict=True):
        assert resumed["batches"] == {1: unbroken["batches"][1][done:], 2: unbroken["batches"][2]}
        assert resumed["weights"] == unbroken["weights"]
        assert resumed["epochs"] == unbroken["epochs"][step:]
        assert resumed["end"] == unbroken["end"] and not resumed["ignore_data_skip"]


def test_a_resume_reads_only_what_it_trains_on(two):
    for rank in two["resumed"]:
        assert rank["read"] == [i for batches in rank["batches"].values() for batch in batches for i in batch]


def test_a_resume_on_one_process_keeps_the_global_batches(one, two):
    unbroken, resumed = two["unbroken"], one["same_batch"]
    # Two ranks move a sample into the epoch's last batch, so that each has one.
    assert steps(resumed, 1)[:-2] == steps(unbroken, 1)[6:-2]
    assert steps(resumed, 2)[:-2] == steps(unbroken, 2)[:-2]
    assert resumed[0]["end"] == unbroken[0]["end"]


@pytest.mark.parametrize(
    ("name", "last_step"),
    [("smaller_batch", 7 + 5 + 9), ("restored_callbacks", 7 + 5 + 9), ("larger_batch", 7 + 1 + 2)],
)
def test_another_global_batch_neither_loses_nor_repeats_a_sample(one, two, name, last_step):
    ranks, seen = (one | two)[name], [i for step in steps(two["unbroken"], 1)[:6] for i in step]
    assert list(ranks[0]["batches"]) == [1, 2]
    assert sorted(seen + samples(ranks, 1)) == ALL and samples(ranks, 2) == ALL
    assert ranks[0]["end"] == (3, 3, last_step, last_step) and not ranks[0]["gradient left"]
    assert ranks[0]["epochs"] == sorted(set(ranks[0]["epochs"])) and 2 in ranks[0]["epochs"]


def test_where_a_resumed_run_ends(one):
    assert one["nothing_left"][0]["end"] == (3, 3, 8, 8)
    assert one["max_steps"][0]["end"][2:] == (20, 20)
    assert one["finished"][0]["batches"] == {}
    assert samples(one["ignoring"], 1) == ALL and one["ignoring"][0]["ignore_data_skip"]


def test_the_order_may_change_between_epochs_only(one):
    assert isinstance(one["other_order"][0], sk.StateError)
    assert samples(one["other_order_between_epochs"], 1) == ALL


def test_the_trainer_shuffles_by_its_own_seed_unless_the_dataset_says_otherwise(texts, tmp_path):
    def options(seed, **dataset):
        return {"seed": seed, "num_train_epochs": 1, "dataset": {"shuffle": None} | dataset}

    runs = {"one": options(1), "two": options(2), "given": options(2, shuffle_seed=1)}
    runs |= {"data_seed": options(2) | {"data_seed": 1}, "off": options(1, shuffle=False)}
    orders = {name: ranks[0]["read"] for name, ranks in train(texts(COUNT), tmp_path, 1, **runs).items()}
    assert orders["one"] == orders["given"] == orders["data_seed"] != orders["two"] != orders["off"] == ALL


@pytest.mark.parametrize(("step", "on_change"), [(5, "raise"), (7, "continue")])
def test_a_resume_with_another_epoch_size_repeats_nothing(texts, tmp_path, step, on_change):
    first = {"dataset": {"epoch_size": 20}, "save_strategy": "steps", "save_steps": 1}
    second = {"dataset": {"epoch_size": 32, "on_change": on_change}, "num_train_epochs": 4}
    found = train(
        texts(COUNT), tmp_path, 1, first=first, second=second | {"resume": f"{tmp_path}/checkpoint-{step}"}
    )
    read = found["first"][0]["read"][: 4 * step] + found["second"][0]["read"]
    assert sorted(read[:COUNT]) == ALL


def test_a_checkpoint_that_a_kill_cut_short_is_passed_over(texts, folder, two, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoint-10").mkdir()
    (tmp_path / "checkpoint-7/trainer_state.json").write_text('{"epoch"')
    ranks = train(texts(COUNT), tmp_path, 1, run=RUN | {"resume": True, "per_device_train_batch_size": 8})[
        "run"
    ]
    assert steps(ranks, 1)[:-2] == steps(two["unbroken"], 1)[3:-2]
    assert ["was not saved whole" in warning for warning in ranks[0]["warnings"]] == [True, True]


def test_a_plain_trainer_on_two_processes_stops(two):
    assert all("StreamingTrainer" in str(error) for error in two["plain"])


def test_a_plain_trainer_on_one_process_is_right_or_stops(texts, tmp_path):
    resume = {"resume": str(tmp_path / "checkpoint-30")}  # 5 batches into epoch 1
    own = resume | {"trainer": "plain, own loader"}
    found = train(
        texts(COUNT),
        tmp_path,
        1,
        unbroken={"trainer": "plain", "save_strategy": "steps", "save_steps": 30},
        workers={"trainer": "plain", "dataloader_num_workers": 3, "num_train_epochs": 1},
        resumed=resume | {"trainer": "plain"},
        own_loader=own,
        own_workers=own | {"loader": {"num_workers": 2}, "num_train_epochs": 2},
        own_argument=own | {"loader": {"batch_transform": dict}},
        taken_over=resume,
    )
    batches = found["unbroken"][0]["batches"]
    assert [samples(found["unbroken"], epoch) for epoch in range(3)] == [ALL] * 3
    assert found["workers"][0]["batches"] == {0: batches[0]}
    for name in ("resumed", "own_loader"):
        assert found[name][0]["batches"] == {1: batches[1][5:], 2: batches[2]}, name
    assert found["own_workers"][0]["batches"] == {1: batches[1][5:]}
    assert "StreamingTrainer" in str(found["own_argument"][0])
    assert "ignore_data_skip=True" in str(found["taken_over"][0])


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_evaluate_and_predict_give_each_sample_once_in_the_datasets_order(texts, tmp_path, processes):
    for cases, named, rows_by_batch in run("evaluations", processes, texts(COUNT), str(tmp_path)):
        for name, (wanted, predicted, measured, loss) in cases.items():
            assert predicted == wanted and measured == [(i, i) for i in wanted], name
            assert loss == pytest.approx(sum(wanted) / len(wanted)), name
        assert [named[f"eval_{name}_loss"] for name in ("all", "few", "list")] == [48, 3.5, 5.5]
        assert rows_by_batch == COUNT


@pytest.fixture(scope="module")
def language_models(texts, tmp_path_factory):
    return run("language_models", 2, texts(13), str(tmp_path_factory.mktemp("models")))


def test_a_language_models_loss_counts_each_sample_once(language_models):
    for rank in language_models:
        assert rank["loss"] == pytest.approx(sum(rank["losses"]) / 13, rel=1e-5)


def test_a_collator_that_masks_at_random_resumes_exactly(language_models):
    assert all(rank["weights"][0] == rank["weights"][1] for rank in language_models)


def test_a_seq2seq_trainer_generates_a_row_for_each_sample(language_models):
    assert all(rank["generated"] == (13, [str(i) for i in range(13)]) for rank in language_models)


def test_a_checkpoint_resumes_after_an_append(texts, folder, two, tmp_path):
    grown = shutil.copytree(texts(COUNT), tmp_path / "grown")
    with sk.MDSWriter(grown, mode="append") as writer:
        for i in range(COUNT, 130):
            writer.write({"key": f"text {i}", "id": i, "tokens": torch.full((2,), i)})
    resumed = train(str(grown), folder, 2, resumed=RUN | {"resume": str(folder / "checkpoint-7")})["resumed"]
    assert steps(resumed, 1) == steps(two["resumed"], 1) and samples(resumed, 2) == list(range(130))
