"""The cursor: its states and events, and random histories of a run against a plain model."""

import itertools
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamkit as sk
from tests.support.reading import flat, global_batches, ids, loaders, write_numbers

SAMPLES, BATCH = 24, 4


class Run:
    """A loader of six steps an epoch, whose transform fails once when it is told to."""

    def __init__(self, folder):
        self.failures = []
        self.dataset = sk.StreamingDataset(folder, shuffle=True, transform=self.transform)
        self.loader = sk.StreamingDataLoader(self.dataset, BATCH)

    def transform(self, sample):
        return self.failures.pop()["no such column"] if self.failures else sample

    def state(self, epoch, position):
        return self.loader.state_dict() | {"epoch": epoch, "position": position}

    def do(self, event, *numbers):
        match event:
            case "iter":
                self.iterator = iter(self.loader)
            case "next":
                assert len(list(itertools.islice(self.iterator, *numbers))) == numbers[0]
            case "break":
                del self.iterator
            case "peek":
                next(iter(self.loader))
            case "finish":
                list(self.iterator)
            case "fail":
                self.failures.append({})
                with pytest.raises(sk.SampleError):
                    next(self.iterator)
            case "load" | "dataset.load":
                getattr(self, "loader" if event == "load" else "dataset").load_state_dict(
                    self.state(*numbers)
                )
            case "dataset.set_epoch":
                self.dataset.set_epoch(*numbers)
            case "sampler.set_epoch":
                self.loader.sampler.set_epoch(*numbers)
            case "new":
                self.loader = sk.StreamingDataLoader(self.dataset, BATCH)
            case "view":
                self.loader = sk.StreamingDataLoader(self.dataset.subset(range(SAMPLES)), BATCH)
            case _:
                getattr(self.loader, event)(*numbers)


#: Events; the epoch and position that a state then has; and those at which the next iteration starts.
TABLE = [
    # Ready: the next iteration starts at the position.
    ("", (0, 0), (0, 0)),
    ("iter", (0, 0), (0, 0)),
    ("iter, finish", (1, 0), (1, 0)),
    ("iter, next 2, fail", (0, 8), (0, 8)),
    ("load 3 8", (3, 8), (3, 8)),
    ("load 3 24", (3, 24), (4, 0)),
    ("iter, next 2, load 3 8, next 1, finish", (3, 8), (3, 8)),
    ("skip 2", (0, 8), (0, 8)),
    ("skip 6", (0, 24), (1, 0)),
    ("skip 14", (2, 8), (2, 8)),
    ("iter, next 2, break, skip 1", (0, 12), (0, 12)),
    ("iter, next 2, skip 5, finish", (1, 4), (1, 4)),
    # Begun: an iteration has used the epoch, so the next takes another.
    ("peek", (0, 4), (1, 0)),
    ("iter, next 2", (0, 8), (1, 0)),
    ("iter, next 6, break", (0, 24), (1, 0)),
    ("load 3 8, peek", (3, 12), (4, 0)),
    ("iter, next 2, skip 2, next 1", (0, 20), (1, 0)),
    ("iter, next 2, peek, next 1", (0, 12), (1, 0)),
    ("iter, next 2, set_epoch 0, next 1", (0, 12), (1, 0)),
    # Named: the next iteration is of the epoch that was asked for, even if nothing is left of it.
    ("set_epoch 2", (2, 0), (2, 0)),
    ("sampler.set_epoch 2", (2, 0), (2, 0)),
    ("peek, set_epoch 0", (0, 0), (0, 0)),
    ("iter, finish, set_epoch 0", (0, 0), (0, 0)),
    ("iter, next 6, set_epoch 0, finish", (0, 0), (0, 0)),
    ("iter, next 2, set_epoch 4, finish", (4, 0), (4, 0)),
    ("load 3 8, set_epoch 3", (3, 8), (3, 8)),
    ("load 3 8, skip 1, set_epoch 3", (3, 12), (3, 12)),
    ("load 3 8, set_epoch 4", (4, 0), (4, 0)),
    ("load 3 24, set_epoch 3", (3, 24), (3, 24)),
    # A loader follows its dataset.
    ("dataset.set_epoch 2", (2, 0), (2, 0)),
    ("dataset.load 3 8, dataset.set_epoch 3", (3, 8), (3, 8)),
    ("load 3 8, dataset.set_epoch 3", (3, 8), (3, 8)),
    ("dataset.load 3 8, new", (3, 8), (3, 8)),
    ("iter, finish, dataset.set_epoch 0, new", (0, 0), (0, 0)),
    # A new loader or view goes on after the last epoch that was finished.
    ("peek, new", (0, 0), (0, 0)),
    ("iter, finish, new", (1, 0), (1, 0)),
    ("iter, next 6, break, view", (1, 0), (1, 0)),
    ("view, iter, finish, view, iter, finish, new", (2, 0), (2, 0)),
    ("dataset.load 3 8, new, iter, finish, new", (4, 0), (4, 0)),
]


@pytest.fixture(scope="module")
def epochs(numbers):
    loader = Run(numbers(SAMPLES)).loader
    return [flat(ids(loader)) for _ in range(5)]


@pytest.mark.parametrize(("events", "saved", "start"), TABLE, ids=[row[0] for row in TABLE])
def test_states_and_events(numbers, epochs, events, saved, start):
    run = Run(numbers(SAMPLES))
    for event, *arguments in map(str.split, filter(None, events.split(","))):
        run.do(event, *map(int, arguments))
    state = run.loader.state_dict()
    assert (state["epoch"], state["position"]) == saved
    assert flat(ids(run.loader)) == epochs[start[0]][start[1] :]


def test_a_setting_left_at_its_default_yields_to_a_state(numbers):
    (before,) = loaders(numbers(103), 1, 8, shuffle_seed=3, shuffle_window=4)
    next(batches := iter(before))
    after = sk.StreamingDataLoader(sk.StreamingDataset(numbers(103)), 8)
    after.load_state_dict(before.state_dict())
    assert [ids(after), ids(after)] == [ids(batches), ids(before)]


def test_loaders_built_in_the_loop_lose_nothing_of_partial_epochs(numbers):
    train, val = sk.StreamingDataset(numbers(103), shuffle=True).random_split([80, 23])
    seen = []
    for size in (10, 30, 15, 25):
        seen += flat(ids(sk.StreamingDataLoader(train.with_options(epoch_size=size), 8)))
        assert len(set(flat(ids(sk.StreamingDataLoader(val, 8))))) == 23
        assert len(set(flat(ids(sk.StreamingDataLoader(train, 8))))) == 80
    assert len(set(seen)) == 80


def test_samples_at_and_skip_read_nothing(numbers, tmp_path):
    def loader(rank):
        streams = [sk.Stream(numbers(103), choose=50), sk.Stream(numbers(24, 3, first=1000), repeat=2)]
        options = {"shuffle": True, "local": tmp_path, "world": sk.World(rank, 2)}
        return sk.StreamingDataLoader(sk.StreamingDataset(streams=streams, **options).subset(rows), 4)

    rows = [*range(126, 20, -1)]
    group, asked = [loader(0), loader(1)], loader(0)
    steps = [asked.samples_at(step) for step in range(3 * len(asked))]
    assert asked.samples_at(2, epoch=1) == steps[len(asked) + 2]
    asked.skip(5)
    assert not list(tmp_path.glob("*/*.shard")) and asked.state_dict()["position"] == 40
    wanted = [sorted(sample["id"] for sample in asked.dataset[step]) for step in steps]
    assert flat(global_batches(group) for _ in range(3)) == wanted
    assert ids(asked) == ids(loader(0))[5:]


def test_samples_at_follows_a_resume_with_another_batch_size(numbers):
    (before,), (after,) = loaders(numbers(103), 1, 5), loaders(numbers(103), 1, 8)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    for step, batch in enumerate(after, len(after) - after.batches_left):
        assert after.samples_at(step) == batch["id"].tolist()


def mix(streams, **options):
    return sk.StreamingDataLoader(sk.StreamingDataset(streams=streams, shuffle=True, **options), 4)


def test_a_change_is_refused_until_it_is_asked_for(numbers):
    before = mix([sk.Stream(numbers(103), proportion=1), sk.Stream(numbers(24, 3, first=1000), proportion=1)])
    seen = flat(ids(itertools.islice(before, 5)))
    with pytest.raises(sk.StateError, match='on_change="continue"'):
        mix([sk.Stream(numbers(103))]).load_state_dict(before.state_dict())
    after = mix([sk.Stream(numbers(103))], on_change="continue")
    after.load_state_dict(before.state_dict())
    with pytest.raises(sk.ConfigError, match="before the mix last changed"):
        after.samples_at(4)
    seen += flat(ids(after)) + flat(ids(after))
    assert sorted([number for number in seen if number < 1000][:103]) == list(range(103))
    with pytest.raises(sk.StateError, match="version 1, so load it that way and save it again"):
        after.load_state_dict(before.state_dict() | {"version": 1, "streams": []})


def test_a_stream_with_other_samples_needs_another_name(numbers):
    whole = sk.StreamingDataset(numbers(103))
    next(iter(before := mix([sk.Stream(whole.subset(range(50)))])))
    with pytest.raises(sk.StateError, match="a Stream with a new `name`"):
        mix([sk.Stream(whole.subset(range(40, 80)))], on_change="continue").load_state_dict(
            before.state_dict()
        )
    after = mix([sk.Stream(whole.subset(range(40, 80)), name="harder")], on_change="continue")
    after.load_state_dict(before.state_dict())
    assert sorted((flat(ids(after)) + flat(ids(after)))[:40]) == list(range(40, 80))


def test_a_stream_that_has_grown_finishes_its_pass_first(tmp_path):
    before = mix([sk.Stream(write_numbers(tmp_path, 40))])
    seen, state = flat(ids(itertools.islice(batches := iter(before), 3))), before.state_dict()
    after = mix([sk.Stream(write_numbers(tmp_path, 20, first=40, mode="append"))], on_change="continue")
    after.load_state_dict(state)
    rest = flat(flat(ids(after) for _ in range(2)))
    assert rest[:28] == flat(ids(batches)) and sorted(seen + rest[:28]) == list(range(40))
    assert sorted(rest[28:88]) == list(range(60))


def test_a_weighted_stream_finishes_its_draw_first(numbers):
    def balanced(epoch_size):
        view = sk.StreamingDataset(numbers(24), on_change="continue").balanced([0] * 20 + [1] * 4, epoch_size)
        return sk.StreamingDataLoader(view, 4)

    before, after = balanced(40), balanced(16)
    next(batches := iter(before))
    after.load_state_dict(before.state_dict())
    rest = flat(flat(ids(after) for _ in range(4)))
    assert rest[:36] == flat(ids(batches)) and Counter(n >= 20 for n in rest[36:52]) == {False: 8, True: 8}


SIZES = (37, 12, 24)
MIXES = st.tuples(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 5)), min_size=1, unique_by=lambda pair: pair[0]),
    st.integers(12, 90),
)
EVENTS = st.one_of(
    st.tuples(st.just("read"), st.integers(1, 30)),
    st.tuples(st.just("break"), st.none()),
    st.tuples(st.just("peek"), st.none()),
    st.tuples(st.just("skip"), st.integers(0, 9)),
    st.tuples(st.just("resume"), st.tuples(st.integers(1, 3), st.integers(2, 5))),
    st.tuples(st.just("change"), MIXES),
    st.tuples(st.just("rebuild"), st.none()),
)


class History:
    """Ranks that go through events together, and a record of every step that was served or passed over.

    The model is that each stream is one series of whole passes. An epoch that is abandoned has the rest of
    its samples passed over, as `skip` does, so that no epoch depends on what was read before it.
    """

    def __init__(self, numbers, mix, shuffle):
        self.folders = [numbers(size, 4, 4, 1000 * stream) for stream, size in enumerate(SIZES)]
        self.mix, self.shuffle, self.topology, self.steps = mix, shuffle, (1, 4), []
        self.open()

    def group(self, ranks, batch_size, state):
        weights, epoch_size = self.mix
        streams = [sk.Stream(self.folders[stream], proportion=weight) for stream, weight in weights]
        options = {"epoch_size": epoch_size, "on_change": "continue", "shuffle": self.shuffle}
        group = loaders(None, ranks, batch_size, streams=streams, shuffle_window=4, **options)
        for loader in group if state else ():
            loader.load_state_dict(json.loads(state))
        return group

    def open(self, state=None):
        self.loaders, self.iterators = self.group(*self.topology, state), None

    def state(self):
        (state,) = {json.dumps(loader.state_dict()) for loader in self.loaders}
        return state

    def read(self, steps):
        """Returns whether the epoch ended."""
        self.iterators = self.iterators or [iter(loader) for loader in self.loaders]
        served = global_batches([list(itertools.islice(batches, steps)) for batches in self.iterators])
        self.steps += served
        self.iterators = self.iterators if len(served) == steps else None
        return len(served) < steps

    def pass_over(self, steps, epochs):
        """Note what a copy of the loaders serves."""
        copies = self.group(*self.topology, self.state())
        for loader in copies:
            loader.set_epoch(loader.state_dict()["epoch"])
        served = flat(global_batches(copies) for _ in range(epochs))
        self.steps += served[:steps]

    def do(self, event, argument):
        if event == "read":
            self.read(argument)
        elif event == "peek":
            self.do("break", None), self.read(1), self.do("break", None)
        elif event == "break" and self.iterators:
            self.pass_over(None, 1)
            self.iterators = None
            for loader in self.loaders:  # a state says where the break came, so go on as the loop would
                loader.set_epoch(loader.state_dict()["epoch"] + 1)
        elif event == "skip":
            self.pass_over(argument, 1 + argument)
            for loader in self.loaders:
                loader.skip(argument)
            self.iterators = self.iterators if not argument else None
        elif event in ("resume", "change"):
            state = self.state()
            setattr(self, "topology" if event == "resume" else "mix", argument)
            self.open(state)
        elif event == "rebuild" and self.read(1000):
            self.loaders = [sk.StreamingDataLoader(each.dataset, each.batch_size) for each in self.loaders]


@pytest.mark.filterwarnings("ignore:.*are repeated at the end")
@settings(max_examples=60)
@given(MIXES, st.booleans(), st.lists(EVENTS, min_size=4, max_size=12))
def test_nothing_is_lost_and_nothing_comes_again_before_its_pass_has_ended(numbers, first, shuffle, events):
    history = History(numbers, first, shuffle)
    for event in events:
        history.do(*event)
    history.do("change", ([(0, 1), (1, 1), (2, 1)], 120))
    history.read(1000), history.read(1000)
    counts = Counter()
    for step in history.steps:
        counts.update(step)
        for stream, size in enumerate(SIZES):
            times = [counts[1000 * stream + number] for number in range(size)]
            assert max(times) - min(times) <= 1
    assert len(counts) == sum(SIZES)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("validation_is_rebuilt", [False, True])
def test_validation_between_epochs_takes_nothing_from_training(numbers, shuffle, validation_is_rebuilt):
    train, val = sk.StreamingDataset(numbers(SAMPLES), shuffle=shuffle).random_split([20, 4])
    train, checking = train.with_options(epoch_size=5), sk.StreamingDataLoader(val, 2)
    served = []
    for _ in range(4):
        served += flat(ids(sk.StreamingDataLoader(train, 5)))
        list(sk.StreamingDataLoader(val, 2) if validation_is_rebuilt else checking)
    assert len(set(served)) == 20


def test_a_loader_that_lags_brings_no_epoch_back(numbers):
    train, val = sk.StreamingDataset(numbers(SAMPLES), shuffle=True).random_split([20, 4])
    checking, orders = sk.StreamingDataLoader(val, 2), set()
    for epoch in range(6):
        orders.add(tuple(flat(ids(sk.StreamingDataLoader(train, 5)))))
        list(checking if epoch % 2 else ())
    assert len(orders) == 6


def test_a_mix_of_views_that_is_built_in_the_loop_goes_on(numbers):
    a, b = sk.StreamingDataset(numbers(SAMPLES)).random_split([12, 12])
    mixes = (sk.StreamingDataset(streams=[sk.Stream(a), sk.Stream(b)], epoch_size=8) for _ in range(3))
    served = [number for mix in mixes for number in flat(ids(sk.StreamingDataLoader(mix, 4)))]
    assert sorted(served) == list(range(SAMPLES))


def test_other_options_and_later_loaders_keep_what_was_loaded(numbers):
    saving = sk.StreamingDataLoader(
        sk.StreamingDataset(numbers(SAMPLES), shuffle=True, shuffle_seed=3), BATCH
    )
    batches = iter(saving)
    next(batches)
    dataset = sk.StreamingDataset(numbers(SAMPLES))
    dataset.load_state_dict(saving.state_dict())
    resumed = sk.StreamingDataLoader(dataset.with_options(transform=dict), BATCH)
    assert ids(resumed) == ids(batches)
    assert ids(sk.StreamingDataLoader(dataset.with_options(), BATCH)) == ids(saving)
