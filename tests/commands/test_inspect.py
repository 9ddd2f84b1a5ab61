import json
import shutil
import subprocess
import sys

import made_slides as made
import numpy as np
import pytest
import tiny
from PIL import Image

from fewpatch.commands.inspect import ClassCount, inspect
from fewpatch.errors import InputError


def test_a_sheet_is_counted_and_nothing_is_written(tmp_path):
    _, sheet = tiny.write_patches(tmp_path / "data", per_class=3)
    before = set(tmp_path.rglob("*"))
    found = inspect(sheet, mpp=0.25)
    assert found.classes == tuple(ClassCount(name, 3, 3, 0) for name in ("dark", "pale", "pink"))
    assert (found.patches, found.size_px, found.slides, found.failed) == (9, tiny.SIDE, 3, 0)
    assert "0.25 µm/px from --mpp in 9 files" in found.summary() and "No problems" in found.summary()
    assert "unknown µm/px" in inspect(sheet).summary()
    assert set(tmp_path.rglob("*")) == before


def test_bad_files_and_copies_are_listed_and_names_stay_text(tmp_path):
    folder, _ = tiny.write_patches(tmp_path / "data", per_class=3)
    (folder / "dark" / "0.png").write_bytes(b"no picture")
    shutil.copy(folder / "pale" / "0.png", folder / "pale" / "again.png")
    (folder / "pink").rename(folder / "é & 腫瘍")
    found = inspect(folder, tmp_path / "out")
    assert (found.patches, found.failed) == (9, 1)
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert all("0.png" in text and "again.png" in text for text in (found.summary(), " ".join(found.problems)))
    assert "é &amp; 腫瘍" in page and page.count("data:image/jpeg") == 9
    facts = json.loads((tmp_path / "out" / "inspect.json").read_bytes())
    assert (facts["version"], facts["failed"], facts["classes"][2]["name"]) == (1, 1, "é & 腫瘍")
    sheet = np.asarray(Image.open(tmp_path / "out" / "contact-sheet.png"))
    assert np.allclose(sheet[20:140, 20:140].mean((0, 1)), tiny.COLOURS["dark"], atol=5)


def test_nothing_readable_is_an_error(tmp_path):
    (tmp_path / "only.png").write_bytes(b"no picture")
    with pytest.raises(InputError, match=r"only\.png"):
        inspect(tmp_path)


def test_slides_get_masks_with_their_annotations_in_place(tmp_path):
    data, out = tmp_path / "slides", tmp_path / "out"
    made.write_slide(data / "drawn.tif")
    made.write_geojson(data / "drawn.geojson", made.feature("tumour", made.box(3, 1, 6, 3)))
    made.write_slide(data / "plain.tif", made.picture(seed=1), mpp=None)
    made.write_slide(data / "blank.tif", made.picture(["...", "..."]))
    (data / "broken.svs").write_bytes(b"no slide")
    found = inspect(data, out, mpp=0.5, patch_size=made.CELL)
    assert found.classes == (ClassCount("tumour", 6, 1, 0), ClassCount("", 16, 2, 0))
    assert found.failed == 2 and "broken.svs" in found.summary() and "blank.tif" in found.summary()
    blank, drawn, plain = found.slide_files
    assert (blank.patches, drawn.patches, drawn.labelled) == (0, 11, 6)
    assert plain.mpp_source == "--mpp" != drawn.mpp_source
    assert drawn.tissue_mm2 == pytest.approx(11 * (made.CELL * 0.5e-3) ** 2, rel=0.25)
    rows, columns = np.nonzero((np.asarray(Image.open(out / drawn.mask)) == (200, 0, 0)).all(-1))
    assert np.allclose([columns.min(), rows.min(), columns.max(), rows.max()], np.multiply([3, 1, 6, 3], 64), atol=2)
    assert len(list((out / "masks").iterdir())) == 3
    inspect(data / "drawn.tif", out, patch_size=made.CELL)
    assert [path.name for path in (out / "masks").iterdir()] == ["001-drawn.png"]


def test_a_sheet_is_named_as_the_source_of_its_resolutions(tmp_path):
    made.write_slide(tmp_path / "plain.tif", mpp=None)
    (tmp_path / "sheet.csv").write_text("path,label,mpp\nplain.tif,tumour,0.5\n", encoding="utf-8")
    assert inspect(tmp_path / "sheet.csv", patch_size=made.CELL).resolutions == {"0.5 µm/px from the table": 1}


@pytest.mark.slow
def test_torch_is_never_imported(tmp_path):
    slide = made.annotated_slide(tmp_path / "one.tif")
    code = "import sys, fewpatch; fewpatch.inspect(*sys.argv[1:], patch_size=64); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, slide, tmp_path / "out"], check=True)
