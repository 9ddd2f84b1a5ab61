import pickle
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from made_slides import corrupt_tile, picture, unscan, write_leica, write_slide
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.slides import slide as slide_module
from fewpatch.slides.readers.formats import is_slide, merge_dicom_series
from fewpatch.slides.readers.pyramid import UnreadableRegion
from fewpatch.slides.readers.scanners import OpenSlidePyramid
from fewpatch.slides.slide import Slide

PIXELS = picture()
HEIGHT, WIDTH, _ = PIXELS.shape
APERIO = "Aperio Image Library v12\r\n448x320 JPEG/RGB Q=90|AppMag = 40"


def whole(slide):
    return slide.read(0, 0, slide.width, slide.height, slide.width, slide.height)


def error(a, b):
    return np.abs(a.astype(int) - b).mean()


def test_reads_the_stored_pixels_and_background_beyond_them(tmp_path):
    slide = Slide(write_slide(tmp_path / "a.tif", PIXELS[:301, :411]))
    assert (slide.width, slide.height, slide.mpp, slide.bounds) == (411, 301, 0.5, (0, 0, 411, 301))
    padded = np.pad(PIXELS[:301, :411], ((100, 100), (100, 100), (0, 0)), constant_values=255)
    for x, y in [(70, 45), (-20, -7), (380, 280), (420, 310), (-95, 10)]:
        assert np.array_equal(slide.read(x, y, 90, 50, 90, 50), padded[y + 100 : y + 150, x + 100 : x + 190])


def test_a_level_that_is_not_exactly_four_times_smaller_serves_four(tmp_path):
    path = corrupt_tile(write_slide(tmp_path / "a.tif", PIXELS[:319, :447]), 70, 70)
    slide = Slide(path)
    assert slide.downsamples[1] > 4
    assert error(slide.read(64, 64, 128, 64, 32, 16), PIXELS[66:128:4, 66:192:4]) < 6
    with pytest.raises(UnreadableRegion, match=r"a\.tif"):
        slide.read(64, 64, 128, 64, 64, 32)


@pytest.mark.parametrize("out", [(448, 320), (224, 160), (150, 107)])
def test_reading_in_blocks_gives_the_same_picture(tmp_path, monkeypatch, out):
    slide = Slide(write_slide(tmp_path / "a.tif", levels=(1,)))
    at_once = slide.read(0, 0, WIDTH, HEIGHT, *out)
    monkeypatch.setattr(slide_module, "_BLOCK_PX", 100)
    assert error(slide.read(0, 0, WIDTH, HEIGHT, *out), at_once) < 1
    assert error(slide.thumbnail(out[0]), at_once) < 1


@pytest.mark.parametrize(
    "tags", [{}, {"description": APERIO}, *({"resolution": (n, n), "resolutionunit": "INCH"} for n in (72, 300, 1200))]
)
def test_resolution_is_asked_for_and_never_guessed(tmp_path, tags):
    path = write_slide(tmp_path / "a.tif", mpp=None, **tags)
    with pytest.raises(InputError, match=r"a\.tif.*--mpp"):
        Slide(path)
    assert (Slide(path, 0.3).mpp, Slide(path, 0.3).states_mpp) == (0.3, False)


def test_a_stated_resolution_wins_with_a_warning(tmp_path, caplog):
    path = write_slide(tmp_path / "a.svs", mpp=None, description=f"{APERIO}|MPP = 0.499")
    assert Slide(path, 0.25).mpp == 0.499 and Slide(path).states_mpp
    assert "0.499" in caplog.text
    with pytest.raises(InputError, match="--mpp nan"):
        Slide(path, float("nan"))


def test_a_given_resolution_can_override_the_stated_one(tmp_path, caplog):
    path = write_slide(tmp_path / "a.tif", mpp=None, resolution=(2e3, 1e3), resolutionunit="CENTIMETER")
    slide = Slide(path, 0.5, override=True)
    assert (slide.mpp, slide.states_mpp, caplog.text) == (0.5, False, "")
    assert Slide(write_slide(tmp_path / "b.tif"), None, override=True).mpp == 0.5


def test_qupath_measures_from_a_scanners_bounds_but_not_from_a_sparse_tiffs(tmp_path):
    sparse = Slide(unscan(write_slide(tmp_path / "a.tif"), 64, 32, 384, 256))
    assert (sparse.bounds[:2], sparse.qupath_origin) == ((64, 32), (0, 0))
    leica = Slide(write_leica(tmp_path / "a.scn", PIXELS, 64, 32))
    assert (leica.bounds, leica.qupath_origin, leica.mpp) == ((64, 32, WIDTH - 64, HEIGHT - 32), (64, 32), 0.5)
    assert np.array_equal(whole(leica)[32:, 64:], PIXELS[32:, 64:])


def test_pixels_that_are_not_square_are_refused(tmp_path):
    with pytest.raises(InputError, match="square"):
        Slide(write_slide(tmp_path / "a.tif", mpp=None, resolution=(2e4, 1e4), resolutionunit="CENTIMETER"))


@pytest.mark.parametrize("tags", [{}, {"description": f"{APERIO}|MPP = 0.5"}], ids=["own reader", "OpenSlide"])
def test_unscanned_parts_are_white_and_a_bad_tile_spoils_no_other_read(tmp_path, tags):
    path = unscan(write_slide(tmp_path / "a.tif", compression="jpeg", **tags), 64, 32, 384, 256)
    slide = Slide(corrupt_tile(path, 100, 100))
    assert tags or slide.bounds == (64, 32, 320, 224)
    assert (slide.read(0, 0, 64, 64, 64, 64) == 255).all()

    def fails(x):
        try:
            return error(slide.read(x, 96, 32, 32, 32, 32), PIXELS[96:128, x : x + 32]) > 8
        except UnreadableRegion:
            return "unreadable"

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fails, [96, 64, 128, 256] * 10)) == ["unreadable", False, False, False] * 10


def test_our_decoding_equals_openslides(tmp_path):
    path = write_slide(tmp_path / "a.tif", compression="jpeg")
    assert np.array_equal(whole(Slide(path)), OpenSlidePyramid(path).read(0, (0, 0, WIDTH, HEIGHT)))


def test_a_jpeg_tile_whose_end_is_lost_is_unreadable(tmp_path):
    path = write_slide(tmp_path / "a.tif", compression="jpeg")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[30] + tiff.pages.first.databytecounts[30] - 40)
        file.write(bytes(40))
    with pytest.raises(UnreadableRegion):
        whole(Slide(path))


def test_an_overview_mends_damage_from_a_finer_level_and_marks_the_rest(tmp_path):
    clean = Slide(write_slide(tmp_path / "clean.tif")).thumbnail(112)
    path = corrupt_tile(write_slide(tmp_path / "a.tif"), 20, 20, level=1)
    pixels, damaged = Slide(path).overview(4)
    assert error(pixels, clean) < 0.5 and not damaged.any()
    damaged = Slide(corrupt_tile(path, 70, 70)).overview(4)[1]
    assert damaged[16:24, 16:24].all() and damaged.mean() < 0.1


@pytest.mark.parametrize("name", ["a.tif", "a.svs", "a.ndpi", "a.dcm"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_an_interrupted_copy_is_named(tmp_path, name, share):
    path = write_slide(tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"{name}.*again"):
        Slide(path)


@pytest.mark.parametrize("layout", ["interleaved", "planes", "channels"])
def test_ome_tiff_has_its_pyramid_and_resolution_and_never_its_label(tmp_path, layout):
    def stored(pixels):
        return pixels if layout == "interleaved" else np.moveaxis(pixels, 2, 0)

    options = {"tile": (32, 32), "photometric": "minisblack" if layout == "channels" else "rgb"}
    options["planarconfig"] = "separate" if layout == "planes" else None
    sizes = {f"PhysicalSize{axis}{unit}": value for axis in "XY" for unit, value in [("", 250), ("Unit", "nm")]}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(np.zeros((600, 600, 3), np.uint8), photometric="rgb", metadata={"Name": "label image"})
        tiff.write(stored(PIXELS), subifds=1, metadata=sizes, **options)
        tiff.write(stored(255 - PIXELS[::4, ::4]), subfiletype=1, **options)
    slide = Slide(tmp_path / "a.ome.tif")
    assert (slide.mpp, slide.downsamples) == (0.25, (1, 4))
    assert np.array_equal(whole(slide), PIXELS)
    assert np.array_equal(slide.thumbnail(112), 255 - PIXELS[::4, ::4])


def test_a_label_page_is_never_a_level(tmp_path):
    path = write_slide(tmp_path / "a.tif", levels=(1,))
    tifffile.imwrite(path, np.zeros((100, 100, 3), np.uint8), append="force", tile=(32, 32), subfiletype=1)
    assert Slide(path).downsamples == (1,)


@pytest.mark.parametrize("name", ["wide.png", "wide.tif"])
def test_a_large_plain_image_is_a_slide(tmp_path, name):
    pixels = np.tile(PIXELS[:130], (1, 5, 1))
    Image.fromarray(pixels).save(tmp_path / name)
    Image.fromarray(PIXELS).save(tmp_path / f"small_{name}")
    assert is_slide(tmp_path / name) and not is_slide(tmp_path / f"small_{name}")
    assert np.array_equal(whole(Slide(tmp_path / name, 0.5)), pixels)


def test_transparency_is_white(tmp_path):
    slide = Slide(write_slide(tmp_path / "a.tif", np.zeros((64, 64, 4), np.uint8)))
    assert (whole(slide) == 255).all()


def test_the_key_follows_the_content_and_a_slide_reopens(tmp_path):
    with Slide(write_slide(tmp_path / "a.tif")) as slide:
        assert Slide(shutil.copy(slide.path, tmp_path / "b é.tif")).key == slide.key
    assert Slide(corrupt_tile(tmp_path / "b é.tif", 99, 99)).key != slide.key
    assert np.array_equal(whole(pickle.loads(pickle.dumps(slide))), PIXELS)


def write_dicom(path, pixels, series, mpp):
    """One level as a single uncompressed frame, with the few elements that OpenSlide needs."""

    def element(tag, kind, value):
        if kind in ("US", "UL"):
            value = struct.pack("<H" if kind == "US" else "<I", value)
        elif kind == "SQ":
            value = struct.pack("<HHI", 0xFFFE, 0xE000, len(value)) + value
        elif isinstance(value, str):
            value = value.encode() + (b"\0" if kind == "UI" else b" ") * (len(value) % 2)
        length = struct.pack("<2xI" if kind in ("SQ", "OB") else "<H", len(value))
        return struct.pack("<HH", tag >> 16, tag & 0xFFFF) + kind.encode() + length + value

    height, width, _ = pixels.shape
    slide_class, instance = "1.2.840.10008.5.1.4.1.1.77.1.6", f"{series}.{width}"
    meta = element(0x20002, "UI", slide_class) + element(0x20010, "UI", "1.2.840.10008.1.2.1")
    spacing = element(0x289110, "SQ", element(0x280030, "DS", f"{mpp / 1000}\\{mpp / 1000}"))
    elements = [
        (0x80008, "CS", "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
        *[(0x80016, "UI", slide_class), (0x80018, "UI", instance), (0x20000E, "UI", series)],
        *[(0x209311, "CS", "TILED_FULL"), (0x280002, "US", 3), (0x280004, "CS", "RGB"), (0x280006, "US", 0)],
        *[(0x280008, "IS", "1"), (0x280010, "US", height), (0x280011, "US", width), (0x280100, "US", 8)],
        *[(0x280101, "US", 8), (0x280102, "US", 7), (0x280103, "US", 0), (0x480006, "UL", width)],
        *[(0x480007, "UL", height), (0x52009229, "SQ", spacing), (0x7FE00010, "OB", pixels.tobytes())],
    ]
    path.parent.mkdir(exist_ok=True)
    header = bytes(128) + b"DICM" + element(0x20000, "UL", len(meta)) + meta
    path.write_bytes(header + b"".join(element(*item) for item in elements))
    return path


def test_a_dicom_series_is_one_slide(tmp_path):
    folder = tmp_path / "case.7"
    files = [write_dicom(folder / f"{n}.dcm", PIXELS[::n, ::n], "1.2.3", 0.5 * n) for n in (1, 4)]
    assert merge_dicom_series(files) == [folder] and is_slide(folder)
    slide = Slide(folder)
    assert (slide.name, slide.mpp, slide.downsamples) == ("case.7", 0.5, (1, 4))
    assert np.array_equal(whole(slide), PIXELS)
    other = write_dicom(folder / "other.dcm", PIXELS[:64], "1.2.4", 0.5)
    assert merge_dicom_series([*files, other]) == [files[0], other] and not is_slide(folder)


@pytest.mark.parametrize(
    ("name", "mpp"),
    [("CMU-1-Small-Region.svs", 0.499), ("monusac_A9K0_3.svs", 0.19448), ("tcga-cr-7395-01a-01-ts1.svs", 0.5)],
)
def test_real_slides_read_as_in_openslide(shared, name, mpp):
    slide = Slide(shared / "slides" / name, 0.5)
    x, y = slide.width // 2, slide.height // 2
    assert slide.mpp == mpp
    assert np.array_equal(slide.read(x, y, 300, 300, 300, 300), OpenSlidePyramid(slide.path).read(0, (x, y, 300, 300)))
