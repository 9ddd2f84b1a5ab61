"""Files as users save them, through every command that reads them. Their pixels are tested where they are read."""

import shutil

import made_slides as made
import pandas as pd
import pytest
import tiny
from command_line import FIELD, NETWORK, contents, run, succeed
from PIL import Image

MPP = "--mpp", 0.5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.trained_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "étude à part").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.slow
def test_a_sheet_from_excel_gives_the_clean_sheets_model_and_scores(home, model):
    folder, clean = tiny.write_patches(home / "données", per_class=4)
    table = pd.read_csv(clean)
    table["path"] = table["path"].str.replace("/", "\\")
    table.loc[0, "label"] = " Dark"
    rows = table.rename(columns={"path": "File Name", "label": "Class", "slide": "SLIDE"}).to_csv(index=False, sep=";")
    (home / "excel.csv").write_text(f"Our labels;;\n\n{rows}", encoding="utf-8-sig")
    before = contents(folder)
    for sheet in clean, home / "excel.csv":
        succeed("train", sheet, "-o", sheet.stem + ".model", *MPP, *NETWORK)
        succeed("evaluate", model, sheet, "-o", sheet.stem + " scored", *MPP)
    assert (home / "excel.model").read_bytes() == (home / "données.model").read_bytes()
    scored = [pd.read_csv(home / f"{name} scored" / "predictions.csv") for name in ("excel", "données")]
    pd.testing.assert_frame_equal(*scored)
    assert contents(folder) == before


@pytest.mark.slow
def test_a_patch_cut_short_stops_training_and_is_counted_elsewhere(home, model):
    folder, _ = tiny.write_patches(home / "data", per_class=3)
    Image.open(folder / "pink" / "0.png").save(cut := folder / "pink" / "cut.jpg", quality=100)
    cut.write_bytes(cut.read_bytes()[:-200])
    for code, *command in [
        (1, "inspect", folder),
        (2, "pretrain", folder, "-o", "encoder", *NETWORK, *FIELD),
        (2, "train", folder, "-o", "model", *NETWORK),
        (2, "evaluate", model, folder, "-o", "scored"),
        (1, "predict", model, folder, "-o", "predicted"),
        (1, "search", folder, folder / "dark" / "0.png", "-o", "hits.csv", "--model", model),
    ]:
        ran = run(*command, *MPP)
        assert ran.code == code and "cut.jpg" in ran.out + ran.err, command
    ran = run("inspect", folder)
    assert (ran.out + ran.err).count("cut.jpg") == 1


@pytest.mark.slow
def test_each_bad_slide_is_named_and_the_last_good_one_still_runs(home, model):
    slides = home / "lames"
    good = made.write_slide(slides / "z good.tif")
    made.write_slide(slides / "blank.tif", made.picture(["...."] * 3))
    made.write_slide(slides / "tiny.tif", made.picture(["a"], cell=24))
    made.write_slide(slides / "72dpi.tif", mpp=352.8)
    shutil.copy(good, slides / "cut.tif").write_bytes(good.read_bytes()[:5000])
    for command, result in [
        (("inspect", slides, *FIELD), None),
        (("predict", model, slides, "-o", "heatmaps"), "heatmaps/slides.csv"),
        (("suggest", slides, "-o", "round.csv", "-n", 2, "--model", model), "round.csv"),
        (("search", slides, "z good.tif:64,64", "-o", "hits.csv", "--model", model), "hits.csv"),
    ]:
        ran = run(*command)
        assert ran.code == 1 and all(f"{name}.tif" in ran.out + ran.err for name in ("blank", "tiny", "72dpi", "cut"))
        assert "z good" in (home / result).read_text(encoding="utf-8") if result else "44 patches" in ran.out


def test_annotations_on_bare_glass_are_a_problem(home):
    slide = made.annotated_slide(home / "a.tif")
    assert "No problems" in succeed("inspect", slide, *FIELD).out
    made.write_slide(slide, made.picture(["." * 7] * 5))
    assert "bare glass" in succeed("inspect", slide, *FIELD).out


@pytest.mark.slow
def test_only_a_model_with_no_resolution_is_warned_of(home):
    folder, _ = tiny.write_patches(home / "data", per_class=3)
    assert "resolution" not in succeed("train", folder, "-o", "known", *NETWORK, *FIELD, *MPP).err
    succeed("train", folder, "-o", "unknown", *NETWORK)
    for command in "evaluate", "predict":
        assert "states no resolution" in succeed(command, "unknown", folder, "-o", command, *MPP).err
        assert "resolution" not in succeed(command, "known", folder, "-o", command, *MPP).err
