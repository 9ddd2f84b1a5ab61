"""Strokes as shapes. The slides have 0.5 µm/px, so a brush of 10 µm is 20 px wide."""

import made_maps as made
import made_slides
import pytest
import shapely
from viewing import opened

from fewpatch.commands.load import load
from fewpatch.patches.options import SlideOptions
from fewpatch.slides.annotations.regions import read_annotations
from fewpatch.slides.slide import Slide


def brush(*path, width_px):
    return shapely.LineString([*path, path[-1]]).buffer(width_px / 2)


def read_shapes(viewer, slide=0):
    """What the page draws for each class."""
    names, shapes = viewer.session.history.now.classes.names, {}
    for shape in viewer.get(f"slides/{slide}/shapes").json()["shapes"]:
        area = shapes.get(names[shape["target"]], shapely.Polygon())
        for ring in shape["rings"]:
            area ^= shapely.Polygon(zip(ring[::2], ring[1::2], strict=True))
        shapes[names[shape["target"]]] = area
    return shapes


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for name, area in expected.items():
        assert (found[name] ^ area).area < 0.03 * area.area


def test_later_strokes_cover_earlier_ones_and_outlast_the_patch_size(tmp_path):
    slide = made_slides.write_leica(tmp_path / "one.scn", made_slides.picture(), 32, 32)
    across, down, dab = [(80, 100), (300, 100)], [(200, 60), (200, 180)], [(120, 100)]
    with opened(slide) as viewer:
        viewer.paint("a", across, 20)
        viewer.paint("b", down, 10)
        viewer.paint(None, dab, 8)
        viewer.undo(viewer.paint("b", across, 30))
        assert viewer.paint("a", [(-90, -90)], 10) is None and viewer.paint(None, [(400, 300)], 10) is None
        assert viewer.labels()["one.scn@256,96"] == "a" and (viewer.overlay()[0] == 255).all()
    b = brush(*down, width_px=20)
    expected = {"a": brush(*across, width_px=40) - b - brush(*dab, width_px=16), "b": b}
    with opened(slide, size_px=48) as viewer:
        assert_alike(read_shapes(viewer), expected)
        folder = viewer.post("export")["paths"][1]
    regions = read_annotations(tmp_path / folder / "one.geojson", Slide(slide)).regions
    assert_alike({name: shapely.union_all([r.geometry for r in regions if r.label == name]) for name in "ab"}, expected)


def test_strokes_and_erasing_correct_the_annotations(tmp_path):
    slide = made.outlined_slide(tmp_path / "one.tif")
    stroke, rubbed = [(100, 112), (300, 112)], [(100, 220), (200, 220)]
    with opened(slide) as viewer:
        viewer.paint("tumour", stroke, 20)
        viewer.paint(None, rubbed, 30)
        viewer.label("blood", viewer.row(320, 96))
        tumour, box = made.LESION | brush(*stroke, width_px=40), shapely.box(320, 96, 352, 128)
        expected = {"tumour": tumour - box, "stroma": made.TISSUE - tumour - brush(*rubbed, width_px=60)}
        assert_alike(read_shapes(viewer), expected)
        labels = viewer.labels()
        assert labels["one.tif@128,96"] == "tumour" and "one.tif@128,192" not in labels
    with opened(slide) as viewer:
        assert viewer.labels() == labels and "removed here" in viewer.get("setup").json()["notes"][-1]


def test_erasing_hides_no_annotation_that_is_drawn_later(tmp_path):
    slide = made.write_slide(tmp_path / "one.tif")
    with opened(slide) as viewer:
        assert viewer.label(None, viewer.row(64, 64)) is None
        viewer.label("blood", viewer.row(96, 64))
        viewer.label(None, viewer.row(96, 64), viewer.row(128, 64))
        viewer.paint("blood", [(100, 200)], 30)
        viewer.paint(None, [(60, 200), (300, 200)], 40)
    made.outlined_slide(slide)
    table = load(slide, size_px=32).table
    with opened(slide) as viewer:
        assert viewer.labels() == dict(zip(table["id"], table["label"], strict=True))
        assert_alike(read_shapes(viewer), {"tumour": made.LESION, "stroma": made.TISSUE - made.LESION})


@pytest.mark.slow
def test_clicks_and_unannotated_tissue_are_exported_too(tmp_path):
    slide = made.annotate(
        made.write_slide(tmp_path / "one.tif"), ("tumour", made.LESION), ("blood", shapely.Point(300, 100))
    )
    with opened(slide, slides=SlideOptions(unannotated="stroma")) as viewer:
        viewer.paint("tumour", [(100, 200)], 20)
        found = read_annotations(tmp_path / viewer.post("export")["paths"][1] / "one.geojson")
    tumour = made.LESION | brush((100, 200), width_px=40)
    areas = {name: shapely.union_all([r.geometry for r in found.regions if r.label == name]) for name in made.COLOURS}
    assert areas.pop("blood").is_empty and [mark.geometry for mark in found.marks] == [shapely.Point(300, 100)]
    assert_alike(areas, {"tumour": tumour, "stroma": made.TISSUE - tumour})


def test_a_patch_that_cannot_be_read_has_no_picture(tmp_path):
    slide = made_slides.write_slide(tmp_path / "one.tif")
    with opened(slide) as viewer:
        lost, beside = viewer.row(96, 96), viewer.row(128, 96)
        made_slides.corrupt_tile(slide, 96, 96)
        viewer.session.slides[0].close()
        assert viewer.http.get(f"/api/patches/{lost}/picture").status_code == 400
        assert viewer.get(f"patches/{beside}/picture", surroundings=True).content
