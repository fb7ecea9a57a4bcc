"""`pack`: every token comes once, in rows that transformers takes as they are."""

from collections import Counter
from contextlib import closing
from itertools import islice, pairwise

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import streamkit as sk
from tests.support.http_store import http_store
from tests.support.reading import flat, size_of, unchanged

ROW, STRIDE = 256, 10_000
LENGTHS = np.random.default_rng(0).lognormal(3.5, 1, 3000).astype(int) + 1


def write_documents(out, lengths, first=0, form=np.asarray, size_limit="600KB", **others):
    """A token says which document it is in, and where."""
    with sk.MDSWriter(out, size_limit=size_limit) as writer:
        for number, length in enumerate(lengths, first):
            tokens = (number + 1) * STRIDE + np.arange(length)
            made = {name: make(tokens) for name, make in others.items()}
            writer.write({"id": number, "tokens": form(tokens), **made})
    return out


def tokens_of(lengths, numbers=None):
    numbers = range(len(lengths)) if numbers is None else numbers
    return flat(range((n + 1) * STRIDE, (n + 1) * STRIDE + lengths[n]) for n in numbers)


def real(batches):
    return [token for batch in batches for token in batch["input_ids"].ravel().tolist() if token]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("documents"), LENGTHS)


@pytest.mark.parametrize("cut", [False, True])
def test_rows_are_full_and_hold_each_token_once_with_other_companions_in_each_epoch(documents, cut):
    packed = sk.StreamingDataset(documents, shuffle=True).pack("tokens", ROW, cut=cut)
    loader = sk.StreamingDataLoader(packed, 8)
    companions = []
    for _ in range(3):
        batches = list(loader)
        assert len(batches) == len(loader) and sorted(real(batches)) == tokens_of(LENGTHS)
        rows = torch.cat([batch["input_ids"] for batch in batches]) // STRIDE
        assert rows.shape == (packed.size, ROW) and (rows > 0).float().mean() >= 0.99
        companions.append({frozenset(row) - {0} for row in rows.tolist()})
        pieces = Counter(flat(set(row) - {0} for row in rows.tolist()))
        assert cut or [pieces[n + 1] for n in range(len(LENGTHS))] == (-(-LENGTHS // ROW)).tolist()
    assert all(len([row for row in a & b if len(row) > 1]) < len(a) / 5 for a, b in pairwise(companions))


def test_a_batch_marks_where_each_document_begins(tmp_path):
    (batch,) = sk.StreamingDataLoader(
        sk.StreamingDataset(write_documents(tmp_path, [2, 4, 3])).pack("tokens", 6), 2
    )
    assert batch["input_ids"].tolist() == [
        [10000, 10001, 20000, 20001, 20002, 20003],
        [30000, 30001, 30002, 0, 0, 0],
    ]
    assert batch["labels"].tolist() == [
        [-100, 10001, -100, 20001, 20002, 20003],
        [-100, 30001, 30002, -100, -100, -100],
    ]
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 2, 3], [0, 1, 2, 0, 1, 2]]
    assert {batch[name].dtype for name in ("input_ids", "labels", "position_ids")} == {torch.int64}
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 2, 6, 9, 12]
    assert batch["cu_seq_lens_q"].dtype == torch.int32 and "attention_mask" not in batch
    assert (batch["max_length_q"], batch["max_length_k"], batch["use_cache"]) == (4, 4, False)


@pytest.mark.parametrize(
    "form",
    [np.ndarray.tolist, np.uint32, np.int32, np.uint64, torch.tensor],
    ids=["list", "uint32", "int32", "uint64", "tensor"],
)
@pytest.mark.parametrize("lengths", [[5, 9, 3, 20], [4, 4, 4]])
def test_companions_are_packed_alongside_from_lists_and_arrays(tmp_path, form, lengths):
    others = {
        "labels": lambda tokens: np.where(tokens % 2, tokens, -100).tolist(),
        "weight": lambda tokens: (tokens % 4 / 4).astype(np.float32),
        "attention_mask": lambda tokens: [1] * len(tokens),
    }
    packed = sk.StreamingDataset(write_documents(tmp_path, lengths, form=form, **others)).pack("tokens", 8)
    (batch,) = sk.StreamingDataLoader(packed, 64)
    tokens, is_counted = batch["input_ids"], (batch["input_ids"] % 2 > 0) & (batch["position_ids"] > 0)
    assert sorted(real([batch])) == tokens_of(lengths) and "attention_mask" not in batch
    assert torch.equal(batch["labels"], torch.where(is_counted, tokens, -100))
    assert torch.equal(batch["weight"], tokens % 4 / 4)


@pytest.mark.parametrize("cut", [False, True])
def test_a_resume_is_exact_on_any_ranks_and_samples_at_names_the_rows(documents, cut):
    def job(ranks, size, state=None, workers=0):
        for rank in range(ranks):
            dataset = sk.StreamingDataset(documents, shuffle=True, world=sk.World(rank, ranks))
            packed = dataset.pack("tokens", ROW, cut).with_options(transform=unchanged if workers else None)
            with closing(sk.StreamingDataLoader(packed, size, num_workers=workers)) as loader:
                loader.load_state_dict(state) if state else loader.set_epoch(1)
                yield loader

    for loader in job(1, 6):
        unbroken = list(loader)
        assert real(loader.dataset[loader.samples_at(4, 1)]) == real(unbroken[4:5])
    for loader in job(1, 6):
        taken, state = real(islice(loader, 9)), loader.state_dict()
    assert flat(map(real, job(1, 6, state, workers=2))) == real(unbroken[9:])
    assert sorted(taken + flat(map(real, job(3, 5, state)))) == tokens_of(LENGTHS)
    other = sk.StreamingDataset(documents, shuffle=True).pack("tokens", ROW + 1, cut)
    with pytest.raises(sk.StateError):
        sk.StreamingDataLoader(other, 6).load_state_dict(state)


def test_packed_views_mix_by_their_tokens(documents, tmp_path):
    short = sk.StreamingDataset(write_documents(tmp_path, [4] * 6400, first=5000)).pack("tokens", ROW)
    some = sk.StreamingDataset(documents).filter(pc.field("id") >= 2000).pack("tokens", ROW)
    assert sorted(real(sk.StreamingDataLoader(some, 8))) == tokens_of(LENGTHS, range(2000, 3000))
    streams = [sk.Stream(some, proportion=0.7), sk.Stream(short, proportion=0.3)]
    tokens = np.array(real(sk.StreamingDataLoader(sk.StreamingDataset(streams=streams, shuffle=True), 8)))
    assert np.mean(tokens > 5000 * STRIDE) == pytest.approx(0.3, abs=0.01)
    with pytest.raises(sk.ConfigError, match="Packed streams mix only"):
        sk.StreamingDataset(streams=[sk.Stream(some), sk.Stream(documents)])


def test_a_quarter_of_a_cache_is_enough_to_download_once(tmp_path):
    data = write_documents(tmp_path / "data", LENGTHS, size_limit="16KB")
    with http_store(data) as server:
        options = {"shuffle": True, "shuffle_window": 8, "cache_limit": size_of(data) // 4}
        packed = sk.StreamingDataset(server.url, **options).pack("tokens", ROW)
        with closing(sk.StreamingDataLoader(packed, 8)) as loader:
            loader.prefetch_next_epoch = False
            assert sorted(real(loader)) == tokens_of(LENGTHS)
        assert server.shard_bytes <= 1.02 * size_of(data)


def test_errors_name_the_sample_and_their_advice_works(tmp_path):
    data = write_documents(tmp_path, [3, 0, 5], answer=lambda tokens: tokens[:3])
    with pytest.raises(sk.ConfigError, match="'id' is none.*tokens_length"):
        sk.StreamingDataset(data).pack("id", 8)
    with pytest.raises(sk.ConfigError, match="Sample 1 .* no tokens.*filter"):
        sk.StreamingDataset(data).pack("tokens", 8)
    some = sk.StreamingDataset(data).filter(pc.field("tokens_length") > 0)
    with pytest.raises(sk.ConfigError, match="Sample 2 .* 5 token.* 3 in 'answer'.*`columns`"):
        some.pack("tokens", 8)
    packed = some.with_options(columns=["tokens"]).pack("tokens", 8)
    assert sorted(real(packed[:])) == tokens_of([3, 0, 5])
    for refused in (
        lambda: packed.random_split([0.5, 0.5]),
        packed.catalog,
        lambda: packed.pack("labels", 4),
    ):
        with pytest.raises(sk.ConfigError, match="then pack each part"):
            refused()


def test_padded_documents_and_fractions_are_refused(tmp_path):
    padded = write_documents(tmp_path / "a", [3], attention_mask=lambda tokens: [1, 1, 0])
    with pytest.raises(sk.SampleError, match="Sample 0 .* without padding"):
        sk.StreamingDataset(padded).pack("tokens", 8)[0]
    with pytest.raises(sk.SampleError, match="whole numbers in 'tokens'"):
        sk.StreamingDataset(write_documents(tmp_path / "b", [3], form=np.float32)).pack("tokens", 8)[0]


def test_chosen_rows_keep_their_documents(documents):
    rows = sk.StreamingDataset(documents, shuffle=True).pack("tokens", ROW)
    loader = sk.StreamingDataLoader(rows.subset(range(0, 200, 2)), 8)
    assert sorted(real(loader)) == sorted(real(loader)) == sorted(real(rows[0:200:2]))
    with pytest.raises(sk.ConfigError, match=r"Use `dataset\[numbers\]`"):
        rows.subset(sk.StreamingDataLoader(rows, 8).samples_at(0, epoch=1))


def test_no_collation_loses_the_documents_edges(documents):
    rows = sk.StreamingDataset(documents).pack("tokens", ROW)
    with pytest.raises(sk.ConfigError, match="Use streamkit.StreamingDataLoader"):
        next(iter(torch.utils.data.DataLoader(rows, 2)))
    batch = next(iter(sk.StreamingDataLoader(rows, 2, collate_fn=torch.utils.data.default_collate)))
    assert batch["use_cache"] is False and batch["cu_seq_lens_q"][-1] == 2 * ROW
