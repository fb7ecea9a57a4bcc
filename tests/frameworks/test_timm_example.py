import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

pytestmark = pytest.mark.frameworks
EXAMPLE = Path(__file__).parents[2] / "examples/finetune_timm.py"


def test_the_example_learns_and_resumes(tmp_path, monkeypatch, capsys):
    for name, mode in {"red": "RGB", "blue": "RGBA", "gray": "L"}.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(20):
            Image.new(mode, (40 + number, 40), name).save(tmp_path / f"photos/{name}/{name}{number}.png")
    monkeypatch.chdir(tmp_path)

    def run(epochs):
        flags = f"photos --model test_vit --from-scratch --batch-size 9 --workers 0 --epochs {epochs}"
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *flags.split()])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return re.findall(r"epoch (\d) step (\d+): accuracy (\S+) on 6 photos", capsys.readouterr().out)

    lines = run(1) + run(3)
    assert [(int(epoch), int(step)) for epoch, step, _ in lines] == [(0, 6), (1, 12), (2, 18)]
    assert float(lines[-1][2]) == 1
    assert torch.load("timm-run/last.pt")["classes"] == ["blue", "gray", "red"]
