"""A path under a Drive mount, for people who mount anyway."""

import builtins
import errno
import os

import pytest

import streamkit as sk
from streamkit.stores import open_store

pytestmark = pytest.mark.filterwarnings("ignore:.*mounted Google Drive")


@pytest.fixture
def mounted(tmp_path):
    (folder := tmp_path / "drive" / "MyDrive" / "data").mkdir(parents=True)
    return folder


def fail_opening(monkeypatch, folder, codes):
    """Only a FUSE mount fails like this, so the errors come from `open` itself."""
    real = builtins.open

    def flaky(path, *args, **kwargs):
        if str(path).startswith(str(folder)) and codes:
            raise OSError(code := codes.pop(), os.strerror(code))
        return real(path, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", flaky)


@pytest.mark.parametrize(
    ("path", "direct"),
    [
        ("drive/MyDrive/a/b", "gdrive://MyDrive/a/b"),
        ("gdrive/My Drive/a", "gdrive://MyDrive/a"),
        ("drive/Shareddrives/Team/a", "gdrive://Shareddrives/Team/a"),
        ("drive/.shortcut-targets-by-id/1abc/Their folder/a", "gdrive://1abc/a"),
    ],
)
def test_a_mount_is_recognised_also_through_a_link(tmp_path, path, direct):
    (tmp_path / "link").symlink_to(tmp_path / path)
    for way in (path, "link"):
        with pytest.warns(sk.StreamkitWarning, match=f"{direct} reaches the same files"):
            assert open_store(tmp_path / way).folder is None
    assert open_store(tmp_path / "drive" / "data").folder == tmp_path / "drive" / "data"


@pytest.mark.parametrize("code", [errno.EIO, errno.ECONNABORTED, errno.ENOTCONN])
def test_the_mounts_errors_are_retried_and_then_explained(mounted, monkeypatch, code):
    (mounted / "x").write_bytes(b"x")
    fail_opening(monkeypatch, mounted, [code] * 3)
    store = open_store(mounted, {"retries": 1})
    with pytest.raises(sk.StoreError, match=f"errno {code}.*gdrive://MyDrive/data"):
        store.read("x")
    assert store.read("x") == b"x"


def test_colabs_mount_is_not_written_to_and_the_desktops_is(mounted, tmp_path, drive):
    with pytest.raises(sk.StoreError, match="loses what it has not synced.*gdrive://MyDrive/data"):
        sk.convert([{"n": 1}], mounted, workers=1)
    assert not list(mounted.iterdir())
    for place in ("gdrive://MyDrive/data", tmp_path / "My Drive" / "data"):
        options = drive.options if isinstance(place, str) else None
        assert sk.convert([{"n": 1}], place, workers=1, storage_options=options).samples == {"": 1}
