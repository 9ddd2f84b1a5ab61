import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.slides.readers import images
from fewpatch.slides.readers.images import read_header, read_image
from fewpatch.slides.slide import Slide

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
GREY = RGB[..., :1].repeat(3, axis=2)


@pytest.mark.parametrize("name", ["a.png", "a.PNG", "a.bmp", "a.v2.Tif"])
def test_lossless_formats_keep_their_pixels(tmp_path, name):
    Image.fromarray(RGB).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), RGB)
    assert read_header(tmp_path / name) == images.Header(30, 20, grey=False)


def test_content_counts_more_than_the_extension(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.tif", format="PNG")
    assert np.array_equal(read_image(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(("gain", "slack"), [(257, 0), (64, 1), (16, 1), (4, 1), (1, 0)])
@pytest.mark.parametrize("grey", [False, True])
def test_deep_images_are_neither_clipped_nor_dark(tmp_path, suffix, gain, slack, grey):
    imagecodecs.imwrite(path := tmp_path / f"a{suffix}", (RGB[..., 0] if grey else RGB).astype(np.uint16) * gain)
    assert np.abs(read_image(path).astype(int) - (GREY if grey else RGB)).max() <= slack
    assert read_header(path).grey == grey


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_transparency_is_white(tmp_path, suffix):
    rgba = np.dstack([RGB, np.full((20, 30), 255, np.uint8)])
    rgba[0, :2] = (0, 0, 0, 0), (55, 55, 55, 51)
    Image.fromarray(rgba).save(path := tmp_path / f"a{suffix}")
    pixels = read_image(path)
    assert pixels[0, :2].tolist() == [[255] * 3, [215] * 3]
    assert np.array_equal(pixels[1:], RGB[1:])


def test_ink_palette_planar_and_float_images(tmp_path):
    Image.fromarray(RGB).convert("CMYK").save(tmp_path / "cmyk.tif")
    tifffile.imwrite(tmp_path / "planar.tif", RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    tifffile.imwrite(tmp_path / "float.tif", (RGB / 255).astype(np.float32), photometric="rgb")
    for name in ("cmyk.tif", "planar.tif", "float.tif"):
        assert np.array_equal(read_image(tmp_path / name), RGB), name
    palette = Image.fromarray(RGB).quantize()
    for name in ("palette.png", "palette.tif"):
        palette.save(tmp_path / name)
        assert np.array_equal(read_image(tmp_path / name), palette.convert("RGB")), name


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6])
def test_a_file_cut_short_is_named(tmp_path, suffix, share):
    Image.fromarray(RGB).save(path := tmp_path / f"cut{suffix}", **({"quality": 100} if suffix == ".jpg" else {}))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(InputError, match=f"cut{suffix}: cannot read"):
        read_image(path)


def test_images_that_hold_no_colours_are_refused(tmp_path):
    many = np.zeros((9, 9, 7), np.uint8)
    tifffile.imwrite(tmp_path / "many.tif", many, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "nan.tif", np.full((9, 9), np.nan, np.float32))
    for name in ("many.tif", "nan.tif"):
        with pytest.raises(InputError, match="8-bit RGB"):
            read_image(tmp_path / name)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_size_limit(tmp_path, monkeypatch, suffix):
    Image.fromarray(RGB).save(path := tmp_path / f"a{suffix}")
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 599)
    with pytest.raises(InputError, match="too large"):
        read_image(path)


@pytest.mark.parametrize(
    ("tags", "mpp"),
    [
        ({"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}, 0.5),
        ({"resolution": (101_600, 101_600), "resolutionunit": "INCH"}, 0.25),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "um"}}, 0.5),
        ({"resolution": (0.004, 0.004), "imagej": True, "metadata": {"unit": "nm"}}, 0.25),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "\\u00B5m"}}, 0.5),
        ({"resolution": (300, 300), "imagej": True, "metadata": {"unit": "inch"}}, None),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.25}}, 0.25),
        ({"ome": True, "metadata": {"PhysicalSizeX": 2500, "PhysicalSizeXUnit": "Å"}}, 0.25),
        ({"ome": True, "metadata": {"PhysicalSizeX": 352.8}, "resolution": (2e4, 2e4), "resolutionunit": 3}, 0.5),
        ({"description": "Aperio Image Library|AppMag = 20|MPP = 0,499", "metadata": None}, 0.499),
        ({"resolution": (1250, 1250), "resolutionunit": "CENTIMETER"}, 8),
        ({"resolution": (72, 72), "resolutionunit": "INCH"}, None),
        ({"resolution": (4800, 4800), "resolutionunit": "INCH"}, None),
        ({"resolution": (2, 2), "resolutionunit": "NONE"}, None),
    ],
)
def test_only_a_plausible_resolution_is_believed(tmp_path, tags, mpp):
    tifffile.imwrite(tmp_path / "a.tif", RGB, **tags)
    assert read_header(tmp_path / "a.tif").mpp == mpp
    assert Slide(tmp_path / "a.tif", 1).mpp == (mpp or 1)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize(("dpi", "mpp"), [(50_800, 0.5), (96, None)])
def test_png_and_jpeg_may_state_a_resolution(tmp_path, name, dpi, mpp):
    Image.fromarray(RGB).save(tmp_path / name, dpi=(dpi, dpi))
    assert read_header(tmp_path / name).mpp == mpp
    assert Slide(tmp_path / name, 1).mpp == (mpp or 1)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.png", np.uint16, 4095), ("a.tif", np.uint16, 1023), ("a.jp2", np.uint16, 4095), ("a.tif", np.float32, 1)],
)
def test_a_hot_pixel_darkens_nothing(tmp_path, name, dtype, white):
    samples = (RGB * (white / 255)).astype(dtype)
    samples[0, 0] = 65535
    if name == "a.tif":
        tifffile.imwrite(tmp_path / name, samples, photometric="rgb")
    else:
        imagecodecs.imwrite(tmp_path / name, samples)
    assert np.abs(read_image(tmp_path / name).astype(int) - RGB)[1:].max() <= 1
