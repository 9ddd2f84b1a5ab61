"""Finished and typed work is never lost, whatever a later batch of slides does."""

import errno
import json
import shutil

import made_slides as made
import pandas as pd
import pytest
from command_line import contents

from fewpatch.commands.predict import predict
from fewpatch.commands.verdict import _list_unfinished
from fewpatch.errors import InputError
from fewpatch.maps import batch, scan
from fewpatch.maps.scan_files import read_scans


@pytest.fixture
def slide(tmp_path):
    return made.write_slide(tmp_path / "P1" / "HE.tif")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def shown(folder):
    return {name: data for name, data in contents(folder).items() if "/." not in f"/{name}"}


def rows(out):
    return pd.read_csv(out / "slides.csv").set_index("slide")


def fail_with(error):
    def fail(*arguments):
        raise error

    return fail


def test_a_stopped_scan_at_another_stride_leaves_the_finished_one(model, slide, out, monkeypatch):
    predict(model, slide, out)
    before = shown(out)
    monkeypatch.setattr(scan.picture, "write_picture", fail_with(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        predict(model, slide, out, stride=16)
    assert shown(out) == before


@pytest.mark.parametrize("fault", ["mpp", "link", "read", "blank", "cut"])
def test_a_slide_that_fails_keeps_its_scan_and_stops_no_other(model, slide, out, monkeypatch, fault):
    made.write_slide(slide, mpp=None)
    made.write_slide(slide.with_name("other.tif"), made.picture(seed=2))
    predict(model, slide.parent, out, mpp=0.5)
    before, area, whole = shown(out / "HE"), rows(out)["tissue_mm2"]["HE"], slide.read_bytes()
    with monkeypatch.context() as patch:
        if fault == "link":
            slide.unlink()
            slide.symlink_to(out / "unmounted.tif")
        elif fault == "read":
            real, broken = batch.open_listed_slide, fail_with(OSError(errno.EIO, "Input/output error"))
            patch.setattr(
                batch, "open_listed_slide", lambda path, *rest: (broken if "HE" in path else real)(path, *rest)
            )
        elif fault == "blank":
            made.write_slide(slide, made.picture(["...."] * 3))
        elif fault == "cut":
            slide.write_bytes(whole[:100])
        result = predict(model, slide.parent, out, mpp=50 if fault == "mpp" else 0.5)
    assert result.failed == 1 and "HE.tif" in result.summary() and shown(out / "HE") == before
    assert rows(out)["status"].to_dict() == {"HE": "failed", "other": "done"} and rows(out)["tissue_mm2"]["HE"] == area
    slide.unlink()
    slide.write_bytes(whole)
    assert predict(model, slide.parent, out, mpp=0.5).skipped == 2 and (rows(out)["status"] == "done").all()


def test_corrected_regions_and_notes_are_kept(model, slide, out):
    predict(model, slide, out)
    regions, table = out / "HE" / "regions.geojson", out / "slides.csv"
    corrected = regions.read_text().replace("tumour", "necrosis")
    regions.write_text(corrected)
    pd.read_csv(table).assign(note="folded").to_csv(table, index=False)
    assert predict(model, slide, out).skipped == 1 and regions.read_text() == corrected
    assert pd.read_csv(out / "slides-kept-1.csv")["note"].tolist() == ["folded"]
    predict(model, slide, out, stride=16)
    assert [path.read_text() for path in out.glob("*/*-kept-*")] == [
        corrected
    ] and "necrosis" not in regions.read_text()


def test_a_namesake_gets_a_folder_of_its_own_in_any_order_of_batches(model, slide, out):
    predict(model, slide, out)
    first = shown(out / "HE")
    other = made.write_slide(out.parent / "P2" / "HE.tif", made.picture(["ab"]))
    assert predict(model, other, out).scanned == 1
    both = pd.DataFrame({"path": [other, slide]})
    both.to_csv(out.parent / "both.csv", index=False)
    assert predict(model, out.parent / "both.csv", out).skipped == 2
    assert list(rows(out).index) == ["HE", "P2_HE.tif"] and shown(out / "HE") == first


def test_a_moved_slide_keeps_its_folder(model, slide, out):
    predict(model, slide, out)
    moved = shutil.move(slide.parent, out.parent / "archive")
    assert predict(model, moved, out).skipped == 1 and list(rows(out).index) == ["HE"]


def test_other_pixels_under_the_same_path_do_not_cost_the_first_results(model, slide, out):
    predict(model, slide, out)
    first = (out / "HE" / "tiles.csv").read_bytes()
    made.write_slide(slide, made.picture(["ab"]))
    predict(model, slide, out)
    assert (out / "HE" / "tiles-kept-1.csv").read_bytes() == first and len(rows(out)) == 1


def test_a_failed_slide_stays_in_the_table_until_it_is_scanned(model, slide, out):
    blank = made.write_slide(slide.with_name("blank.tif"), made.picture(["...."] * 3))
    predict(model, slide.parent, out)
    assert predict(model, made.write_slide(out.parent / "next" / "new.tif"), out).failed == 0
    assert rows(out)["status"].to_dict() == {"HE": "done", "blank": "failed", "new": "done"}
    predict(model, made.write_slide(blank), out)
    assert (rows(out)["status"] == "done").all()


def test_a_double_extension_matches_its_patient(model, slide, out):
    slide.rename(slide.with_name("a.ome.tif"))
    slide.with_name("patients.csv").write_text("slide,patient\nA,P7\n")
    assert predict(model, slide.parent, out).table["patient"].tolist() == ["P7"]


def test_areas_of_a_version_1_scan_are_not_pooled_with_new_ones(model, slide, out):
    predict(model, slide, out)
    record = out / "HE" / "scan.json"
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"version": 1, "map": None}))
    predict(model, made.write_slide(slide.with_name("new.tif"), made.picture(seed=1)), out)
    assert list(rows(out).index) == ["new"]


def test_a_damaged_file_among_large_images_is_a_failed_row(model, tmp_path, out):
    made.write_slide(tmp_path / "regions" / "good.tif", made.picture(("....", ".ab.", "....")))
    (tmp_path / "regions" / "bad.tif").write_bytes(b"cut")
    assert predict(model, tmp_path / "regions", out).failed == 1
    assert rows(out)["status"].to_dict() == {"bad": "failed", "good": "done"}
    assert not (out / "patches.csv").exists()


def test_a_stopped_slide_is_remembered_and_a_deleted_folder_is_not(model, slide, out, monkeypatch):
    stopped, last = (made.write_slide(slide.with_name(f"{seed}.tif"), made.picture(seed=seed)) for seed in (1, 2))
    predict(model, slide, out)
    shutil.rmtree(out / "HE")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scan.picture, "write_picture", fail_with(KeyboardInterrupt()))
        predict(model, stopped, out)
    assert predict(model, last, out).table["status"].tolist() == ["failed", "done"]
    assert _list_unfinished(out, read_scans(out)) == ("1",)


def test_an_unreadable_annotation_file_fails_its_slide_and_leaves_the_scan(model, slide, out):
    predict(model, slide, out)
    before = shown(out / "HE")
    slide.with_suffix(".geojson").write_text('{"type": "FeatureCollection", "features": [{"type": "Fea')
    with pytest.raises(InputError, match="cannot be read as annotations"):
        predict(model, slide, out, stride=16)
    assert shown(out / "HE") == before
