"""Reading from the Hugging Face Hub."""

import sys
import time

import pytest

import streamkit as sk
from streamkit.stores import open_store
from tests.stores.hub import FORMER_NAME, REPOSITORY, TOKEN, hub_server
from tests.support.extras import need_module
from tests.support.proxy import Reply
from tests.support.reading import write_foreign

pytestmark = pytest.mark.colab

URL = f"hf://datasets/{REPOSITORY}"


@pytest.fixture
def hub():
    with hub_server() as hub:
        hub.options = {"endpoint": hub.endpoint, "token": False}
        yield hub


@pytest.fixture
def no_hub_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)


def ids(url, options, workers=0, **arguments):
    dataset = sk.StreamingDataset(url, storage_options=options, transform=dict, **arguments)
    return [
        n for batch in sk.StreamingDataLoader(dataset, 8, num_workers=workers) for n in batch["id"].tolist()
    ]


@pytest.mark.usefixtures("no_hub_package")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_public_dataset_streams_with_one_download_for_each_shard(hub, numbers, workers):
    hub.push(numbers(40), "train/")
    assert ids(URL, {"endpoint": hub.endpoint}, workers, split="train") == list(range(40))
    assert len(hub.cdn_requests) == len(list(numbers(40).glob("*.mds")))
    with pytest.raises(sk.NotFoundError, match="holds train"):
        sk.StreamingDataset(URL, storage_options=hub.options)


@pytest.mark.parametrize(
    ("url", "revision"),
    [
        (f"{URL}/a b#é/", "main"),
        (f"{URL}@v1.0/a b#é", "v1.0"),
        (f"{URL}@refs/pr/3/a b#é", "refs/pr/3"),
        (f"{URL}@my%2Fbranch/a b#é", "my/branch"),
        (f"hf://datasets/{FORMER_NAME}/a b#é", "main"),
    ],
)
def test_each_kind_of_address_is_listed_described_and_read(hub, url, revision):
    files = {"x.bin": b"large", "notes.txt": b"small", "deep/er/50%.bin": b"deeper"}
    hub.revisions[revision] = {f"a b#é/{name}": content for name, content in files.items()} | {"other": b""}
    hub.page_size = 2
    store = open_store(url, hub.options)
    entries = list(store.entries())
    assert {entry.name: store.read(entry.name) for entry in entries} == files
    assert entries == [store.stat(entry.name) for entry in entries]
    assert {entry.name for entry in store.entries(recursive=False)} == {"x.bin", "notes.txt", "deep/"}
    assert store.child("deep").read_range("er/50%.bin", 1, 4) == b"eep"
    assert not store.exists("deep") and not list(store.child("missing").entries())


def test_a_shard_without_a_hash_is_cached_until_a_commit_changes_it(hub, tmp_path):
    for first in (0, 1000):
        hub.push(write_foreign(tmp_path / "set", 40, offset=first))
        assert ids(URL, hub.options) == list(range(first, first + 40))
    hub.cdn_requests.clear()
    assert ids(URL, hub.options) == list(range(1000, 1040))
    assert not hub.cdn_requests


def test_a_repository_of_files_is_a_source(hub, out):
    hub.revisions["main"] = {f"{n}.txt": b"note %d" % n for n in range(3)}
    sk.convert(URL, out, storage_options={"hf": hub.options}, workers=1, progress=False)
    assert sorted(sample["data"] for sample in sk.StreamingDataset(out)) == ["note 0", "note 1", "note 2"]


@pytest.mark.parametrize(
    "reply",
    [Reply(503, b"", (("Retry-After", "1"),)), Reply(429, b"", (("RateLimit", '"resolvers";r=0;t=1'),))],
)
def test_a_busy_hub_is_given_the_time_that_it_asks_for(hub, reply):
    hub.revisions["main"], times = {"x.bin": b"x"}, []
    hub.rule = lambda path: reply if times.append(time.monotonic()) or len(times) == 1 else None
    assert open_store(URL, hub.options).read("x.bin") == b"x"
    assert times[1] - times[0] >= 0.99


@pytest.mark.usefixtures("no_hub_package")
def test_a_token_opens_a_private_dataset_and_goes_only_to_the_hub(hub, numbers, monkeypatch):
    hub.push(numbers(16))
    hub.private = True
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with pytest.raises(sk.StoreError, match="refused.*repository's name.*HF_TOKEN"):
        ids(URL, {"endpoint": hub.endpoint})
    assert ids(URL, hub.options | {"token": TOKEN}) == list(range(16))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert open_store(URL, {"endpoint": hub.endpoint}).exists("index.json")
    assert hub.cdn_requests and not any("Authorization" in headers for *_, headers in hub.cdn_requests)


@pytest.mark.usefixtures("no_hub_package")
def test_what_cannot_be_done_says_why(hub):
    with pytest.raises(sk.ConfigError, match="hf://datasets/OWNER/NAME"):
        sk.StreamingDataset("hf://datasets/mnist", storage_options=hub.options)
    with pytest.raises(sk.ConfigError, match="not installed"):
        open_store(URL, hub.options).write("x", b"x")


def test_the_hubs_own_client_sees_in_the_test_server_what_we_see(hub):
    client = need_module("huggingface_hub")
    hub.revisions["main"], hub.page_size = {"a/x.bin": b"large", "a/b/notes.txt": b"text", "y.bin": b"y"}, 2
    api, ours = client.HfApi(hub.endpoint, token=False), open_store(URL, hub.options)
    tree = api.list_repo_tree(REPOSITORY, "a", recursive=True, repo_type="dataset")
    assert [item.path for item in tree] == ["a/x.bin", "a/b", "a/b/notes.txt"]
    for name in hub.revisions["main"]:
        url = client.hf_hub_url(REPOSITORY, name, repo_type="dataset", endpoint=hub.endpoint)
        theirs = api.get_hf_file_metadata(url=url)
        assert (name, theirs.size, theirs.etag) == ours.stat(name)[:3]


def test_the_cdns_refusals_pass(hub):
    hub.revisions["main"]["x.bin"], hub.cdn_refusals = b"large", 3
    assert open_store(URL, hub.options).read("x.bin") == b"large"


@pytest.mark.usefixtures("no_hub_package")
@pytest.mark.parametrize(("variable", "below"), [("HF_TOKEN_PATH", "token"), ("HF_HOME", "")])
def test_a_saved_token_is_found_without_the_hubs_package(hub, tmp_path, monkeypatch, variable, below):
    hub.revisions["main"]["notes.txt"], hub.private = b"small", True
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    for name in ("HF_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path / below))
    assert open_store(URL, {"endpoint": hub.endpoint}).read("notes.txt") == b"small"
