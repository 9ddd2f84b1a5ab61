"""What else lies in a folder of slides or patches."""

import numpy as np
import pytest
from made_slides import picture, write_slide
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.listing import list_files
from fewpatch.slides.slide import Slide

TISSUE = np.random.default_rng(0).integers(60, 220, (48, 48, 3), dtype=np.uint8)
MASK = np.tri(48, dtype=np.uint8)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def listed(folder, skip_bad=True):
    problems = Problems("data", skip_bad, quiet=True)
    return list_files(folder, problems)["id"].tolist(), problems.found


@pytest.mark.parametrize("name", ["c.vsi", "c.iSyntax", "c.lif", "c.nd2", "c.kfb", "c.sdpc", "c.ome.zarr/0/0"])
def test_a_slide_that_cannot_be_read_is_named_until_it_is_converted(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(bytes(64))
    name = name.partition("/")[0]
    save(tmp_path / "c.jpg", TISSUE)
    assert listed(tmp_path)[0] == listed(tmp_path / name)[0] == [name]
    with pytest.raises(InputError, match=rf"{name}.*not supported.*TIFF"):
        Slide(tmp_path / name)
    write_slide(tmp_path / "c.ome.tif")
    assert listed(tmp_path)[0] == ["c.ome.tif"]


def test_an_unreadable_slide_among_patches_is_a_failed_input(tmp_path):
    save(tmp_path / "a" / "1.png", TISSUE)
    (tmp_path / "a" / "c.vsi").touch()
    ids, problems = listed(tmp_path)
    assert ids == ["a/1.png"] and [problem.failed for problem in problems] == [1]
    with pytest.raises(InputError, match=r"c\.vsi"):
        listed(tmp_path, skip_bad=False)


@pytest.mark.parametrize(
    "name",
    ["a-1.jpg", "a-1.tif.png", "a-1_Macro.jpg", "thumb_a-1.png", "thumbnail.jpg", "previews/a-1.tif", "masks/7.png"],
)
def test_a_picture_beside_a_scan_is_not_a_slide(tmp_path, name):
    write_slide(tmp_path / "a-1.tif")
    save(tmp_path / name, np.tile(TISSUE, (1, 44, 1)))
    ids, problems = listed(tmp_path)
    assert ids == ["a-1.tif"] and name in problems[0].message


def test_a_tiled_mask_is_left_out_but_no_slide_for_its_name_alone(tmp_path):
    for name in "tumor_001.tif", "tumor_001_Mask.tif", "tumor_001_HE.tif", "b_overview.tif":
        write_slide(tmp_path / name)
    assert listed(tmp_path)[0] == ["b_overview.tif", "tumor_001.tif", "tumor_001_HE.tif"]


@pytest.mark.parametrize(
    "mask", ["a/x_1.png", "a/x_1-labelled.png", "a/x_1_mask.jpg", "a/mask_9.tif", "labels/x_1.png", "a/x_1_anno.bmp"]
)
def test_a_mask_is_not_a_patch(tmp_path, mask):
    save(tmp_path / "a" / "x_1.jpg", TISSUE)
    save(tmp_path / mask, MASK)
    ids, problems = listed(tmp_path)
    assert ids == ["a/x_1.jpg"] and mask in problems[0].message


def test_tissue_and_glass_are_patches_whatever_their_names(tmp_path):
    glass = np.full_like(TISSUE, 255)
    files = {"a/1.jpg": TISSUE, "a/1.png": TISSUE, "a/1_mask.png": TISSUE, "b/1.png": glass, "b/seg_2.png": glass}
    for name, pixels in files.items():
        save(tmp_path / name, pixels)
    assert listed(tmp_path) == (list(files), [])


def test_a_core_that_is_a_little_smaller_is_a_slide_too(tmp_path):
    for name, side in ("a.jpg", 1100), ("b.jpg", 2100):
        Image.fromarray(picture()).resize((side, 1100), Image.Resampling.NEAREST).save(tmp_path / name)
    assert list_files(tmp_path, Problems("data"))["is_slide"].tolist() == [True, True]
