"""Training on images in memory, and classifying them."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from PIL import Image

import fewpatch

LABELS = list(tiny.COLOURS) * 4


def draw(seed, side=tiny.SIDE):
    rng = np.random.default_rng(seed)
    return np.stack([tiny.patch(label, rng, side) for label in LABELS])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    frame = pd.DataFrame({"image": list(draw(0)), "label": LABELS, "patient": np.arange(12) // 3})
    return fewpatch.train(frame, tmp_path_factory.mktemp("m") / "m.safetensors", recipe=tiny.recipe(), mpp=0.5)


def test_images_get_their_classes_in_order(trained):
    result = fewpatch.classify(trained.path, draw(1))
    assert result.table["prediction"].tolist() == LABELS
    assert np.array_equal(result.table.filter(like="prob_"), result.probabilities)


def test_equal_images_each_keep_their_row(trained, tmp_path):
    Image.fromarray(draw(1)[0]).save(tmp_path / "a.png")
    for images in [tmp_path / "a.png"] * 3, [Image.open(tmp_path / "a.png")] * 3:
        assert fewpatch.classify(trained.model, images).table["prediction"].tolist() == LABELS[:1] * 3


def test_another_size_is_resampled_by_its_resolution_and_never_squeezed(trained):
    large = draw(1, 64)
    expected = fewpatch.classify(trained.model, large[:, 16:48, 16:48]).probabilities
    assert np.array_equal(fewpatch.classify(trained.model, large, mpp=0.5).probabilities, expected)
    assert fewpatch.classify(trained.model, large, mpp=0.25).table["prediction"].tolist() == LABELS
    for data in large, fewpatch.load(large):
        with pytest.raises(fewpatch.InputError, match="whether to crop or to shrink"):
            fewpatch.classify(trained.model, data)


def test_floats_to_255_get_an_error(trained):
    with pytest.raises(fewpatch.InputError, match="Divide 0 to 255 by 255"):
        fewpatch.classify(trained.model, draw(1).astype(float))


def test_a_model_refuses_what_is_not_rgb_from_0_to_1(trained):
    images = torch.from_numpy(draw(1)).permute(0, 3, 1, 2)
    assert [trained.model.classes[at] for at in trained.model(images / 255).argmax(1)] == LABELS
    for wrong in images.float(), images, (images / 255 - 0.6) / 0.2, images.permute(0, 2, 3, 1) / 255, draw(1) / 255:
        with pytest.raises(fewpatch.InputError, match="from 0 to 1"):
            trained.model(wrong)


def test_other_commands_take_data_in_memory(trained, tmp_path):
    frame = pd.DataFrame({"image": list(draw(2)), "label": LABELS})
    assert fewpatch.inspect(frame).patches == 12
    assert fewpatch.evaluate(trained.model, frame, tmp_path / "scored", mpp=0.5).accuracy == 1
    assert fewpatch.predict(trained.model, draw(2), tmp_path / "found", mpp=0.5).table["label"].tolist() == LABELS
    assert fewpatch.embed(draw(2), model=trained.model, mpp=0.5).features.shape == (12, trained.model.encoder.width)
    with pytest.raises(fewpatch.InputError, match="cannot name images in memory"):
        fewpatch.suggest(draw(2), tmp_path / "round.csv", n=2, model=trained.model, mpp=0.5)


@pytest.mark.slow
def test_a_frame_of_slides_is_scanned(model, training_slide, tmp_path):
    frame = pd.DataFrame({"slide": [training_slide], "patient": "P-train"}).set_index("slide")
    assert fewpatch.predict(model, frame, tmp_path).table[["slide", "patient"]].values.tolist() == [
        ["taught", "P-train"]
    ]
