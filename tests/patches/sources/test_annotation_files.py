import json
import zipfile

import pytest
from made_slides import box, feature, write_slide

from fewpatch.errors import InputError
from fewpatch.patches.sources import annotation_files
from fewpatch.patches.sources.annotation_files import match_annotations

TUMOUR = json.dumps([feature("Tumor", box(1, 1, 3, 3))])


def match(folder, slides, *files, data=".", text=TUMOUR):
    """Make these files, and give the matches and the unused files by their relative names."""
    for name in (*slides, *files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    found = match_annotations(folder / data, [folder / name for name in slides])
    matched = {name: found.find(folder / name) for name in slides}
    unused = sorted(path.relative_to(folder).as_posix() for paths in found.unused.values() for path in paths)
    return {name: path.relative_to(folder).as_posix() for name, path in matched.items() if path}, unused


@pytest.mark.parametrize(
    ("slide", "file"),
    [
        ("a.ome.tif", "a.ome.tif - Image0.geojson"),
        ("a.ome.tif", "a.ome.tif - a.ndpi #1.geojson"),
        ("a - 1.ome.tif", "a - 1.ome.tif - Series 0.geojson"),
        ("a.ome.tif", "a - Image0.json"),
        ("a.ome.tif", "a.ome.geojson"),
        ("a.svs", "A.SVS.GeoJSON"),
        ("a.1.svs", "a.1.geojson.txt"),
        ("a.svs", "a_annotations.geojson"),
        ("caf\u00e9.svs", "cafe\u0301.geojson"),
        ("a.svs", "exports/2nd/a.geojson"),
        ("slides/a.svs", "annotations/a.geojson"),
        ("slides/a.svs", "a.geojson"),
    ],
)
def test_the_usual_names_are_matched(tmp_path, slide, file):
    assert match(tmp_path, [slide, "b.svs"], file) == ({slide: file}, [])


@pytest.mark.parametrize(
    "file",
    [
        *("export.geojson", "a1.geojson", "a - 2.geojson", "a.svs - label.geojson", "a.svs - Scene #2.geojson"),
        *("a.qpdata", "a.svs.ndpa", "project/data/1/data.qpdata", "a.annotations", "a_mask.png", "masks/a.png"),
    ],
)
def test_other_names_and_formats_are_unused(tmp_path, file):
    assert match(tmp_path, ["a.svs"], file) == ({}, [file])


@pytest.mark.parametrize(
    ("file", "text", "unused"),
    [
        ("a.xml", "<ScanInfo><Objective>20</Objective></ScanInfo>", False),
        ("a.json", '{"scanner": "S60", "features": ["z-stack"]}', False),
        ("a.xml", '<annotations><ndpviewstate id="1"/></annotations>', True),
        ("a.session.xml", '<session><graphic type="polygon"/></session>', True),
        ("a.json", '{"shapes": [{"label": "Tumor"}]}', True),
    ],
)
def test_a_sidecar_is_told_from_another_programs_outlines(tmp_path, file, text, unused):
    assert match(tmp_path, ["a.svs"], file, text=text) == ({}, [file] if unused else [])


def test_an_archive_of_many_files_is_unused(tmp_path):
    with zipfile.ZipFile(tmp_path / "lesions.zip", "w") as archive:
        archive.writestr("a.xml", "<ASAP_Annotations/>")
        archive.writestr("b.xml", "<ASAP_Annotations/>")
    assert match(tmp_path, ["a.svs"]) == ({}, ["lesions.zip"])


def test_namesakes_take_the_file_of_their_own_folder(tmp_path):
    slides = [f"slides/P{number}/HE.svs" for number in range(5)]
    files = "slides/P0/HE.geojson", "slides/P1/drawn/HE.geojson", "annotations/P2/HE.geojson"
    assert match(tmp_path, slides, *files) == (dict(zip(slides, files, strict=False)), [])


def test_a_file_among_other_slides_is_not_a_distant_namesakes(tmp_path):
    assert match(tmp_path, ["P1/HE.svs", "P2/HE2.svs"], "P2/HE.geojson") == ({}, ["P2/HE.geojson"])


@pytest.mark.parametrize(
    ("slides", "files"),
    [
        (["a.svs"], ["a.geojson", "a.svs - Image0.geojson"]),
        (["a.svs"], ["first/a.geojson", "second/a.geojson"]),
        (["a.svs", "a.ndpi"], ["a.geojson"]),
        (["P1/HE.svs", "P2/HE.svs"], ["annotations/HE.geojson"]),
    ],
)
def test_an_ambiguous_match_is_refused(tmp_path, slides, files):
    with pytest.raises(InputError, match=files[0].rpartition("/")[2]):
        match(tmp_path, slides, *files)


def test_the_file_beside_a_slide_overrules_a_copy(tmp_path):
    assert match(tmp_path, ["a.svs"], "a.geojson", "old/a.geojson") == ({"a.svs": "a.geojson"}, ["old/a.geojson"])


def test_one_slide_leaves_the_files_of_its_neighbours_alone(tmp_path):
    write_slide(tmp_path / "b.tif")
    files = "annotations/a.geojson", "annotations/b.geojson", "b.qpdata", "P2/c.svs", "P2/c.geojson", "lost.geojson"
    assert match(tmp_path, ["a.svs"], *files, data="a.svs") == ({"a.svs": files[0]}, ["lost.geojson"])


def test_files_outside_the_data_are_named_but_not_taken(tmp_path):
    files = "annotations/a.geojson", "annotations/other.geojson"
    assert match(tmp_path, ["slides/a.svs"], *files, data="slides") == ({}, [files[0]])


def test_our_own_outputs_are_passed_over(tmp_path):
    for folder, owners in (".", {"a": "predict"}), ("maps", {"a": "predict"}), ("damaged", {}):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / ".fewpatch-outputs").write_text(json.dumps(owners))
    files = "a/regions.geojson", "maps/a/tiles.geojson", "damaged/a.geojson", "._a.geojson"
    viewer = "fewpatch-labels/qupath/a.geojson", "mine/labels.sqlite", "mine/qupath/a.geojson"
    assert match(tmp_path, ["a.svs"], *files, *viewer) == ({}, [])


def test_the_work_grows_with_the_files_and_not_their_pairs(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(annotation_files, "fold_name", lambda name: calls.append(name) or name.casefold())
    slides = [f"slides/P{number}/HE.svs" for number in range(150)]
    matched, _ = match(tmp_path, slides, *(f"drawn/P{number}/HE.geojson" for number in range(150)))
    assert len(matched) == 150
    assert len(calls) < 150 * 50
