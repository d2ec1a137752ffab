"""Image files as `opkiln run` reads and writes them."""

import numpy as np
import pytest
from helpers import codes
from PIL import ExifTags, Image

import opkiln
from opkiln.tools import image_files

RGB = codes(5, 6, 3, dtype=np.uint8)
GREY = RGB[:, :, 0]
ALPHA = np.full((5, 6), 255, np.uint8)


@pytest.fixture
def read(tmp_path):
    def read(image, shape=(1, 5, 6, 3), name="a b.png", dtype="float32", levels=(0, 255), resize=None, **saving):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(tmp_path / name, **saving)
        return image_files.read(tmp_path / name, shape, np.dtype(dtype), levels, resize)

    return read


def test_every_way_to_store_a_picture_gives_the_same_tensor(read):
    for suffix in ("png", "bmp", "tiff", "ppm"):
        assert np.array_equal(read(RGB, name=f"a.{suffix}"), RGB[None])
    for stored in (np.dstack([RGB, ALPHA]), Image.fromarray(RGB).quantize()):
        assert np.array_equal(read(stored), RGB[None])
    assert np.array_equal(read(Image.fromarray(RGB).convert("CMYK"), name="a.tiff"), RGB[None])
    deep = GREY.astype(np.uint16) * 257
    greys = [(GREY, "png"), (GREY, "gif"), (np.dstack([GREY, ALPHA]), "png"), (deep, "png"), (deep, "pgm")]
    for stored, suffix in [*greys, (deep.astype(">u2"), "tiff")]:
        assert np.array_equal(read(stored, name=f"a.{suffix}"), np.dstack([GREY] * 3)[None])
    assert np.array_equal(read(GREY > 99, (5, 6)), (GREY > 99) * 255)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "webp"])
def test_a_photo_is_turned_upright(read, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = read(np.rot90(RGB), None, name=f"a.{suffix}")[0]
    assert np.array_equal(read(np.rot90(RGB), name=f"a.{suffix}", exif=exif)[0], np.rot90(stored, -1))


def test_transparency_is_kept_or_laid_on_white(read):
    rgba = np.uint8([[[10, 20, 30, 0], [0, 0, 0, 51]]])
    assert np.array_equal(read(rgba, (1, 1, 2, 4))[0], rgba)
    assert read(rgba, (1, 2, 3)).tolist() == [[[255] * 3, [204] * 3]]
    assert read(np.uint8([[5, 6]]), (1, 2, 1), transparency=5).ravel().tolist() == [255, 6]
    assert np.array_equal(read(RGB, (5, 6, 4)), np.dstack([RGB, ALPHA]))


def test_the_model_sets_layout_and_dtype(read):
    assert np.array_equal(read(RGB, (None, 3, 5, 6))[0], RGB.transpose(2, 0, 1))
    assert np.array_equal(read(RGB, (None, None, None, 3), dtype="uint8")[0], RGB)
    assert read(GREY, None).shape == (1, 5, 6, 1)
    assert abs(read(RGB, (None, 5, 6))[0] - np.asarray(Image.fromarray(RGB).convert("L"))).max() <= 0.51
    assert np.allclose(read(RGB, levels=(-1, 1))[0], RGB / 127.5 - 1, atol=1e-6)
    deep = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    assert np.array_equal(read(deep, deep.shape, dtype="uint16", levels=(0, 65535)), deep)


def test_resizing(read):
    bands = np.repeat(np.uint8([[0, 100, 200]]), 8, 1).repeat(8, 0)
    assert np.array_equal(read(bands, (8, 8), resize="crop"), np.full((8, 8), 100))
    assert read(bands, (4, 12), resize="stretch")[0, [0, 6, 11]].tolist() == [0, 100, 200]


def test_refusals(read, tmp_path, monkeypatch):
    for message, image, options in [
        ("is 6 wide and 5 high, but the model takes 9 by 8; pass --resize", RGB, {"shape": (1, 8, 9, 3)}),
        (r"shape \[\?, 30\] is not one image", RGB, {"shape": (None, 30)}),
        (r"shape \[2, 5, 6, 3\] is not one image", RGB, {"shape": (2, 5, 6, 3)}),
        ("uint8 cannot hold the levels", RGB, {"dtype": "uint8", "levels": (-1, 1)}),
        ("no set black and white", GREY.astype(np.float32), {"name": "a.tiff"}),
        ("holds 2 frames", GREY, {"name": "a.gif", "save_all": True, "append_images": [Image.fromarray(~GREY)]}),
        ("is not a .npy file, a .npz file or an image", RGB, {"name": "a.eps"}),
    ]:
        with pytest.raises(opkiln.Error, match=message):
            read(image, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(opkiln.Error, match="exceeds limit"):
        read(RGB)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "gif", "bmp", "webp"])
def test_a_damaged_image_is_read_or_refused(tmp_path, suffix):
    Image.fromarray(RGB).save(path := tmp_path / f"a.{suffix}")
    content, refused = path.read_bytes(), 0
    for i in range(0, min(len(content), 240), 3):
        for damaged in (content[:i], content[:i] + bytes([content[i] ^ 0x55]) + content[i + 1 :]):
            path.write_bytes(damaged)
            try:
                assert image_files.read(path, (1, 5, 6, 3), np.dtype("float32"), (0, 255), None).shape == (1, 5, 6, 3)
            except opkiln.Error:
                refused += 1
    assert refused


def test_writing(tmp_path):
    path, deep = tmp_path / "out.png", codes(5, 6, dtype=np.uint16)
    for array, levels, expected in [
        (RGB[None], (0, 255), RGB),
        (RGB.transpose(2, 0, 1)[None] / np.float32(255), (0, 1), RGB),
        (GREY[None, :, :, None] > 99, (0, 1), (GREY > 99) * 255),
        (deep, (0, 65535), deep),
    ]:
        assert image_files.write(path, array, levels) == 0 and np.array_equal(Image.open(path), expected)
    assert image_files.write(path, np.float32([[-9, 3], [np.inf, 255.2]]), (0, 255)) == 2
    for array, message in [(np.full((2, 2), np.nan), "NaNs"), (np.zeros((1, 1000)), "not one image")]:
        with pytest.raises(opkiln.Error, match=message):
            image_files.write(path, array, (0, 255))
    assert np.asarray(Image.open(path)).tolist() == [[0, 3], [255, 255]]
