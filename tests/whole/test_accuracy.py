"""The default recipe with its published weights, on real tissue."""

import os

import pandas as pd
import pytest

import fewpatch
from fewpatch.model.presets import DEFAULT_BACKBONE
from fewpatch.model.published import find_preset, find_weights

LEAST_ACCURACY = 0.85  # it scores 0.88, and 0.685 with the encoder's weights left random


@pytest.mark.slow
def test_twelve_labels_a_class_classify_colorectal_tissue(shared, tmp_path):
    try:
        find_weights(find_preset(DEFAULT_BACKBONE))
    except fewpatch.InputError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    table = pd.read_csv(shared / "crc.csv", dtype=str).sample(frac=1, random_state=0)
    table["path"] = [shared / path for path in table["path"]]
    table.groupby("label").head(12).to_csv(tmp_path / "train.csv", index=False)
    table.groupby("label").tail(50).to_csv(tmp_path / "test.csv", index=False)

    model = fewpatch.train(tmp_path / "train.csv", tmp_path / "model.safetensors", mpp=0.495).path

    # Other tiles of the same slides: a guard against regressions, not an estimate for new patients.
    assert fewpatch.evaluate(model, tmp_path / "test.csv", tmp_path / "scored", mpp=0.495).accuracy >= LEAST_ACCURACY
