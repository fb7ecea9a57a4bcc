"""colab/streamkit.ipynb, in real kernels."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from unittest.mock import MagicMock

import nbformat
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError
from PIL import Image

import streamkit as sk
from streamkit.stores import open_store
from tests.stores.hub import REPOSITORY, hub_server
from tests.support.manual import make_folders

pytestmark = [pytest.mark.colab, pytest.mark.notebook, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[1]
NOTEBOOK = ROOT / "colab" / "streamkit.ipynb"
CONFINE = f"import runpy; runpy.run_path({str(ROOT / 'tests/support/loopback.py')!r})['confine']()"
DIE_AT_STEP_40 = """
import itertools, os, signal
from torch.optim.optimizer import register_optimizer_step_post_hook
made = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(made) == 40 and os.killpg(os.getpid(), signal.SIGKILL))
"""


def code_cells(**fields):
    """The source of each code cell by its id, with the form filled in."""
    cells = {c.id: c.source for c in nbformat.read(NOTEBOOK, 4).cells if c.cell_type == "code"}
    for name, value in fields.items():
        (line,) = re.findall(rf"^{name} = .*(?=  # @param)", cells["settings"], re.M)
        cells["settings"] = cells["settings"].replace(line, f"{name} = {value!r}")
    return cells


def execute(sources, folder):
    """Run cells in a new kernel. Returns what they printed, and how many pictures they drew."""
    folder.mkdir(exist_ok=True)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in (CONFINE, *sources)])
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "IPYTHONDIR": str(folder / ".ipython"),
        "STREAMKIT_CACHE": str(folder / ".cache"),
        "OMP_NUM_THREADS": "1",
    }
    NotebookClient(notebook, kernel_name="python3", startup_timeout=180).execute(
        cwd=folder, env=os.environ | environment
    )
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    return "".join(o.get("text", "") for o in outputs), sum("image/png" in o.get("data", {}) for o in outputs)


def checkpoint(folder, options=None):
    """That of the only run in `folder`."""
    store = open_store(folder, options)
    (entry,) = store.entries()
    return torch.load(io.BytesIO(store.read(entry.name)), weights_only=True)


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """Runs one short epoch in this process, which is quicker than a kernel. It returns what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(**fields):
        cells, names = code_cells(EPOCHS=1, IMAGE_SIZE=32, **fields), {}
        del cells["fast"]
        for name, source in cells.items():
            exec(source, names)
            if name == "imports":  # drawing takes longer than the rest, and the kernels check it
                names["plt"] = MagicMock()
                names["plt"].subplots.return_value = (
                    None,
                    MagicMock(__iter__=lambda _: iter([MagicMock()] * 3)),
                )
        return capsys.readouterr().out

    return run


def write_photos(folder, count=20):
    """With no key and no list of classes."""
    with sk.MDSWriter(folder) as writer:
        for number in range(count):
            photo = Image.new("L", (40, 30), 10 * number)
            writer.write({"photo": photo, "town": ("York", "Leeds")[number % 2], "price": number / 3})


@pytest.fixture(scope="module")
def at_defaults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    twice = [source for source in code_cells().values() for _ in range(2)]
    return folder / "streamkit-demo", *execute(twice, folder)


def test_it_is_a_clean_notebook_that_mounts_nothing():
    notebook = nbformat.read(NOTEBOOK, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert not any("mount" in source for source in code_cells().values())


def test_at_its_defaults_it_learns_and_every_cell_can_be_run_twice(at_defaults):
    demo, printed, pictures = at_defaults
    history = checkpoint(demo / "checkpoints")["history"]
    assert history["samples"] == list(range(32, 3 * 640 + 1, 32))
    assert history["loss"][-1] < history["loss"][0] / 10
    assert max(history["cache_bytes"]) > 0 and max(history["memory_bytes"]) > 0
    assert "Nothing to do" in printed and "Resuming after step 60." in printed
    assert "ColorJitter: fused" in printed and "to_rgb: not fused" in printed
    assert "640 samples for training and 160 for validation." in printed
    assert float(re.findall(r"Validation loss: (.+)", printed)[0]) < history["loss"][0] / 5
    assert "3 classes in label, from image: circle, square, triangle" in printed
    assert float(re.findall(r"Validation accuracy: (.+)%", printed)[0]) > 90
    assert pictures == 2 * 3


def test_from_drive_to_a_bucket_it_resumes_exactly_after_a_disconnect(at_defaults, drive, gcs, tmp_path):
    demo = at_defaults[0]
    files = [path for path in (demo / "source").rglob("*") if path.is_file()]
    for path in files:
        drive.files.put(f"MyDrive/shapes/{path.relative_to(demo / 'source')}", path.read_bytes())
    options, bucket = {"gs": gcs.options, "gdrive": drive.options_with_key_file(tmp_path)}, gcs.new_url()
    cells = code_cells(
        SOURCE=f"https://drive.google.com/drive/folders/{drive.files.folder('MyDrive/shapes').id}?usp=sharing",
        DATASET=f"{bucket}/shapes",
        CHECKPOINTS=f"{bucket}/run",
        STEPS_PER_CHECKPOINT=15,
        STORAGE_OPTIONS=options,
    )
    with pytest.raises(DeadKernelError):
        execute([DIE_AT_STEP_40, *cells.values()], tmp_path / "first runtime")
    assert len(drive.downloads()) == len(files)
    drive.log.clear()

    printed, pictures = execute(cells.values(), tmp_path / "second runtime")
    assert "Nothing to do" in printed and "Resuming after step 30." in printed
    assert drive.count("download") < len(files) / 10
    assert pictures == 3
    resumed, straight = checkpoint(f"{bucket}/run", options), checkpoint(demo / "checkpoints")
    assert resumed["history"]["loss"] == pytest.approx(straight["history"]["loss"], rel=1e-5)
    torch.testing.assert_close(resumed["model"], straight["model"])


def test_it_trains_on_pairs_with_their_own_split_and_then_on_another_source(run_here, tmp_path):
    make_folders(tmp_path, "my-pairs my-houses")
    printed = run_here(SOURCE="my-pairs", CHECKPOINTS="runs", CONVERT_OPTIONS={"workers": 1})
    assert "32 samples for training and 8 for validation." in printed
    assert "2 classes in labels, from A and B" in printed and "Trained for 1 steps." in printed

    fields = {"SOURCE": "my-houses", "CHECKPOINTS": "runs", "CONVERT_OPTIONS": {"workers": 1}}
    printed = run_here(**fields, LABEL_COLUMN="town")
    assert "from photo: Leeds, York" in printed and "Resuming" not in printed
    assert len(list(tmp_path.glob("runs/*.pt"))) == 2


def test_it_trains_on_parquet_from_the_hub(run_here, tmp_path):
    file = io.BytesIO()
    Image.new("RGB", (40, 30), "red").save(file, "jpeg")
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["a", "b", "c"]}}
    (tmp_path / "files").mkdir()
    for split, count in {"train": 12, "validation": 5}.items():
        rows = [{"image": {"bytes": file.getvalue(), "path": None}, "label": n % 3} for n in range(count)]
        table = pa.Table.from_pylist(
            rows, metadata={"huggingface": json.dumps({"info": {"features": features}})}
        )
        pq.write_table(table, tmp_path / f"files/{split}-00000-of-00001.parquet")
    with hub_server() as hub:
        hub.push(tmp_path / "files", "data/")
        options = {"hf": {"endpoint": hub.endpoint, "token": False}}
        printed = run_here(DATASET=f"hf://datasets/{REPOSITORY}", STORAGE_OPTIONS=options)
    assert "12 samples for training and 5 for validation." in printed and "Validation accuracy" in printed
    assert "3 classes in label, from image: a, b, c" in printed


def test_it_needs_no_key_and_says_what_to_do_when_the_dataset_is_replaced(run_here, tmp_path):
    write_photos(tmp_path / "photos")
    assert "Validation accuracy" in run_here(DATASET="photos", LABEL_COLUMN="town")
    shutil.rmtree(tmp_path / "photos")
    write_photos(tmp_path / "photos", count=25)
    with pytest.raises(SystemExit, match="CHECKPOINTS"):
        run_here(DATASET="photos", LABEL_COLUMN="town")


def test_it_trains_on_deep_images_and_arrays_with_no_catalog(run_here, tmp_path):
    with sk.MDSWriter(tmp_path / "scans") as writer:
        for number in range(10):
            deep = Image.fromarray(np.full((20, 20), 1000 * number, np.uint16))
            writer.write({"deep": deep, "bands": np.full((20, 20, 3), -1.5), "y": np.float32([number % 2])})
    index = json.loads((tmp_path / "scans/index.json").read_text())
    del index["streamkit"]  # as mosaicml-streaming would rewrite it
    (tmp_path / "scans/index.json").write_text(json.dumps(index))
    printed = run_here(DATASET="scans", IMAGE_COLUMNS="deep, bands")
    assert "Reading every sample's y once." in printed and "Validation accuracy" in printed


@pytest.mark.parametrize(
    "fields, named",
    [
        ({"SOURCE": "missing"}, "SOURCE"),
        ({"DATASET": "missing"}, "DATASET"),
        ({"TRAIN_SPLIT": "missing"}, "TRAIN_SPLIT"),
        ({"VAL_SPLIT": "missing"}, "VAL_SPLIT"),
        ({"CACHE_LIMIT": "much"}, "CACHE_LIMIT"),
        ({"IMAGE_COLUMNS": "town"}, "IMAGE_COLUMNS.*photo"),
        ({}, "LABEL_COLUMN.*town"),
        ({"LABEL_COLUMN": "price"}, "LABEL_COLUMN"),
    ],
)
def test_an_error_names_the_field_to_change(run_here, tmp_path, fields, named):
    write_photos(tmp_path / "photos")
    with pytest.raises(SystemExit, match=named):
        run_here(**{"DATASET": "photos"} | fields)


def test_the_install_cell_adds_streamkit_and_changes_nothing_else(tmp_path):
    # A Python that has this one's packages except for streamkit, and no index to fetch from.
    venv.create(tmp_path / "python", symlinks=True)
    (own,) = (tmp_path / "python").glob("lib/*/site-packages")
    (borrowed := tmp_path / "borrowed").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "streamkit" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (own / "borrowed.pth").write_text(str(borrowed))
    checkout = tmp_path / "streamkit"  # in the working folder, as a clone in Colab is
    shutil.copytree(ROOT / "streamkit", checkout / "streamkit")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}

    def install(package):
        cells = code_cells(PACKAGE=package)
        script = "\n".join(
            [cells["settings"], cells["install"], "import streamkit; print(streamkit.__file__)"]
        )
        command = [tmp_path / "python/bin/python", "-c", script]
        environment = os.environ | offline | {"PYTHONPATH": ""}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert "Set PACKAGE to" in install("missing").stderr
    done = install("streamkit")
    assert done.stdout.strip() == str(own / "streamkit" / "__init__.py"), done.stderr
    assert {path.name.partition("-")[0] for path in own.iterdir()} == {"borrowed.pth", "streamkit"}
