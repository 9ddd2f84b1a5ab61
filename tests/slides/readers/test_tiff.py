"""TIFFs as other programs lay them out: each gives the true colours, as a slide and as a patch, or is refused."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from made_slides import picture
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.slides.readers.formats import is_slide
from fewpatch.slides.readers.images import read_image
from fewpatch.slides.slide import Slide

PIXELS = picture()
PLANES = np.moveaxis(PIXELS, 2, 0)
HEIGHT, WIDTH, _ = PIXELS.shape
TILED = {"tile": (64, 64)}
GREY = {"photometric": "minisblack", **TILED}
QPI = "<PerkinElmer-QPI-ImageDescription><ImageType>{}</ImageType></PerkinElmer-QPI-ImageDescription>"


def check_colours(path, slack=0):
    with Slide(path, 0.5) as slide:
        for pixels in slide.read(0, 0, WIDTH, HEIGHT, WIDTH, HEIGHT), read_image(path):
            assert np.abs(pixels.astype(int) - PIXELS).mean() <= slack


def retag(path, photometric):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["PhotometricInterpretation"].overwrite(photometric)


@pytest.mark.parametrize("space", ["RGB", "YCbCr"])
@pytest.mark.parametrize(("compression", "photometric"), [(33004, 2), (33003, 2), (34712, 6)])
def test_jpeg_2000_may_hold_either_colour_space(tmp_path, space, compression, photometric):
    stored = np.asarray(Image.fromarray(PIXELS).convert(space))
    corners = [(y, x) for y in range(0, HEIGHT, 64) for x in range(0, WIDTH, 64)]
    tiles = (imagecodecs.jpeg2k_encode(stored[y : y + 64, x : x + 64], codecformat="j2k") for y, x in corners)
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=PIXELS.shape, dtype="uint8", compression=compression, **TILED)
    retag(tmp_path / "a.tif", photometric)
    check_colours(tmp_path / "a.tif", 1.5)


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif"])
@pytest.mark.parametrize("tile", [None, (64, 64)])
def test_bio_formats_jpeg_planes(tmp_path, name, tile):
    tifffile.imwrite(tmp_path / name, PLANES, photometric="rgb", planarconfig="separate", compression="jpeg", tile=tile)
    retag(tmp_path / name, 6)
    check_colours(tmp_path / name, 1)


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif", "a.svs"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_deep_slides_with_a_hot_pixel(tmp_path, name, bits):
    samples = PIXELS.astype(np.uint16) << (bits - 8)
    samples[0, 0] = 65535
    tifffile.imwrite(tmp_path / name, samples, photometric="rgb", **TILED)
    assert np.abs(Slide(tmp_path / name, 0.5).thumbnail(WIDTH).astype(int) - PIXELS)[1:].max() <= 1


@pytest.mark.parametrize(
    "channels",
    [{"Name": ["Blue", "Green", "Red"]}, {"Name": ["BF_B", "BF_G", "BF_R"]}, {"Color": [65535, 16711935, -16776961]}],
)
def test_ome_channels_in_another_order(tmp_path, channels):
    tifffile.imwrite(tmp_path / "a.ome.tif", PLANES[::-1], metadata={"axes": "CYX", "Channel": channels}, **GREY)
    check_colours(tmp_path / "a.ome.tif")


@pytest.mark.parametrize("order", [None, [2, 0, 1]])
def test_imagej_composites(tmp_path, order):
    tables = {"LUTs": [np.outer(np.eye(3)[c], np.arange(256)).astype(np.uint8) for c in order]} if order else {}
    tifffile.imwrite(tmp_path / "a.tif", PLANES[order or [0, 1, 2]], imagej=True, metadata={"axes": "CYX", **tables})
    check_colours(tmp_path / "a.tif")


def test_a_fourth_sample_of_padding_is_not_transparency(tmp_path):
    padded = np.pad(PIXELS, ((0, 0), (0, 0), (0, 1)))
    tifffile.imwrite(tmp_path / "a.tif", padded, photometric="rgb", extrasamples=["unspecified"], **TILED)
    check_colours(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "samples", "options"),
    [
        ("a.ome.tif", PLANES[[0, 1, 2, 0, 1]], {}),
        ("a.ome.tif", PLANES, {"metadata": {"axes": "CYX", "Channel": {"Name": ["DAPI", "FITC", "Cy5"]}}}),
        ("a.ome.tif", 245 - PLANES, {"metadata": {"axes": "CYX"}}),
        ("a.ome.tif", PLANES, {"metadata": {"axes": "ZYX"}}),
        ("a.qptiff", PLANES, {"software": "PerkinElmer-QPI", "description": QPI.format("FullResolution")}),
        ("a.tif", PLANES[[0, 1, 2, 0]], {"planarconfig": "separate"}),
    ],
    ids=["five", "dyes", "dark", "focal planes", "QPTIFF", "four samples"],
)
def test_channels_that_are_not_colours_are_refused(tmp_path, name, samples, options):
    tifffile.imwrite(tmp_path / name, samples, **options, **GREY)
    for read in read_image, lambda path: Slide(path, 0.5):
        with pytest.raises(InputError, match=rf"{name}.*[Ff]luorescence"):
            read(tmp_path / name)


def test_brightfield_qptiff(tmp_path):
    tags = {"software": "PerkinElmer-QPI", "metadata": None, "resolution": (4e4, 4e4), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as tiff:
        tiff.write(PIXELS, description=QPI.format("FullResolution"), **tags, **TILED)
        tiff.write(PIXELS[::8, ::8], description=QPI.format("Thumbnail"), **tags)
        tiff.write(PIXELS[::2, ::2], description=QPI.format("ReducedResolution"), subfiletype=1, **tags, **TILED)
        tiff.write(np.zeros((900, 400, 3), np.uint8), description=QPI.format("Overview"), **tags)
    slide = Slide(tmp_path / "a.qptiff")
    assert is_slide(slide.path) and (slide.mpp, slide.downsamples) == (0.25, (1, 2))
    check_colours(slide.path)


@pytest.mark.parametrize("preview", [{}, {"subfiletype": 1}, {"subfiletype": 1, **TILED}])
def test_a_preview_that_comes_first_is_not_the_scan(tmp_path, preview):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(PIXELS[::8, ::8], metadata=None, **preview)
        tiff.write(PIXELS, metadata=None, **TILED)
    assert is_slide(tmp_path / "a.tif")
    check_colours(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif"])
@pytest.mark.parametrize("second", [PIXELS, PIXELS[:200]])
def test_several_scans_in_one_file_are_refused(tmp_path, name, second):
    with tifffile.TiffWriter(tmp_path / name) as tiff:
        tiff.write(PIXELS, **TILED)
        tiff.write(second, **TILED)
    with pytest.raises(InputError, match=r"2 scans.*bfconvert"):
        Slide(tmp_path / name, 0.5)
