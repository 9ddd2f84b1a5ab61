"""Images in memory and data frames give the patches that the same files would."""

import made_slides
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from PIL import Image
from torch.utils.data import DataLoader

import fewpatch
from fewpatch.errors import InputError

LABELS = ["dark", "pink", "pale"] * 4
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
FORMS = {
    "array": lambda pixels: pixels,
    "list": list,
    "int64": lambda pixels: pixels.astype(np.int64),
    "floats": lambda pixels: pixels / 255,
    "channels first": lambda pixels: pixels.transpose(0, 3, 1, 2),
    "tensor": lambda pixels: (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).requires_grad_(),
    "PIL": lambda pixels: [Image.fromarray(one) for one in pixels],
    "RGBA": lambda pixels: [Image.fromarray(one).convert("RGBA") for one in pixels],
    "series": lambda pixels: pd.Series(list(pixels)),
    "frame": lambda pixels: pd.DataFrame({"picture": list(pixels)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels_in_order(form):
    patches = fewpatch.load(FORMS[form](PIXELS))
    assert np.array_equal(patches.read(range(12)), PIXELS) and patches.mpp is None


@pytest.mark.parametrize("image", [PIXELS[0], Image.fromarray(PIXELS[0]), torch.from_numpy(PIXELS[0]).permute(2, 0, 1)])
def test_one_image_is_one_patch(image):
    assert np.array_equal(fewpatch.load(image).read([0]), PIXELS[:1]) and len(fewpatch.load(image)) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PIXELS.astype(np.float32), "floats must be RGB from 0 to 1"),
        ((PIXELS / 255 - 0.485) / 0.229, "do not normalise"),
        (np.full((32, 32, 3), np.nan), "floats must be RGB"),
        (PIXELS.astype(np.uint16) * 16, "Scale them to uint8"),
        (PIXELS[..., 0], "not an RGB image"),
        (PIXELS[0, ..., 0], "not an RGB image"),
        (PIXELS > 9, "not an RGB image"),
        ([PIXELS[0], None], "image 1"),
        (PIXELS[:0], "empty"),
        ({"a": PIXELS}, "This dict is not DATA"),
        (pd.DataFrame({"image": list(PIXELS), "mpp": 352.8}), "one mpp is 352.8"),
    ],
)
def test_what_is_not_rgb_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        fewpatch.load(data)


def test_labels_must_match_the_images(tmp_path):
    assert fewpatch.load(PIXELS, labels=torch.arange(12) % 2).table["label"].tolist() == ["0", "1"] * 6
    with pytest.raises(InputError, match="Give one for each"):
        fewpatch.load(PIXELS, labels=LABELS[:5])
    with pytest.raises(InputError, match="its own labels"):
        fewpatch.load(tmp_path, labels=LABELS)


def test_a_frame_gives_ids_and_resolutions_and_missing_values():
    frame = pd.DataFrame(
        {"img": list(PIXELS[:3]), "Class": [1, None, 2], "patient_id": ["007", "7", "8"], "mpp": 0.25}, index=[5, 9, 2]
    )
    patches = fewpatch.load(frame, at_mpp=0.5)
    assert patches.table[["id", "label", "patient"]].to_numpy().tolist() == [
        ["image 5", "1", "007"],
        ["image 9", "", "7"],
        ["image 2", "2", "8"],
    ]
    assert (patches.size_px, patches.mpp) == (16, 0.5)


def test_a_frame_of_paths_is_a_label_table_and_pixels_in_memory_have_their_files_keys(tmp_path, monkeypatch):
    _, table = tiny.write_patches(tmp_path / "patches")
    monkeypatch.chdir(tmp_path)
    from_file, frame = fewpatch.load(table), pd.read_csv(table)
    assert fewpatch.load(frame).key == from_file.key
    assert fewpatch.load(frame.assign(path=[Image.open(path) for path in frame["path"]])).key == from_file.key
    assert fewpatch.load(frame["path"], labels=frame["label"]).targets.tolist() == from_file.targets.tolist()
    with pytest.raises(InputError, match=r"data frame: no file was found for 1 row: lost\.png"):
        fewpatch.load(frame.replace({frame["path"][3]: "lost.png"}))


def test_a_frame_names_places_on_slides(tmp_path):
    slide = made_slides.annotated_slide(tmp_path / "one.tif", seed=1)
    frame = pd.DataFrame({"path": [slide], "x": [64], "y": [128], "width": [32], "height": [32], "label": ["a"]})
    patches = fewpatch.load(frame, size_px=32, at_mpp=0.5)
    assert np.array_equal(patches.read([0])[0], fewpatch.Slide(slide).read(64, 128, 32, 32, 32, 32))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_data_loader_gives_what_a_model_takes(training_slide, workers):
    patches = fewpatch.load(training_slide, size_px=32).take(range(3, 23))
    images, targets = (torch.cat(part) for part in zip(*DataLoader(patches, 8, num_workers=workers), strict=True))
    assert images.dtype == torch.float32 and targets.tolist() == patches.targets.tolist()
    assert torch.equal(images, torch.from_numpy(patches.read(range(20))).permute(0, 3, 1, 2) / 255)
