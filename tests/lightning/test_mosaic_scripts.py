import inspect
import json
import multiprocessing
import re
import runpy
from pathlib import Path

import pytest

from tests.lightning.support import ROOT, launch
from tests.support.extras import need_fork, need_module

SCRIPT = Path(__file__).with_name("mosaic_script.py")
FACTS = {
    "lengths": [96, 12, 96, 96],
    "epochs": [list(range(96))] * 2,
    "reshuffled": True,
    "item": [[3, 8, 8], 5],
    "resumed": True,
    "proportion": {"a": 16, "b": 48},
    "absolute": {"a": 40, "b": 64},
    "local": [5, "line 3", [0, 1, 2, 3], {"n": 4}],
}


def test_the_script_runs_with_only_the_import_changed(monkeypatch):
    Path("script.py").write_text(SCRIPT.read_text().replace("from streaming import", "from streamkit import"))
    # The script has no `__main__` guard, and so needs the default that Python had before 3.14.
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", need_fork())
    runpy.run_path("script.py", run_name="__main__")
    assert json.loads(Path("facts.json").read_text()) == FACTS


@pytest.mark.colab
def test_mosaic_itself_gives_the_same_facts():
    need_module("streaming")
    launch(SCRIPT)
    assert json.loads(Path("facts.json").read_text()) == FACTS


@pytest.mark.colab
@pytest.mark.parametrize("name", ["StreamingDataset", "Stream", "MDSWriter"])
def test_the_migration_page_has_a_row_for_each_argument(name):
    arguments = set(inspect.signature(getattr(need_module("streaming"), name).__init__).parameters)
    section = (
        (ROOT / "docs/migrating-from-mosaic.md").read_text().split(f"\n## {name}\n")[1].split("\n## ")[0]
    )
    first_cells = re.findall(r"^\| ([^|]+) \|", section, re.MULTILINE)
    assert arguments - set(re.findall(r"`(\w+)`", " ".join(first_cells))) <= {"self", "kwargs"}
