import pytest

from fewpatch.model.encoder import EncoderSettings
from fewpatch.training.recipe import load_recipe


@pytest.mark.parametrize(
    ("size_px", "mpp", "quick", "fast"),
    [(160, 0.5, 112, 64), (320, 0.25, 112, 64), (32, 0.25, 112, 64), (96, 0.97, 128, 80), (1000, 1, 224, 224)],
)
def test_the_default_input_follows_the_field_of_view(size_px, mpp, quick, fast):
    sides = [load_recipe(name).encoder.input_for("dino-small", size_px, mpp) for name in ("quick", "fast")]
    assert sides == [quick, fast]


def test_pixels_decide_for_other_encoders_and_for_a_recipe_that_gives_a_range():
    assert [EncoderSettings().input_for("resnet18", size_px, 0.5) for size_px in (96, 200, 300)] == [160, 200, 224]
    assert EncoderSettings(input_px=(160, 224)).input_for("dino-small", 150, 0.5) == 160
