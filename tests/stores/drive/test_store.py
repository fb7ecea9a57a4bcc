"""Drive as a store: addresses, credentials, odd folders, and what each thing costs."""

import json
import multiprocessing
import pickle
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import streamkit as sk
from streamkit.stores import open_store
from tests.support.drive.files import FOLDER
from tests.support.drive.server import UNITS


def content(store):
    return {entry.name: store.read(entry.name) for entry in store.entries()}


@pytest.mark.parametrize(
    "address",
    [
        "gdrive://MyDrive/a/data",
        "gdrive://My Drive/a//data/",
        "gdrive://MyDrive/./a/data/.",
        "gdrive://{data}",
        "gdrive://{data}/",
        "gdrive://{data}?resourcekey=unused/",
        "https://drive.google.com/drive/folders/{data}/",
        "gdrive://{a}/data",
        "https://drive.google.com/drive/folders/{data}?usp=sharing",
        "https://drive.google.com/drive/u/1/folders/{a}/data",
        "https://drive.google.com/open?id={data}",
    ],
)
def test_each_kind_of_address_finds_the_folder(drive, address):
    drive.files.put("MyDrive/a/data/x", b"x")
    drive.files.put("MyDrive/a/DATA/y", b"y")
    address = address.format(
        a=drive.files.folder("MyDrive/a").id, data=drive.files.folder("MyDrive/a/data").id
    )
    store = open_store(address, {"gdrive": drive.options})
    assert content(store) == {"x": b"x"}
    assert store.url.startswith("gdrive://")


def test_a_link_to_one_file_is_that_file(drive):
    file = drive.files.put("MyDrive/all.zip", b"zip")
    store = open_store(f"https://drive.google.com/file/d/{file.id}/view?usp=drive_link", drive.options)
    assert (store.stat("").size, store.read("")) == (3, b"zip")
    with pytest.raises(sk.StoreError, match="is a file, not a folder"):
        list(store.entries())


def test_a_shared_drive_is_read_and_written_by_name_or_by_id(drive):
    for number in range(120):
        drive.files.add_shared_drive(f"Team {number}")
    open_store("gdrive://Shareddrives/Team 119/data", drive.options).write("deep/x", b"x")
    assert [path for path, _ in drive.files.walk("Team 119")] == ["data", "data/deep", "data/deep/x"]
    by_id = open_store(f"gdrive://{drive.files.folder('Team 119/data').id}", drive.options)
    assert content(by_id) == {"deep/x": b"x"}
    with pytest.raises(sk.StoreError, match="no shared drives named 'Teem'.*'Team 0'"):
        open_store("gdrive://Shareddrives/Teem", drive.options).read("x")


def test_a_resource_key_is_sent_but_never_shown(drive):
    folder = drive.files.put("MyDrive/old", mime=FOLDER, key="0-folder-secret")
    drive.files.add(folder, "x", b"x", key="0-file-secret")
    link = f"https://drive.google.com/drive/folders/{folder.id}"
    store = open_store(f"{link}?resourcekey=0-folder-secret&usp=sharing", drive.options)
    assert content(store) == {"x": b"x"}
    assert "secret" not in repr(store) + store.url_of("x")
    with pytest.raises(sk.StoreError, match="not shared with this account"):
        content(open_store(link, drive.options))


@pytest.mark.parametrize(
    "address",
    ["gdrive://", "gdrive://Shareddrives", "gdrive://my data/x", "https://drive.google.com/drive/recent"],
)
def test_a_bad_address_is_shown_the_good_forms(drive, address):
    with pytest.raises(sk.ConfigError, match="gdrive://MyDrive/path"):
        open_store(address, drive.options)


def test_dots_and_trailing_slashes_make_no_folders(drive):
    with sk.MDSWriter("gdrive://MyDrive/./x/./", storage_options=drive.options) as writer:
        writer.write({"id": 7})
    assert [path for path, file in drive.files.walk() if not file.has_content] == ["x"]
    for url, split in (("gdrive://MyDrive/x", None), ("gdrive://MyDrive/", "./x/")):
        assert list(sk.StreamingDataset(url, split=split, storage_options=drive.options)) == [{"id": 7}]
    for url, split in (("gdrive://MyDrive/y/../x", None), ("gdrive://MyDrive/y", "../x")):
        with pytest.raises(sk.ConfigError, match='y/../x.* goes through ".."'):
            sk.StreamingDataset(url, split=split, storage_options=drive.options)


def test_a_path_without_its_root_is_not_taken_for_an_empty_folder(drive):
    drive.files.put("MyDrive/data/x")
    with pytest.raises(sk.StoreError, match="nothing with the id 'data'.*gdrive://MyDrive/path"):
        list(open_store("gdrive://data", drive.options).entries())


@pytest.mark.colab
@pytest.mark.parametrize("form", ["object", "dict", "file", "default"])
def test_each_kind_of_credentials_signs_in(drive, tmp_path, monkeypatch, form):
    drive.files.put("MyDrive/x", b"x")
    key_file = drive.options_with_key_file(tmp_path)["credentials"]
    if form == "default":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key_file)
    given = {"object": drive.user(), "dict": drive.service_account(), "file": key_file, "default": None}
    store = open_store("gdrive://MyDrive", drive.options | {"credentials": given[form]})
    assert store.read("x") == pickle.loads(pickle.dumps(store)).read("x") == b"x"


def test_missing_credentials_say_how_to_sign_in_and_are_looked_for_again(drive, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "drive-key.json"))
    store = open_store("gdrive://MyDrive", {"endpoint": drive.endpoint})
    with pytest.raises(sk.StoreError, match="authenticate_user.*gcloud auth"):
        store.exists("x")
    drive.options_with_key_file(tmp_path)
    assert not store.exists("x")


@pytest.mark.parametrize(
    "options",
    [
        {"credentials": "no/such/secret.json"},
        {"credentials": json.dumps({"private_key": "secret"})},
        {"credentials": {"private_key": "secret"}},
        {"credentials": 3},
        {"quota_per_minute": "many"},
        {"quota_per_minute": 0},
        {"endpoint": "127.0.0.1"},
    ],
)
def test_a_bad_option_is_refused_by_name(drive, options):
    with pytest.raises(sk.ConfigError, match=f"`{next(iter(options))}`") as caught:
        open_store("gdrive://MyDrive", drive.options | options).read("x")
    assert "secret" not in str(caught.value)


def test_odd_names_survive(drive):
    names = ["it's", "back\\slash\\'", "é 日本", "what?a=b", "Case", "case", "100%"]
    writer = open_store("gdrive://MyDrive/it's \\ here", drive.options)
    for name in names:
        writer.write(name, name.encode())
    writer.write("empty")
    drive.files.add(drive.files.folder("MyDrive/it's \\ here"), "1/2", b"half")
    drive.files.add(drive.files.folder("MyDrive/it's \\ here"), "..", b"dots")
    expected = {name: name.encode() for name in names} | {"empty": b"", "1／2": b"half", "．．": b"dots"}
    assert content(writer) == expected
    for name, data in expected.items():
        assert open_store(writer.url, drive.options).read(name) == data


def test_namesakes_are_all_kept_unless_identical(drive, caplog):
    for name, data in [
        ("a.png", b"old"),
        ("a.png", b"new"),
        ("a (1).png", b"real"),
        ("b", b"b"),
        ("b", b"b"),
    ]:
        drive.files.put(f"MyDrive/d/{name}", data)
    drive.files.put("MyDrive/d/s/x", b"first")
    drive.files.add(drive.files.put("MyDrive/d/s", mime=FOLDER), "x", b"second")
    expected = {"a.png": b"new", "a (1).png": b"real", "a (2).png": b"old", "b": b"b"}
    expected |= {"s/x": b"first", "s (1)/x": b"second"}
    assert content(open_store("gdrive://MyDrive/d", drive.options)) == expected
    assert "'a (2).png'" in caplog.text
    for name, data in expected.items():
        assert open_store("gdrive://MyDrive/d", drive.options).read(name) == data


def test_writing_leaves_one_file_and_removing_only_fills_the_trash(drive):
    twins = [drive.files.put("MyDrive/d/a", data) for data in (b"1", b"2")]
    target = drive.files.put("MyDrive/elsewhere", b"mine")
    drive.files.shortcut("MyDrive/d/link", target)
    store = open_store("gdrive://MyDrive/d", drive.options)
    store.write("a", b"3")
    store.write("link", b"4")
    assert [(path, file.data) for path, file in drive.files.walk("MyDrive/d")] == [
        ("a", b"3"),
        ("link", b"4"),
    ]
    store.delete("a")
    assert [twin.trashed for twin in twins] == [True, True]
    store.write("a", b"5")
    assert (content(store), target.data, target.trashed) == ({"a": b"5", "link": b"4"}, b"mine", False)


def test_a_file_and_a_folder_do_not_replace_each_other(drive):
    drive.files.put("MyDrive/d/x", b"x")
    store = open_store("gdrive://MyDrive", drive.options)
    with pytest.raises(sk.StoreError, match="a folder has that name"):
        store.write("d", b"")
    with pytest.raises(sk.StoreError, match="d/x: it is not a folder"):
        store.write("d/x/y", b"")
    assert content(store) == {"d/x": b"x"}


def test_shortcuts_are_followed_and_documents_left_out(drive, caplog):
    files = drive.files
    files.add_shared_drive("Team")
    files.shortcut("MyDrive/d/file", files.put("Team/shared/x", b"x", key="0-key"))
    files.shortcut("MyDrive/d/folder", files.folder("Team/shared"))
    files.shortcut("MyDrive/d/again", files.folder("Team/shared"))
    files.shortcut("MyDrive/d/sub/loop", files.folder("MyDrive/d"))
    files.shortcut("MyDrive/way in", files.folder("MyDrive/d"))
    files.put("MyDrive/d/notes", mime="application/vnd.google-apps.document")
    files.put("MyDrive/d/binned", b"x", trashed=True)
    store = open_store("gdrive://MyDrive/way in", drive.options)
    assert content(store) == {"file": b"x", "folder/x": b"x", "again/x": b"x"}
    assert "'notes'" in caplog.text
    files.shortcut("MyDrive/d/dangling", files.put("MyDrive/gone", trashed=True))
    with pytest.raises(sk.NotFoundError, match="dangling is a shortcut to something that is gone"):
        content(store)


def test_a_broken_shortcut_to_a_folder_is_never_taken_for_an_empty_one(drive, tmp_path):
    for name in ("cat", "fox"):
        drive.files.put(f"MyDrive/d/{name}/{name}.txt", b"x")
    drive.files.shortcut("MyDrive/d/dog", drive.files.put("MyDrive/gone", mime=FOLDER, trashed=True))
    url, options = "gdrive://MyDrive/d", {"storage_options": drive.options}
    for use in (
        lambda: sk.convert(url, tmp_path / "out", workers=1, progress=False, **options),
        lambda: sk.convert(f"{url}/dog", tmp_path / "out", workers=1, progress=False, **options),
        lambda: sk.StreamingDataset(url, split="dog", **options),
        lambda: sk.MDSWriter(f"{url}/dog/train", **options),
    ):
        with pytest.raises(sk.StoreError, match="d/dog is a shortcut to something that is gone"):
            use()
    assert open_store(url, drive.options).read("cat/cat.txt") == b"x"


def test_a_broken_shortcut_does_not_take_the_name_of_what_is_there(drive):
    files = drive.files
    files.shortcut("MyDrive/d/sub", files.put("MyDrive/gone", mime=FOLDER, trashed=True))
    files.add(files.put("MyDrive/d/sub", mime=FOLDER), "a.txt", b"real")
    files.shortcut("MyDrive/d/sub/a.txt", files.put("MyDrive/gone", trashed=True))
    assert open_store("gdrive://MyDrive/d", drive.options).read("sub/a.txt") == b"real"
    store = open_store("gdrive://MyDrive/d/sub", drive.options)
    assert {entry.name: entry.size for entry in store.entries()} == {"a.txt": 4, "a (1).txt": 0}
    with pytest.raises(sk.NotFoundError, match=r"a \(1\).txt is a shortcut"):
        store.read("a (1).txt")


def test_changes_by_others_are_noticed(drive):
    rewritten, replaced, removed = (drive.files.put(f"MyDrive/d/{name}", b"old") for name in "abc")
    store = open_store("gdrive://MyDrive/d", drive.options)
    assert store.read("a") == b"old"
    assert not store.exists("new")
    rewritten.data = b"longer now"
    drive.files.remove(replaced)
    drive.files.remove(removed)
    drive.files.put("MyDrive/d/b", b"another")
    drive.files.put("MyDrive/d/new", b"new")
    assert [store.read(name) for name in ("a", "b", "new")] == [b"longer now", b"another", b"new"]
    with pytest.raises(sk.NotFoundError, match="d/c"):
        store.read("c")


def test_many_folders_are_listed_in_one_query(drive):
    for number in range(200):
        drive.files.put(f"MyDrive/d/{number}/x", b"x")
    assert len(list(open_store("gdrive://MyDrive/d", drive.options).entries())) == 200
    assert drive.count("list") == 1 + 1 + 200 // 50


def test_many_empty_folders_are_checked_in_few_queries(drive):
    for number in range(200):
        drive.files.folder(f"MyDrive/d/{number}")
    assert list(open_store("gdrive://MyDrive/d", drive.options).entries()) == []
    assert drive.count("list") == 1 + 1 + 3 * 200 // 50


@pytest.mark.colab
@pytest.mark.parametrize("how", ["thread", "fork", "spawn"])
def test_after_one_read_each_other_file_costs_any_worker_one_request(drive, how):
    names = [f"train/{number}" for number in range(30)]
    for name in names:
        drive.files.put(f"MyDrive/d/{name}", name.encode())
    store = open_store("gdrive://MyDrive/d", drive.options)
    store.child("train").read("0")
    drive.log.clear()
    pool = (
        ThreadPoolExecutor(4) if how == "thread" else ProcessPoolExecutor(2, multiprocessing.get_context(how))
    )
    with pool:
        assert list(pool.map(store.read, names)) == [name.encode() for name in names]
    assert store.stat("train/29").size == 8
    assert [kind for kind, *_ in drive.log] == ["download"] * 30


def test_processes_that_race_to_write_leave_each_name_once(drive):
    store, context = open_store("gdrive://MyDrive/a/b", drive.options), multiprocessing.get_context("fork")
    start = context.Barrier(4)

    def work(number):
        for name in (f"c/{number}", "c/same"):
            start.wait()
            store.write(name, b"x")

    workers = [context.Process(target=work, args=(number,)) for number in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    names = [f"a/b/c/{name}" for name in (0, 1, 2, 3, "same")]
    assert [path for path, _ in drive.files.walk()] == ["a", "a/b", "a/b/c", *names]


def test_processes_share_one_pace(drive):
    drive.files.put("MyDrive/x", b"x")
    per_second = 2000
    store = open_store("gdrive://MyDrive", drive.options | {"quota_per_minute": 60 * per_second})
    began = time.monotonic()
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(store.read, ["x"] * 36)) == [b"x"] * 36
    # At no moment was more spent than the rate and a burst of 3 s allow. A slow machine only helps.
    spent = 0
    for kind, _, _, moment in drive.log:
        spent += UNITS[kind]
        assert spent <= per_second * (moment - began + 3)
    assert spent > per_second * 5


def test_pacing_does_without_a_home_that_can_be_written(drive, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    drive.files.put("MyDrive/x", b"x")
    assert open_store("gdrive://MyDrive", drive.options).read("x") == b"x"


def test_the_estimate_matches_what_is_spent(drive):
    store = open_store("gdrive://MyDrive/d", drive.options)
    store.write("first", b"x")
    drive.log.clear()
    for number in range(7):
        store.write(str(number), b"x")
    for number in range(4):
        store.read(str(number))
    assert f"About {drive.count()} requests" in store.estimate(reads=4, writes=7)
    usual = open_store("gdrive://MyDrive/d", {"endpoint": drive.endpoint, "credentials": drive.user()})
    assert usual.estimate(reads=170_000, writes=0).endswith("325,000 units a minute allows that in 114 min.")


@pytest.mark.parametrize("twice", ["file", "folder"])
def test_an_upload_refuses_namesakes_until_one_is_gone(drive, tmp_path, twice):
    for name in ("a/1.txt", "a/2.txt", "b/1.txt", "b/2.txt"):
        drive.files.put(f"MyDrive/d/{name}", name.encode())
    if twice == "file":
        twin = drive.files.put("MyDrive/d/b/1.txt", b"other")
    else:
        twin = drive.files.add(drive.files.put("MyDrive/d/b", mime=FOLDER), "3.txt", b"other")
    options = {"columns": {"a": "a/{key}.txt", "b": "b/{key}.txt"}, "storage_options": drive.options}
    with pytest.raises(sk.ConfigError, match="could be paired wrongly. Delete or rename"):
        sk.convert("gdrive://MyDrive/d", tmp_path, workers=1, **options)
    twin.trashed = True
    assert sk.convert("gdrive://MyDrive/d", tmp_path, workers=1, **options).samples == {"": 2}
