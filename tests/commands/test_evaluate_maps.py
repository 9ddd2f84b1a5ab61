"""`evaluate` on generated slides with outlines."""

import json

import made_maps as made
import numpy as np
import pytest
import shapely
from made_maps import LESION, SIDE, TISSUE, dice, mapped, mm2, segment
from PIL import Image

from fewpatch.commands.evaluate import evaluate
from fewpatch.commands.predict import predict
from fewpatch.model.model import load_model
from fewpatch.patches.options import SlideOptions

pytestmark = pytest.mark.slow


@pytest.fixture
def slide(tmp_path):
    return made.outlined_slide(tmp_path / "slides" / "one.tif")


def test_scores_are_those_of_the_map_that_predict_makes(fine_model, slide, tmp_path):
    drawn = shapely.box(240, 80, 336, 176)  # beside the lesion, so that the scores are far from perfect
    made.annotate(slide, ("stroma", TISSUE), ("tumour", drawn))
    maps, tissue_map = evaluate(fine_model, slide, tmp_path / "scored").maps, segment(load_model(fine_model), slide).map
    for one, truth in zip(maps.per_class, (TISSUE - drawn, drawn), strict=True):
        found = mapped(tissue_map, one.name)
        expected = dice(found, truth), (found & truth).area / (found | truth).area, mm2(truth)
        assert (one.dice.value, one.iou.value, one.outlined_mm2) == pytest.approx(expected)
    share = predict(fine_model, slide, tmp_path / "out").table["share_tumour"][0]
    assert maps.share_error.value == pytest.approx(abs(share - drawn.area / TISSUE.area), abs=1e-5)


def test_maps_lead_the_summary_and_the_report(fine_model, slide, tmp_path):
    made.outlined_slide(slide.with_name("two & more.tif"), made.disc(200, 150, 150), seed=1)
    result = evaluate(fine_model, slide.parent, tmp_path / "scored")
    lines, figure = result.summary().splitlines(), f"{result.maps.dice.value:.3f}"
    assert lines[0].startswith("Mapped 2 slides") and lines[1].split()[:2] == ["Dice", figure]
    stored = json.loads((result.folder / "metrics.json").read_bytes(), parse_constant=pytest.fail)["maps"]
    assert stored["dice"]["value"] == pytest.approx(result.maps.dice.value) and stored["dice"]["value"] > 0.9
    assert [row["slide"] for row in stored["per_slide"]] == ["one", "two & more"]
    report = (result.folder / "report.html").read_text(encoding="utf-8")
    assert report.index(figure) < report.index("The map of two &amp; more") < report.index("Balanced accuracy")


def test_only_outlined_tissue_is_scored(fine_model, slide, tmp_path):
    outline, ignored = shapely.box(0, 0, 192, 320), shapely.box(64, 64, 128, 96)
    made.annotate(slide, ("stroma", outline), ("Ignore*", ignored), ("tumour", shapely.Point(300, 100)))
    scored = evaluate(fine_model, slide, tmp_path / "scored")
    assert "Only 'stroma' is outlined" in scored.summary() and scored.summary().startswith("Mapped 1 slide.")
    (only,) = scored.maps.per_class
    assert (only.name, only.outlined_mm2) == ("stroma", pytest.approx(mm2((outline & TISSUE) - ignored)))


def test_clicks_and_patch_boxes_give_no_map_scores(fine_model, slide, tmp_path):
    made.annotate(slide, ("stroma", shapely.box(64, 64, 64 + SIDE, 64 + SIDE)), ("tumour", shapely.Point(320, 112)))
    result = evaluate(fine_model, slide, tmp_path / "scored")
    assert (result.maps, result.accuracy) == (None, 1) and "Dice" not in result.summary()


def test_false_alarms_on_a_slide_with_nothing_to_outline_lower_the_dice(fine_model, slide, tmp_path):
    made.annotate(slide, ("tumour", LESION))
    made.write_slide(slide.with_name("clear.tif"), seed=1)  # it looks like the other, but is said to be all stroma
    maps = evaluate(
        fine_model, slide.parent, tmp_path / "scored", slide_options=SlideOptions(unannotated="stroma")
    ).maps
    assert [row["outlined"]["tumour"] for row in maps.per_slide] == pytest.approx([0, LESION.area / TISSUE.area])
    assert maps.per_class[1].dice.value == pytest.approx(2 / 3, abs=0.05)


def test_two_files_of_one_slide_keep_their_own_pictures(fine_model, slide, tmp_path):
    made.outlined_slide(slide.with_name("two.tif"), made.disc(200, 150, 150), seed=1)
    slide.with_name("list.csv").write_text("path,slide\none.tif,case\ntwo.tif,case\n", encoding="utf-8")
    result = evaluate(fine_model, slide.with_name("list.csv"), tmp_path / "scored")
    lines = (result.folder / "report.html").read_text(encoding="utf-8").splitlines()
    assert len({line for line in lines if "The map of case" in line}) == 2


def test_outlines_on_pictures_are_scored(fine_model, tmp_path):
    (tmp_path / "regions").mkdir()
    path = tmp_path / "regions" / "one.png"
    Image.fromarray(made.paint(stroma=TISSUE, tumour=LESION)).save(path)
    made.annotate(path, ("stroma", TISSUE), ("tumour", LESION))
    for data in path, path.parent:
        maps = evaluate(fine_model, data, tmp_path / "scored", mpp=0.5).maps
        assert maps.dice.value > 0.9
        assert np.sum([one.outlined_mm2 for one in maps.per_class]) == pytest.approx(mm2(TISSUE))
