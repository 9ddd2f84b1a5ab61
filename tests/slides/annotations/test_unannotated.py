from types import SimpleNamespace

import pandas as pd
import pytest
from made_slides import box, feature, write_geojson

from fewpatch.errors import InputError
from fewpatch.slides.annotations.regions import read_annotations
from fewpatch.slides.annotations.unannotated import check_outlined, find_untouched

TUMOUR, ELSEWHERE = feature("Tumor", box(1, 1, 3, 3)), box(5, 1, 7, 3)


def read(folder, *features):
    slide = SimpleNamespace(width=640, height=448, qupath_origin=(0, 0))
    return read_annotations(write_geojson(folder / "a.geojson", *features), slide)


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ([], "outlines nothing"),
        ([feature("Region*", ELSEWHERE)], "outlines nothing"),
        ([TUMOUR, feature("Tumor", box(20, 20, 22, 22))], "beyond the slide"),
        ([TUMOUR, feature("Tumor: predicted", ELSEWHERE)], "predictions"),
        ([TUMOUR, feature("Tumor", [[1, None]])], "cannot be read"),
        ([TUMOUR, feature("Tumor", *ELSEWHERE, kind="LineString")], "x = 384, y = 128"),
        ([TUMOUR, feature(None, *ELSEWHERE[:-1], kind="LineString")], "outside every region"),
        ([TUMOUR, feature("Tumor", [100, 100], [400, 100], kind="MultiPoint")], "1, the first at x = 400"),
        ([TUMOUR, feature("Tumor", ELSEWHERE, objectType="detection")], "outside every region"),
    ],
)
def test_what_would_turn_a_lesion_into_the_unannotated_class_is_refused(tmp_path, features, cause):
    with pytest.raises(InputError, match=cause):
        check_outlined(read(tmp_path, *features), "normal")


@pytest.mark.parametrize(
    "harmless",
    [
        feature("Tumor", 100, 100, kind="Point"),
        feature("Normal", 400, 100, kind="Point"),
        feature(None, [300, 10], [500, 10], kind="LineString"),
        feature("Mitosis", box(1, 1, 2, 2), objectType="cell"),
        feature("Region*", box(0, 0, 9, 7)),
    ],
)
def test_rulers_frames_and_marks_within_regions_leave_the_rest_unannotated(tmp_path, harmless):
    annotations = read(tmp_path, TUMOUR, harmless)
    check_outlined(annotations, "normal")
    assert find_untouched(annotations, pd.DataFrame({"x": [64, 192], "y": 64}), 64).tolist() == [False, True]


@pytest.mark.parametrize("label", [None, "Ignore*", "Necrosis*"])
def test_an_area_with_no_class_to_learn_is_not_unannotated(tmp_path, label):
    annotations = read(tmp_path, TUMOUR, feature(label, ELSEWHERE))
    assert find_untouched(annotations, pd.DataFrame({"x": [256, 320], "y": 64}), 64).tolist() == [True, False]
