"""The writer's quick look at a JPEG never lets in a file that Pillow cannot open."""

import io
import random
import warnings

import pytest
from PIL import Image

import streamkit as sk


def photo(mode, **options):
    Image.effect_noise((24, 17), 40).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def size_by_pillow(data):
    try:
        return Image.open(io.BytesIO(data)).size
    except Exception:
        return None


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_damaged_header_is_judged_as_by_pillow(mode, progressive, tmp_path):
    sound, rng, sizes = photo(mode, progressive=progressive, comment="a note"), random.Random(0), []
    with (
        warnings.catch_warnings(action="ignore"),
        sk.MDSWriter(tmp_path, columns={"image": "jpeg"}) as writer,
    ):
        for place in range(sound.index(b"\xff\xda") + 4):
            data = bytearray(sound)
            data[place] = rng.choice([0, 1, 12, 255, rng.randrange(256)])
            data = bytes(data)
            if size := size_by_pillow(data):
                writer.write({"image": data})
                sizes.append(size)
            else:
                with pytest.raises(sk.SampleError):
                    writer.write({"image": data})
    rows = sk.StreamingDataset(tmp_path).catalog().to_pylist()
    assert [(row["image_width"], row["image_height"]) for row in rows] == sizes
    assert 100 < len(sizes) < place
