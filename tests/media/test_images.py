"""In any image format, depth, bands and pages come back whole, or the read is refused by name."""

import io
import itertools
import struct
import sys
import warnings
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence, features

import streamkit as sk
from tests.support.extras import need_module
from tests.support.uploads import convert, put, run
from tests.support.values import array, image, image_file, palette_image, plain

pytestmark = pytest.mark.colab

HEIGHT, WIDTH = 10, 12


def values(dtype, bands=1, pages=1):
    """As a tensor has them."""
    shape = (pages, bands, HEIGHT, WIDTH)[pages == 1 :]
    return (array(0, "int16", *shape) / 7).astype(dtype) if "float" in dtype else array(0, dtype, *shape)


def saved(pictures, form, **options):
    file, (first, *rest) = io.BytesIO(), pictures if isinstance(pictures, list) else [pictures]
    first.save(file, form, **options, **({"save_all": True, "append_images": rest} if rest else {}))
    return file.getvalue()


def png(pixels, bits=16):
    """Pillow writes neither 16-bit colour nor grey of 2 or 4 bits."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = pixels.transpose(1, 2, 0).astype(">u2", order="C").view(np.uint8).reshape(HEIGHT, -1, 2)
    rows = np.packbits(np.unpackbits(rows, axis=2)[..., -bits:].reshape(HEIGHT, -1), axis=1)
    header = struct.pack(">2I5B", WIDTH, HEIGHT, bits, (0, 4, 2, 6)[len(pixels) - 1], 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")


def ppm(pixels, peak, as_text=False):
    header = f"P{(5 if len(pixels) == 1 else 6) - 3 * as_text}\n# a note\n{WIDTH} {HEIGHT}\n{peak}\n".encode()
    flat = pixels.transpose(1, 2, 0).reshape(-1)
    binary = flat.astype(">u2" if peak > 255 else "u1").tobytes()
    return header + (" ".join(map(str, flat)).encode() if as_text else binary)


def tiff(pixels, planar=False, **options):
    file = io.BytesIO()
    if pixels.shape[-3] == 1:
        pixels = pixels[..., 0, :, :]
    else:
        options["planarconfig"] = "separate" if planar else "contig"
        pixels = pixels if planar else np.moveaxis(pixels, -3, -1)
    need_module("tifffile").imwrite(file, pixels, **{"photometric": "minisblack"} | options)
    return file.getvalue()


def frames(mode="RGB", count=3):
    return [image(seed, mode, (WIDTH, HEIGHT)) for seed in range(count)]


@pytest.fixture
def store(tmp_path):
    """`store(*values)` is a dataset with the column `x`."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def write(*pictures, encoding="png"):
        with sk.MDSWriter(folder := next(folders), columns=encoding and {"x": encoding}) as writer:
            for picture in pictures:
                writer.write({"x": picture})
        return folder

    return write


def read(folder, form="pil"):
    return sk.StreamingDataset(folder, decode_images=form)[0]["x"]


def refused(folder, form, cause):
    with pytest.raises(sk.SampleError, match=f"Sample 0 .*column 'x' .*{cause}"):
        read(folder, form)


def bands_first(picture):
    return np.atleast_3d(np.array(picture)).transpose(2, 0, 1)


def check_whole(folder, data, pixels):
    """Gives whether the file came as a PIL image too."""
    assert read(folder, "bytes") == data
    assert read(folder, "tensor").tolist() == pixels.tolist()
    with warnings.catch_warnings(record=True, action="always") as told:
        picture = read(folder)
    if isinstance(picture, np.ndarray):
        assert "came as a numpy array" in str(told[0].message)
        assert picture.tolist() == np.moveaxis(pixels, -3, -1).squeeze().tolist()
        return False
    assert not told
    pages = [bands_first(page).tolist() for page in ImageSequence.Iterator(picture)]
    assert (pages if pixels.ndim == 4 else pages[0]) == pixels.tolist()
    return True


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_a_16_bit_png(store, bands):
    data = png(pixels := values("uint16", bands))
    assert check_whole(store(data), data, pixels) == (bands == 1)
    assert read(store(data), "tensor").dtype == torch.uint16


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("peak", [255, 1023, 65535])
@pytest.mark.parametrize("bands", [1, 3])
def test_a_ppm(store, bands, peak, as_text):
    data = ppm(pixels := values("uint16", bands) & peak, peak, as_text)
    assert check_whole(store(data), data, pixels) == (peak == 255 or (bands, peak) == (1, 65535))


@pytest.mark.parametrize("pages", [1, 3])
@pytest.mark.parametrize(
    "dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float16", "float32", "float64"]
)
def test_any_tiff(store, dtype, pages):
    layouts = [(1, "minisblack"), (2, "minisblack"), (3, "minisblack"), (13, "minisblack")]
    layouts += [(3, "rgb"), (4, "rgb"), (5, "rgb"), (4, "separated")]
    as_pil = set()
    for (bands, photometric), planar, byteorder, compression in itertools.product(
        layouts, (False, True), "<>", (None, "zlib")
    ):
        pixels = values(dtype, bands, pages)
        data = tiff(pixels, planar, photometric=photometric, byteorder=byteorder, compression=compression)
        if check_whole(store(data), data, pixels):
            as_pil.add((bands, photometric))
    assert ((1, "minisblack") in as_pil) == (dtype in ("uint8", "uint16", "int16", "int32", "float32"))
    assert ((3, "rgb") in as_pil) == (dtype == "uint8")


@pytest.mark.parametrize(
    ("bands", "pages", "options"),
    [
        (4, 1, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (1, 4, {"volumetric": True, "tile": (16, 16, 16)}),
        (1, 4, {"imagej": True}),
        (1, 4, {"ome": True}),
        (1, 2, {"bigtiff": True}),
        (1, 2, {"bigtiff": True, "byteorder": ">"}),
        (6, 1, {"tile": (16, 16)}),
    ],
    ids=str,
)
def test_other_kinds_of_tiff(store, bands, pages, options):
    data = tiff(pixels := values("uint8", bands, pages), **options)
    check_whole(store(data), data, pixels)


@pytest.mark.parametrize("imagej", [False, True])
def test_pages_that_a_tiff_does_not_list_are_not_dropped(store, imagej):
    folder = store(tiff(values("uint8", pages=4), truncate=True, imagej=imagej))
    for form in ("pil", "tensor", "mask"):
        refused(folder, form, "pages that its directory does not list")


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
@pytest.mark.parametrize("is_thumbnail", [True, False])
def test_a_smaller_page_is_left_out_only_if_it_is_marked_as_a_thumbnail(store, dtype, is_thumbnail):
    file, pixels = io.BytesIO(), values(dtype)
    with need_module("tifffile").TiffWriter(file) as writer:
        writer.write(pixels[0])
        writer.write(pixels[0, ::2, ::2], subfiletype=int(is_thumbnail))
    if is_thumbnail:
        check_whole(store(file.getvalue()), file.getvalue(), pixels)
    else:
        refused(store(file.getvalue()), "tensor", "2 pages that differ")


@pytest.mark.parametrize(("bands", "pages"), [(1, 1), (1, 5), (13, 1)])
def test_a_tiff_that_is_cut_short_is_not_written(store, bands, pages):
    data = tiff(values("uint16", bands, pages))
    with pytest.raises(sk.SampleError, match="field 'x' .*cut short"):
        store(data[: len(data) // 2 + 150])


def test_a_tiff_that_overstates_its_size_is_still_sound(store):
    sound = tiff(pixels := values("uint8"))
    data = sound.replace(*(struct.pack("<2H2I", 279, 4, 1, size) for size in (pixels.size, 10**6)))
    assert data != sound
    assert check_whole(store(data), data, pixels)


def test_a_small_tiff_cannot_claim_all_the_memory(store):
    data = tiff(values("float64", 13), compression="zlib")
    for tag, size in ((256, WIDTH), (257, HEIGHT)):
        data = data.replace(struct.pack("<2H2I", tag, 4, 1, size), struct.pack("<2H2I", tag, 4, 1, 10**5))
    refused(store(data), "tensor", "over 4GB")


def test_without_tifffile_only_a_read_that_needs_it_says_what_to_install(store, monkeypatch):
    stack, bands = values("uint16", pages=3), tiff(values("uint16", 13))
    plain_stack = tiff(stack)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert read(store(plain_stack), "tensor").tolist() == stack.tolist()
    assert read(store(bands), "bytes") == bands
    refused(store(bands), "tensor", "pip install tifffile")


@pytest.mark.parametrize(
    ("codec", "bands", "bits"),
    [
        ("jpeg2k", 1, 8),
        ("jpeg2k", 3, 8),
        ("jpeg2k", 1, 12),
        ("jpeg2k", 1, 16),
        ("jpeg2k", 3, 16),
        ("avif", 3, 10),
    ],
)
def test_deep_jpeg_2000_and_avif(store, codec, bands, bits):
    if codec == "avif" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    pixels = values("uint16", bands) >> (16 - bits) if bits > 8 else values("uint8", bands)
    encode = getattr(need_module("imagecodecs"), f"{codec}_encode")
    interleaved = np.ascontiguousarray(pixels.transpose(1, 2, 0)).squeeze()
    data = bytes(encode(interleaved, level=100 if codec == "avif" else 0, bitspersample=bits))
    assert check_whole(store(data), data, pixels) == (bits == 8 or (bands, bits) == (1, 16))


def test_depth_that_nothing_reads_is_refused(store):
    data = saved(image(0), "SGI", bpc=2)
    for form in ("pil", "tensor"):
        refused(store(data), form, "SGI file whose depth.*as 'bytes'")
    assert f"{len(data):,} bytes" in run("preview", store(data))


@pytest.mark.parametrize(
    "form", ["BMP", "DDS", "JPEG", "JPEG2000", "PCX", "PNG", "PPM", "SGI", "TGA", "WEBP"]
)
def test_an_ordinary_file_is_what_pillow_makes_of_it(store, form):
    data = image_file(0, form)
    assert check_whole(store(data), data, bands_first(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP", "MPO", "TIFF", "AVIF"])
def test_all_frames_come_back_also_from_a_worker(store, form):
    if form == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")

    def all_of(picture):
        return [bands_first(frame.convert("RGB")).tolist() for frame in ImageSequence.Iterator(picture)]

    folder = store(data := saved(frames(count=2), form))
    expected = all_of(Image.open(io.BytesIO(data)))
    assert len(expected) == 2
    assert read(folder, "tensor")[:, :3].tolist() == expected
    picture = read(folder)
    (batch,) = sk.StreamingDataLoader(sk.StreamingDataset(folder, transform=dict), 1, num_workers=1)
    picture.load()
    assert read(store(picture), "bytes") == data
    assert all_of(picture) == all_of(batch["x"][0]) == expected


def test_a_cameras_preview_is_not_a_page(store):
    photo, preview = image(0, size=(32, 24)), image(1, size=(8, 6))
    data = saved([photo, preview], "MPO")
    without_the_preview = data[: data.rindex(b"\xff\xd8\xff")]
    for file in (data, without_the_preview):
        pixels = bands_first(Image.open(io.BytesIO(file))).tolist()
        assert read(store(file), "tensor").tolist() == bands_first(read(store(file))).tolist() == pixels


def test_cmyk_keeps_its_four_bands_except_in_a_jpeg_which_says_so(store):
    inks = image(0, "CMYK")
    assert read(store(inks), "tensor").tolist() == bands_first(inks).tolist()
    folder = store(saved(inks, "JPEG"))
    with pytest.warns(sk.StreamkitWarning, match="CMYK JPEG was turned into RGB"):
        colours = read(folder, "tensor")
    assert read(folder).mode == "CMYK"
    assert colours.tolist() == bands_first(read(folder).convert("RGB")).tolist()


CLASSES = values("uint8") % 4
MASKS = {
    "palette": lambda: (palette_image(0, 21), np.array(palette_image(0, 21))),
    "palette with a clear class": lambda: (
        palette_image(0, 4, transparency=0),
        np.array(palette_image(0, 4)),
    ),
    "no palette": lambda: (Image.new("P", (2, 2), 15), np.full((2, 2), 15)),
    "grey": lambda: (Image.fromarray(CLASSES[0]), CLASSES[0]),
    "1 bit": lambda: (Image.fromarray(CLASSES[0] > 1), CLASSES[0] > 1),
    "16 bits": lambda: (Image.fromarray(values("uint16")[0]), values("uint16")[0]),
    "32 bits": lambda: (Image.fromarray(values("int32")[0]), values("int32")[0]),
    "whole floats": lambda: (Image.fromarray(CLASSES[0].astype("float32")), CLASSES[0]),
}
MASK_FILES = {
    "2-bit PNG": lambda: (png(CLASSES, 2), CLASSES[0]),
    "4-bit PNG": lambda: (png(CLASSES, 4), CLASSES[0]),
    "PGM up to 20": lambda: (ppm(CLASSES * 5, 20), CLASSES[0] * 5),
    "TIFF in which 0 is white": lambda: (tiff(CLASSES, photometric="miniswhite"), CLASSES[0]),
    "1-bit TIFF": lambda: (tiff(CLASSES > 1, photometric="miniswhite"), CLASSES[0] > 1),
    "uint32 TIFF": lambda: (tiff(values("uint32")), values("uint32")[0]),
    "volume": lambda: (tiff(values("uint8", pages=4)), values("uint8", pages=4)[:, 0]),
}


@pytest.mark.parametrize(
    ("name", "encoding"), [*itertools.product(MASKS, ["png", "pil"]), *itertools.product(MASK_FILES, ["png"])]
)
def test_a_mask_gives_its_class_numbers(store, name, encoding):
    value, classes = (MASKS | MASK_FILES)[name]()
    mask = read(store(value, encoding=encoding), "mask")
    assert (mask.dtype, mask.tolist()) == (torch.int64, classes.tolist())


def test_what_holds_no_class_numbers_is_no_mask(store):
    refused(store(image(0)), "mask", "has 3 bands")
    for value in (0.5, float("nan")):
        refused(store(Image.new("F", (2, 2), value)), "mask", "not whole numbers")


def test_a_palette_photo_as_a_tensor_gives_colours(store):
    colours = read(store(palette_image(0)), "tensor")
    assert colours.tolist() == bands_first(palette_image(0).convert("RGB")).tolist()


@pytest.fixture
def scenes(tmp_path):
    with sk.MDSWriter(tmp_path) as writer:
        for width in (2, 3):
            photo, mask = image(0, size=(width, 2)), Image.new("P", (width, 2), 15)
            writer.write({"photo": photo, "more": {"mask": mask, "views": [photo]}, "other": photo, "n": 1})
    return tmp_path


@pytest.mark.parametrize("workers", [0, 1])
def test_each_column_has_its_own_form(scenes, workers):
    forms = {"more.mask": "mask", "more": "bytes", "photo": "tensor"}
    dataset = sk.StreamingDataset(scenes, decode_images=forms, transform=dict if workers else None)
    (batch,) = sk.StreamingDataLoader(dataset, 2, num_workers=workers, pad={"photo": 0, "more.mask": -100})
    assert batch["photo"].shape == (2, 3, 2, 3)
    assert batch["more"]["mask"].tolist() == [[[15, 15, -100]] * 2, [[15, 15, 15]] * 2]
    assert batch["more"]["views"][0][0].startswith(b"\x89PNG")
    assert plain(batch["other"][1]) == plain(image(0, size=(3, 2)))


@pytest.mark.parametrize(
    ("forms", "said"),
    [
        ("array", "'array' is not known"),
        (["tensor"], "is not known"),
        ({"photo": "Mask"}, "is not known"),
        ({"foto": "tensor"}, "no column 'foto'. Choose from 'photo'"),
        ({"n": "mask"}, "'n', which holds no images"),
    ],
)
def test_a_wrong_form_is_named(scenes, forms, said):
    with pytest.raises(sk.ConfigError, match=said):
        sk.StreamingDataset(scenes, decode_images=forms)


@pytest.mark.parametrize("encoding", ["jpeg", "png", None])
def test_a_jpeg_that_was_only_looked_at_is_not_compressed_again(store, tmp_path, encoding):
    (path := tmp_path / "photo.jpg").write_bytes(data := image_file(0, "JPEG"))
    with Image.open(path) as on_disk, Image.open(io.BytesIO(data)) as in_memory:
        pixels = np.array(on_disk)
        in_memory.load()
    assert read(store(on_disk, encoding=encoding), "bytes") == data
    assert np.array_equal(read(store(in_memory, encoding=encoding)), pixels)
    for other in (image_file(1, "JPEG"), b"no image"):
        path.write_bytes(other)
        assert np.array_equal(read(store(on_disk, encoding=encoding)), pixels)


@pytest.mark.parametrize("encoding", ["jpeg", None])
def test_a_jpeg_that_was_edited_keeps_its_edit(store, tmp_path, encoding):
    image(0, size=(64, 32)).save(path := tmp_path / "photo.jpg")
    with Image.open(path) as drawn_on, Image.open(path) as shrunk:
        drawn_on.putpixel((0, 0), (1, 2, 3))
        shrunk.thumbnail((16, 16))
    assert plain(read(store(drawn_on, encoding=encoding))) == plain(drawn_on)
    small = read(store(shrunk, encoding=encoding))
    assert (small.size, small.format) == ((16, 8), "JPEG" if encoding else "PNG")


def test_a_file_that_was_looked_at_keeps_its_depth_and_pages(store, tmp_path):
    for data in (png(values("uint16", 3)), saved(frames(), "TIFF"), saved(frames(), "GIF")):
        (tmp_path / "file").write_bytes(data)
        for source in (tmp_path / "file", io.BytesIO(data)):
            with Image.open(source) as picture:
                picture.load()
                assert read(store(picture, encoding=None), "bytes") == data
                with pytest.raises(sk.SampleError, match="field 'x' .*more depth, bands or pages"):
                    store(picture, encoding="pil")


def test_one_frame_of_several_is_stored_only_as_a_copy(store):
    picture = Image.open(io.BytesIO(data := saved(frames(), "TIFF")))
    picture.putpixel((0, 0), (1, 2, 3))
    for page in (0, 2):
        picture.seek(page)
        with pytest.raises(sk.SampleError, match="several pages.*`seek.0.`.*`copy..`"):
            store(picture)
        assert plain(read(store(picture.copy()))) == plain(picture.copy())
    picture.seek(0)
    assert read(store(picture), "bytes") == data


def test_a_column_that_gets_its_type_late_leaves_earlier_images_whole(tmp_path):
    data = png(values("uint16", 3))
    with sk.MDSWriter(tmp_path) as writer:
        for late in (None, 1):
            writer.write({"x": Image.open(io.BytesIO(data)), "late": late})
    assert read(tmp_path, "bytes") == data


def test_scientific_files_are_uploaded_and_previewed(src, out, tmp_path, caplog):
    kinds = {"bands": values("uint16", 13), "stack": values("float64", pages=5), "flow": values("uint16", 3)}
    files = {"bands/0.tif": tiff(kinds["bands"]), "stack/0.tiff": tiff(kinds["stack"])}
    files["flow/0.png"] = png(kinds["flow"])
    convert(put(src, files), out, columns={name.split("/")[0]: name.replace("0", "{key}") for name in files})
    sample = sk.StreamingDataset(out, decode_images="tensor")[0]
    assert {name: sample[name].tolist() for name in kinds} == {k: v.tolist() for k, v in kinds.items()}
    with pytest.warns(sk.StreamkitWarning, match="came as a numpy array"):
        (batch,) = sk.StreamingDataLoader(sk.StreamingDataset(out), 1)
    assert batch["bands"][0].shape == (HEIGHT, WIDTH, 13)
    with warnings.catch_warnings(action="ignore", category=sk.StreamkitWarning):
        assert "uint16 (10, 12, 13)" in run("preview", out, "--png", tmp_path / "sheet.png")
    assert not caplog.messages
