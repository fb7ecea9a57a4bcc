"""Programs written against an earlier release still run: what its manual showed may only grow."""

import json
import re
from pathlib import Path

import pytest

import streamkit as sk
from streamkit.stores import open_store
from tests.compat.surface import PARTS
from tests.support.extras import need_module

HERE = Path(__file__).parent
STATS = """samples batches skipped seconds samples_per_second wait_seconds download_seconds decode_seconds
transform_seconds bytes_fetched cache_hits cache_misses cache_bytes memory_bytes"""

#: Pinned with the rest, though no manual showed them as something to use.
PRIVATE = {"_given KEYWORD_ONLY = None", "_filled KEYWORD_ONLY = None", "multiprocessing_context"}
#: The defaults that the changelog names as changed, in the datasets and the DataModule.
CHANGED = {
    "shuffle KEYWORD_ONLY = False": "shuffle KEYWORD_ONLY = None",
    "shuffle_seed KEYWORD_ONLY = 9176": "shuffle_seed KEYWORD_ONLY = None",
    "shuffle_window KEYWORD_ONLY = 32": "shuffle_window KEYWORD_ONLY = None",
}


def promised(entries):
    return [CHANGED.get(entry, entry) for entry in entries if entry not in PRIVATE]


def breaks(old, new, is_call):
    """The entries that are gone, changed or moved, and the new arguments that old calls would lack."""
    found = [entry for entry in old if entry not in new]
    if is_call:
        before, after = ([entry for entry in entries if " POSITIONAL_" in entry] for entries in (old, new))
        found += before if after[: len(before)] != before else []
        found += [entry for entry in new if entry not in old and " = " not in entry and " VAR_" not in entry]
    return found


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.frameworks] if name in ("huggingface", "keras") else [])
        for name in PARTS
    ]
)
def part(request):
    if request.param == "lightning":
        need_module("pytorch_lightning")
    return request.param


def test_the_surface_only_grows(part):
    now = PARTS[part]()
    broken = {
        (pins.parent.name, name, aspect): breaks(
            promised(old), now[name][aspect], aspect == "call" or aspect.endswith("()")
        )
        if aspect in now.get(name, ())
        else "gone"
        for pins in HERE.glob("v*/surface.json")
        for name, aspects in json.loads(pins.read_text()).get(part, {}).items()
        for aspect, old in aspects.items()
    }
    assert broken and not {where: what for where, what in broken.items() if what}


def test_the_reference_names_every_public_name_and_its_arguments(part):
    """A class's other members are for the front ends, and are public only if the reference lists them."""
    spans = re.findall(r"`[^`\n]+`|^## .+", (HERE.parents[1] / "docs/reference.md").read_text(), re.M)
    documented = set(re.findall(r"[\w-]+", " ".join(spans)))
    words = set()
    for name, aspects in PARTS[part]().items():
        words |= set(name.split())
        methods = [
            aspect for aspect in aspects if aspect.endswith("()") and f"`{aspect[:-1]}" in " ".join(spans)
        ]
        named = ["flags"] if part == "commands" else {"call", *methods} & aspects.keys()
        words |= {entry.split()[0] for aspect in named for entry in aspects[aspect] if " VAR_" not in entry}
    assert not words - documented


def test_additions_pass_and_other_changes_do_not():
    a, b, c = "a POSITIONAL_OR_KEYWORD", "b POSITIONAL_OR_KEYWORD = 1", "c POSITIONAL_OR_KEYWORD = 2"
    assert not breaks([a, b], [a, b, c, "d KEYWORD_ONLY = None"], True)
    for changed in ([a], [a, c, b], [a, b, "d KEYWORD_ONLY"], [a, b + "0"], [a, "b KEYWORD_ONLY = 1"]):
        assert breaks([a, b], changed, True)


def test_instances_keep_their_attributes(tmp_path):
    dataset = sk.StreamingDataset(HERE / "v0_1/plain")
    assert (len(dataset), dataset.size, dataset.num_samples, dataset.epoch_size) == (24, 24, 24, 24)
    assert dataset.classes is None and dataset.next_epoch == 0
    assert set(STATS.split()) <= set(sk.StreamingDataLoader(dataset).stats())
    assert sk.LocalDataset(HERE / "v0_1/plain").num_samples == 24
    assert open_store(tmp_path).url == str(tmp_path)
