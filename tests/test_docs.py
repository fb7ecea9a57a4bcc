"""The manual's samples run as they stand and print what it says, and its links lead somewhere.

A page's `python` and `sh` blocks run in order, as one program. An `output` block is all that the block
before it prints, with `...` for any text. Sizes and decimals vary with the libraries' versions, so they are
not compared. A `text` block is neither run nor checked.
"""

import doctest
import json
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from gcsfs.core import GCSFileSystem

from tests.support.extras import FRAMEWORKS, need_module
from tests.support.manual import make_folders
from tests.support.warm import warm_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
UNSTABLE = re.compile(r" *\b(\d+(\.\d+)?[KMGT]?B|\d+\.\d+)\b")
RUN = ("python", "sh")
USES_FRAMEWORKS = re.compile(rf"^(from|import) (streamkit\.)?({'|'.join(FRAMEWORKS)}|huggingface)\b", re.M)
NEXT_BLOCK = "\f"


class Block(NamedTuple):
    language: str
    line: int
    text: str


def blocks(page):
    text = page.read_text()
    return [Block(found[1], text.count("\n", 0, found.start(2)), found[2]) for found in FENCED.finditer(text)]


def program(page):
    """A page as one script, in which each block keeps its line numbers and marks where its output starts."""
    lines = ["from tests.support.manual import run_commands"]
    for language, start, code in blocks(page):
        lines += [""] * (start - 1 - len(lines)) + [f"print(end={NEXT_BLOCK!r}, flush=True)"]
        if language in RUN:
            lines += code.splitlines() if language == "python" else [f"run_commands({code!r})"]
    return "\n".join(lines)


def says(shown, printed):
    shown, printed = (UNSTABLE.sub(" #", text).strip() for text in (shown, printed))
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


@pytest.fixture(scope="module")
def environment(gcs, tmp_path_factory):
    """A reader's shell, in which `gs://my-bucket` is an empty bucket on the emulator."""
    GCSFileSystem(skip_instance_cache=True, **gcs.options).mkdir("my-bucket")
    settings = tmp_path_factory.mktemp("settings")
    (settings / "gcs.json").write_text(json.dumps({"gs": gcs.options, "gcs": gcs.options}))
    return {"FSSPEC_CONFIG_DIR": str(settings), "PYTHONPATH": str(ROOT)}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.frameworks] if USES_FRAMEWORKS.search(program(page)) else [])
        for page in PAGES
        if any(block.language in RUN for block in blocks(page))
    ],
    ids=lambda page: page.stem,
)
def test_the_samples_run(page, environment, tmp_path):
    code = program(page)
    if "pytorch_lightning" in code:
        need_module("pytorch_lightning")
    make_folders(tmp_path, code)
    (tmp_path / "page.py").write_text(code)
    done = subprocess.run(
        [warm_python(), "page.py"],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"The lines of page.py are those of {page.name}:\n{done.stderr[-4000:]}"
    outputs = done.stdout.replace(str(tmp_path), "/home/you").split(NEXT_BLOCK)[1:]
    wrong = [
        f"The block before {page.name}:{block.line} printed:\n{printed}"
        for block, printed in zip(blocks(page)[1:], outputs, strict=False)
        if block.language == "output" and not says(block.text, printed)
    ]
    assert not wrong, "\n".join(wrong)


def test_only_sizes_and_decimals_may_differ():
    shown = "40 samples, 1.5MB\n...\nloss 0.25\n"
    assert says(shown, "40 samples, 980KB\nmore\nlines\nloss 0.31\n")
    assert not says(shown, "41 samples, 1.5MB\nmore\nloss 0.25\n")
    assert not says(shown, "40 samples, 1.5MB\nmore\nloss 0.25\nWarning\n")


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in target]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_the_links_resolve(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links(PAGES[0]))


def test_no_sample_escapes_by_its_fence():
    assert {block.language for page in PAGES for block in blocks(page)} <= {*RUN, "output", "text", "yaml"}
