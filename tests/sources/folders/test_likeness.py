"""A folder named `mask` may be a class or a part of each sample, which only its files can tell."""

import io

import numpy as np
import pytest
from PIL import Image

import streamkit as sk
from tests.support.uploads import convert, picture, put


def drawing(n, mode):
    file = io.BytesIO()
    Image.new(mode, (12, 10), n).save(file, "PNG")
    return file.getvalue()


def folders(src, kind, first, second):
    return put(src, {f"{c}/{n}.{kind}": make(n) for c, make in (first | second).items() for n in range(8)})


@pytest.mark.parametrize(
    ("kind", "cells", "mask"),
    [
        ("png", picture, lambda n: drawing(n, "RGB")),
        ("png", lambda n: drawing(n, "RGB"), lambda n: drawing(n, "L")),
        ("png", lambda n: picture(n, size=(12 + n, 9)), lambda n: picture(9 + n, size=(12 + n, 9))),
        ("npy", lambda n: np.zeros((3, 9, 9)), lambda n: np.zeros((9, 9), bool)),
    ],
)
def test_masks_that_fit_their_photos_are_parts(src, out, kind, cells, mask):
    assert convert(folders(src, kind, {"cells": cells}, {"mask": mask}), out).samples == {"": 8}


@pytest.mark.parametrize(
    ("kind", "named", "other"),
    [
        ("png", {"mask": picture}, lambda n: picture(9 + n)),
        ("png", {"mask": lambda n: drawing(n, "RGB")}, lambda n: drawing(9 + n, "RGB")),
        ("png", {"mask": lambda n: drawing(n, "L")}, lambda n: picture(n, size=(20, 20 + n))),
        ("png", {"noisy": picture}, lambda n: picture(9 + n)),
        ("png", {"image": picture}, lambda n: drawing(n, "RGB")),
        ("wav", {"target": lambda n: b"RIFF\xff"}, lambda n: b"RIFF\xfe"),
    ],
)
def test_a_folder_like_the_others_may_be_a_class(src, out, kind, named, other):
    with pytest.raises(sk.ConfigError, match="For parts .* For classes"):
        convert(folders(src, kind, named, {"sign": other}), out)
