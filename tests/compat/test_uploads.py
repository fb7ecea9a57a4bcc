"""Release 0.1's uploads of every kind of source are recognised, whatever numpy's print settings are."""

import shutil

import numpy as np
import pytest

from tests.compat.uploads import KINDS, STORED, upload
from tests.support.extras import need_module
from tests.support.uploads import contents

pytestmark = pytest.mark.colab
ODD_PRINTING = {"precision": 2, "threshold": 2, "linewidth": 9, "sign": "+", "formatter": {"all": hex}}


@pytest.fixture(params=KINDS)
def kind(request):
    if request.param == "mosaic":
        need_module("streaming")
    with np.printoptions(**ODD_PRINTING, suppress=True, floatmode="fixed", legacy="1.13"):
        yield request.param


def test_an_unfinished_upload_keeps_its_shards(kind, tmp_path):
    dest = shutil.copytree(STORED / kind / "unfinished", tmp_path / "dest")
    kept = len(list(dest.rglob("*.mds")))
    resumed, fresh = upload(kind, tmp_path, dest), upload(kind, tmp_path, tmp_path / "fresh")
    assert 0 < resumed.written == fresh.written - kept < fresh.written
    assert resumed.samples == fresh.samples


def test_a_finished_append_is_not_repeated(kind, tmp_path):
    dest = shutil.copytree(STORED / kind / "appended", tmp_path / "dest")
    before = contents(dest)
    assert upload(kind, tmp_path, dest, mode="append", shard_size="8KB").written == 0
    assert contents(dest) == before
    has_other_content = kind in ("list", "function")  # files that only have another time are passed over
    assert (
        upload(kind, tmp_path, dest, time=1_800_000_000, mode="append", shard_size="8KB").written
        == has_other_content
    )
