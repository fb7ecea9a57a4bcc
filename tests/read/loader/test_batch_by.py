"""`batch_by`: what a batch has, and that the promises hold all the same."""

import io
import json
import random
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import streamkit as sk
from tests.support.extras import need_module
from tests.support.http_store import http_store
from tests.support.reading import flat, ids, loaders, size_of

COUNT = 6000
LENGTHS = np.random.default_rng(0).lognormal(4, 1, COUNT).clip(1, 1024).astype(int)
uneven_ends = pytest.mark.filterwarnings("ignore:.*(repeated|left out|dropped)")


def write_texts(out, lengths, size_limit="64KB", first=0, **options):
    with sk.MDSWriter(out, size_limit=size_limit, **options) as writer:
        for number, length in enumerate(lengths, first):
            tokens = np.full(length, number % 251, np.uint8)
            writer.write({"key": f"text {number}", "id": number, "label": number % 7, "tokens": tokens})
    return out


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("texts"), LENGTHS)


def ranks_of(data, ranks, size, batch_by, **options):
    return loaders(data, ranks, size, loader={"batch_by": batch_by}, **{"columns": ["id"]} | options)


def padding(batches):
    return 1 - LENGTHS[flat(batches)].sum() / sum(len(batch) * LENGTHS[batch].max() for batch in batches)


def test_by_length_pads_little_mixes_long_and_short_and_changes_companions(texts):
    dataset = sk.StreamingDataset(texts, shuffle=True)
    loader = sk.StreamingDataLoader(dataset, 16, pad=True, batch_by=sk.ByLength("tokens"))
    batches = list(loader)
    first, second = ids(batches), ids(loader)
    assert padding(ids(sk.StreamingDataLoader(dataset, 16, pad=True))) > 0.65
    assert padding(first) <= 0.05 and sorted(flat(first)) == sorted(flat(second)) == list(range(COUNT))
    widths = [batch["tokens"].shape[1] for batch in batches]
    assert widths == [LENGTHS[batch].max() for batch in first]
    assert abs(np.corrcoef(np.log(widths[1:]), np.log(widths[:-1]))[0, 1]) < 0.2
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < len(first) / 20


def test_the_ranks_of_a_step_have_similar_lengths(texts):
    by_rank = [ids(loader) for loader in ranks_of(texts, 3, 8, sk.ByLength("tokens_length"))]
    widths = np.array([[LENGTHS[batch].max() for batch in batches] for batches in by_rank])
    assert widths.sum() / (3 * widths.max(axis=0).sum()) > 0.9


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_budget_is_kept_and_mostly_data(texts, ranks):
    by_rank = ranks_of(texts, ranks, 256, sk.ByLength("tokens", max_total=2048))
    batches = flat(map(ids, by_rank))
    assert max(len(batch) * LENGTHS[batch].max() for batch in batches) <= 2048
    assert LENGTHS.sum() / (2048 * len(batches)) >= 0.9


def test_runs_share_a_value_and_a_batch_has_many(texts):
    batches = ids(ranks_of(texts, 2, 16, sk.ByValue("label", each=4))[1])
    runs = [{i % 7 for i in batch[at : at + 4]} for batch in batches for at in range(0, len(batch), 4)]
    assert np.mean([len(run) == 1 for run in runs]) >= 0.95
    assert np.mean([len({i % 7 for i in batch}) for batch in batches]) > 3.5


def test_each_batch_can_come_from_one_stream(texts, tmp_path):
    other = write_texts(tmp_path, LENGTHS[:900], first=COUNT)
    streams = [sk.Stream(texts, name="a", choose=2100), sk.Stream(other, name="b")]
    mix = sk.StreamingDataset(streams=streams, shuffle=True, columns=["id"])
    batches = list(sk.StreamingDataLoader(mix, 16, batch_by=sk.ByValue("stream")))
    assert all(len(set(batch["stream"])) == 1 for batch in batches)
    assert Counter(flat(batch["stream"] for batch in batches)) == {"a": 2100, "b": 900}


def random_plan(draw, lengths):
    return draw.choice(
        [
            sk.ByLength(lengths),
            sk.ByLength(lengths, max_total=int(lengths.max() * draw.choice([1, 2, 8]))),
            sk.ByValue(lengths % draw.choice([2, 9]), each=2),
            sk.ByValue(lengths % draw.choice([2, 5])),
        ]
    )


@uneven_ends
@pytest.mark.parametrize("seed", range(60))
def test_the_promises_hold_over_lengths_plans_ranks_and_resumes(texts, seed):
    draw, generator = random.Random(seed), np.random.default_rng(seed)
    chosen = np.sort(generator.choice(COUNT, draw.choice([5, 40, 700, 2500]), replace=False))
    lengths = generator.lognormal(3, draw.choice([0, 0.3, 1.2]), len(chosen)).astype(int) + 1
    batch_by, shuffle = random_plan(draw, lengths), draw.random() < 0.8

    def job(ranks, size, state=None):
        found = []
        for rank in range(ranks):
            dataset = sk.StreamingDataset(texts, shuffle=shuffle, columns=["id"], world=sk.World(rank, ranks))
            found.append(sk.StreamingDataLoader(dataset.subset(chosen), size, batch_by=batch_by))
            if state:
                found[-1].load_state_dict(json.loads(json.dumps(state)))
        return found

    def steps(by_rank, count=None):
        """With the state after them, which every rank agrees on."""
        iterators = list(map(iter, by_rank))
        taken = list(zip(*(ids(islice(iterator, count)) for iterator in iterators), strict=True))
        state, *others = [loader.state_dict() for loader in by_rank]
        assert all(other == state for other in others) and len(json.dumps(state)) < 1000
        for loader in by_rank:
            loader.close()
        return taken, state

    def check_once(taken):
        """Only an epoch's last step may repeat samples, for ranks that would have none."""
        assert sorted(set(flat(flat(taken)))) == chosen.tolist()
        assert max(Counter(flat(flat(taken[:-1]))).values(), default=1) == 1

    shape = draw.randint(1, 3), draw.choice([2, 4, 8])
    whole = job(*shape)
    length = len(whole[0])
    epochs = [steps(whole)[0] for _ in range(2)]
    for epoch in epochs:
        assert len(epoch) == length == len(whole[0])
        check_once(epoch)
        assert all(0 < len(batch) <= shape[1] for batch in flat(epoch))
        if limit := getattr(batch_by, "max_total", None):
            assert all(len(b) * lengths[np.searchsorted(chosen, b)].max() <= limit for b in flat(epoch))
    stop = draw.randrange(length)
    assert sorted(chosen[whole[0].samples_at(stop, 1)]) == sorted(flat(epochs[1][stop]))
    skipping = job(*shape)
    for loader in skipping:
        loader.skip(stop)
    assert steps(skipping, 3)[0] == epochs[0][stop : stop + 3]

    taken, state = steps(job(*shape), stop)
    resumed = job(*shape, state)
    assert taken + steps(resumed)[0] == epochs[0] and steps(resumed, 3)[0] == epochs[1][:3]

    for count in (draw.choice([1, 3, 70]), draw.choice([1, 5]), None):
        if (state["epoch"], state["position"]) < (0, len(chosen)):
            more, state = steps(job(draw.randint(1, 4), draw.choice([2, 6, 16]), state), count)
            taken += more
    check_once(taken)


@pytest.mark.parametrize("batch_by", [sk.ByLength("tokens"), sk.ByLength("tokens", 2048)], ids=str)
def test_mixes_and_weights_keep_their_samples_and_their_length(texts, tmp_path, batch_by):
    other = write_texts(tmp_path, LENGTHS[:900] // 3 + 1, first=COUNT)
    streams = [sk.Stream(texts, proportion=0.6), sk.Stream(other, proportion=0.4)]
    mix = sk.StreamingDataset(streams=streams, shuffle=True, epoch_size=3000, columns=["id"])
    view = sk.StreamingDataset(texts, shuffle=True, columns=["id"]).weighted("label", epoch_size=2000)
    for dataset in (mix, view):
        plain, loader = (sk.StreamingDataLoader(dataset, 32, batch_by=by) for by in (None, batch_by))
        for _ in range(4):
            length, batches = len(loader), ids(loader)
            assert len(batches) == length == len(loader)
            assert sorted(flat(batches)) == sorted(flat(ids(plain)))


def test_workers_give_the_same_batches(texts):
    by = sk.ByLength("tokens", 2048)
    (alone,), (helped,) = (ranks_of(texts, 1, 64, by, workers=workers) for workers in (0, 2))
    with closing(helped):
        assert ids(alone) == ids(helped)


@pytest.mark.parametrize("batch_by", [sk.ByLength("tokens"), sk.ByLength("tokens", 2048)], ids=str)
def test_a_quarter_of_a_cache_is_enough_to_download_once(tmp_path, batch_by):
    data = write_texts(tmp_path / "data", np.tile(LENGTHS, 5), "32KB")
    with http_store(data) as server:
        options = {"shuffle": True, "shuffle_window": 8, "cache_limit": size_of(data) // 4}
        dataset = sk.StreamingDataset(server.url, columns=["id"], **options)
        with closing(sk.StreamingDataLoader(dataset, 16, batch_by=batch_by)) as loader:
            loader.prefetch_next_epoch = False
            assert len(flat(ids(loader))) == 5 * COUNT
        assert server.shard_bytes <= 1.02 * size_of(data)


def test_a_state_within_a_stretch_says_when_the_rule_may_change(texts):
    (loader,), (plain,) = ranks_of(texts, 1, 8, sk.ByLength("tokens")), ranks_of(texts, 1, 16, None)
    iterator = iter(loader)
    taken = ids(islice(iterator, 10))
    with pytest.raises(sk.StateError, match=r"ByLength.*saved 365 step\(s\) later"):
        plain.load_state_dict(loader.state_dict())
    (changed,) = ranks_of(texts, 1, 8, sk.ByLength(LENGTHS[::-1]))
    with pytest.raises(sk.StateError):
        changed.load_state_dict(loader.state_dict())
    taken += ids(islice(iterator, 365))
    plain.load_state_dict(loader.state_dict())
    iterator = iter(plain)
    taken += ids(islice(iterator, 7))
    (again,) = ranks_of(texts, 1, 16, sk.ByLength("tokens"))
    again.load_state_dict(plain.state_dict())
    assert sorted(flat(taken + ids(again))) == list(range(COUNT))


def test_errors_name_the_sample_or_the_remedy(tmp_path):
    dataset = sk.StreamingDataset(write_texts(tmp_path, [3, 0, 50, 4]))

    def read(view, batch_by):
        return sorted(flat(ids(sk.StreamingDataLoader(view, 4, pad=True, batch_by=batch_by))))

    with pytest.raises(sk.ConfigError, match="sample 1 .key 'text 1'.*`filter`"):
        read(dataset, sk.ByLength("tokens"))
    some = dataset.filter(pc.field("tokens_length") > 0)
    with pytest.raises(sk.ConfigError, match="'text 2'. has 50. Raise it to 50"):
        read(some, sk.ByLength("tokens", max_total=49))
    assert read(some, sk.ByLength("tokens", max_total=50)) == [0, 2, 3]
    with pytest.raises(sk.ConfigError, match="tokens_length"):
        read(some, sk.ByLength("words"))
    with pytest.raises(sk.ConfigError, match="needs numbers"):
        read(some, sk.ByLength("key"))
    with pytest.raises(sk.ConfigError, match="runs of 3. Give a multiple"):
        read(some, sk.ByValue("label", each=3))
    with pytest.raises(sk.ConfigError, match="Give a ByLength"):
        read(some, "tokens")


@pytest.mark.parametrize(
    ("format", "subtype"),
    [("WAV", "PCM_16"), ("WAV", "FLOAT"), ("FLAC", None), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None)],
)
def test_a_sounds_duration_is_in_the_catalog(tmp_path, format, subtype):
    soundfile, seconds = need_module("soundfile"), [0.5, 2.25, 1.0, 2.0]
    with sk.MDSWriter(tmp_path) as writer:
        for number, length in enumerate(seconds):
            wave = np.sin(np.arange(int(16_000 * length)) / 9)[:, None].repeat(1 + number % 2, 1) / 2
            soundfile.write(file := io.BytesIO(), wave, 16_000, subtype, format=format)
            writer.write({"id": number, "audio": file.getvalue()})
    dataset = sk.StreamingDataset(tmp_path)
    tolerance = 0.15 if format == "MP3" else 1e-6  # its frames begin and end with silence
    assert dataset.catalog()["audio_duration"].to_pylist() == pytest.approx(seconds, abs=tolerance)
    for name in ("audio", "duration"):
        batches = ids(sk.StreamingDataLoader(dataset, 4, batch_by=sk.ByLength(name, max_total=4.9)))
        assert sorted(map(sorted, batches)) == [[0, 2], [1, 3]]


SHAPES = [(96, 72), (72, 96), (96, 64), (96, 54), (80, 80), (64, 96), (90, 72)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Each is black with a white square, which its mask and its box mark."""
    out = tmp_path_factory.mktemp("photos")
    with sk.MDSWriter(out) as writer:
        for number in range(280):
            width, height = SHAPES[number % 7]
            mask = np.zeros((height, width), np.uint8)
            mask[20:40, 30:50] = 15
            boxes = tv_tensors.BoundingBoxes([[30.0, 20, 50, 40]], format="XYXY", canvas_size=(height, width))
            photo = Image.fromarray(mask * 17).convert("RGB")
            writer.write({"id": number, "image": photo, "mask": tv_tensors.Mask(mask), "boxes": boxes})
    return out


@pytest.mark.parametrize("options", [{"decode_images": "tensor"}, {"transform": v2.ToImage()}], ids=str)
def test_photos_come_in_buckets_with_their_masks_and_boxes(photos, options):
    dataset = sk.StreamingDataset(photos, shuffle=True, **options)
    batches, kept = list(sk.StreamingDataLoader(dataset, 4, batch_by=sk.ByAspect("image", 128, 8))), []
    for batch in batches:
        height, width = batch["image"].shape[-2:]
        assert width % 8 == height % 8 == 0 and 0.85 < width * height / 128**2 <= 1
        assert batch["mask"].unique().tolist() == [0, 15]
        for number, photo, mask, (box,) in zip(
            *map(batch.get, ["id", "image", "mask", "boxes"]), strict=True
        ):
            ratio = SHAPES[number % 7][0] / SHAPES[number % 7][1] / (width / height)
            kept.append(min(ratio, 1 / ratio))
            for marked in (photo[0] > 127, mask.squeeze() > 0):
                rows, columns = torch.nonzero(marked).T
                edges = torch.tensor([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                assert (edges - box).abs().max() <= 1.5
    assert len(kept) == 280 and np.mean(kept) > 0.9


def test_an_images_name_stands_for_its_width(photos):
    dataset = sk.StreamingDataset(photos, shuffle=True, columns=["id", "image"])
    batches = ids(sk.StreamingDataLoader(dataset, 4, pad=True, batch_by=sk.ByLength("image")))
    assert np.mean([len({SHAPES[i % 7][0] for i in batch}) == 1 for batch in batches]) > 0.85


def test_arrays_of_one_length_and_lengths_at_the_budget(texts, tmp_path):
    fixed = write_texts(tmp_path, [30] * 80, first=COUNT)
    for streams in ([fixed], [fixed, texts]):
        mix = sk.StreamingDataset(streams=list(map(sk.Stream, streams)), shuffle=True, columns=["id"])
        assert len(flat(ids(sk.StreamingDataLoader(mix, 16, batch_by=sk.ByLength("tokens"))))) == mix.size
    by = sk.ByLength(np.full(80, 15.6, np.float32), max_total=15.6)
    assert len(ids(sk.StreamingDataLoader(sk.StreamingDataset(fixed), 4, batch_by=by))) == 80


def test_short_epochs_in_stored_order_allow_for_the_longest_samples(texts):
    dataset = sk.StreamingDataset(texts, epoch_size=600, columns=["id"])
    loader = sk.StreamingDataLoader(dataset, 32, batch_by=sk.ByLength(np.sort(LENGTHS), max_total=2048))
    epochs = [ids(loader) for _ in range(10)]
    assert {*map(len, epochs)} == {len(loader)} and sorted(flat(flat(epochs))) == list(range(COUNT))


def test_a_shard_of_other_sounds_leaves_the_durations_and_a_photo_has_none(tmp_path):
    soundfile = need_module("soundfile")
    for mode, format in (("create", "WAV"), ("append", "AIFF")):
        soundfile.write(file := io.BytesIO(), np.zeros(8000), 16_000, format=format)
        with sk.MDSWriter(tmp_path, mode=mode) as writer:
            writer.write({"audio": file.getvalue(), "photo": b"RIFF\0\0\0\0WEBPVP8 "})
    assert sk.StreamingDataset(tmp_path).catalog().to_pydict() == {"audio_duration": [0.5, None]}
