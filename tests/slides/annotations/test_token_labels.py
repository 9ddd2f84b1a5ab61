"""Which tokens each kind of drawing labels."""

import made_maps as made
import numpy as np
import pytest
import shapely
from made_maps import SIDE, TOKEN, disc

from fewpatch.commands.load import load
from fewpatch.patches.options import SlideOptions
from fewpatch.slides.tokens import TokenGrid

CLASSES = "stroma", "tumour"
GRID = TokenGrid(TOKEN, *made.SIZE, 0.5)
STROMA = "stroma", shapely.box(32, 192, 160, 288)


@pytest.fixture
def draw(tmp_path):
    path = made.write_slide(tmp_path / "drawn.tif")

    def labels(*shapes, **options):
        return load(made.annotate(path, *shapes), size_px=SIDE, slide_options=SlideOptions(**options)).drawn[0]

    return labels


def tokens(shares):
    """The (column, row) of each token that has a share."""
    return {(column, row) for row, column in np.argwhere(shares).tolist()}


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (shapely.Point(300, 100), {(18, 6)}),
        (shapely.MultiPoint([(300, 100), (447.5, 319.5)]), {(18, 6), (27, 19)}),
        (shapely.Point(448, 0), {(27, 0)}),
        (
            shapely.LineString([(250, 100), (300, 100), (300, 135)]),
            {(15, 6), (16, 6), (17, 6), (18, 6), (18, 7), (18, 8)},
        ),
        (disc(292, 100, 2), {(18, 6)}),
        (shapely.box(243, 100, 333, 101), {(column, 6) for column in range(15, 21)}),
        (shapely.box(243, 96, 333, 97), {(column, 6) for column in range(15, 21)}),
        (shapely.box(243, 111, 333, 112), {(column, 6) for column in range(15, 21)}),
        (shapely.box(288, 96, 304, 112), {(18, 6)}),
    ],
    ids=["point", "points", "corner", "line", "speck", "thin", "thin at a top", "thin at a bottom", "one token"],
)
def test_a_small_drawing_takes_the_tokens_under_it_from_any_tile(draw, shape, expected):
    labels = draw(STROMA, ("tumour", shape))
    assert tokens(labels.cover(GRID, CLASSES)[1] == 1) == tokens(labels.cover(GRID, CLASSES)[1]) == expected
    by_tiles = set()
    for tile in labels.list_tiles().itertuples():
        shares = labels.cover(TokenGrid(TOKEN, SIDE, SIDE, 0.5, (tile.x, tile.y)), CLASSES)[1]
        by_tiles |= {(column + tile.x // TOKEN, row + tile.y // TOKEN) for column, row in tokens(shares)}
    assert by_tiles == expected


def test_a_click_on_a_tiles_border_labels_one_token(draw):
    labels = draw(STROMA, ("tumour", shapely.Point(320, 100)))
    left, right = (labels.cover(TokenGrid(TOKEN, SIDE, SIDE, 0.5, (x, 64)), CLASSES)[1] for x in (256, 320))
    assert (tokens(left), tokens(right)) == (set(), {(0, 2)})


def test_a_click_or_a_nested_outline_overrules_the_outline_around_it(draw):
    labels = draw(("stroma", made.TISSUE), ("tumour", made.LESION), ("tumour", shapely.Point(100, 200)))
    stroma, tumour = labels.cover(GRID, CLASSES)
    assert tokens(tumour) == {(6, 12)} | {(column, row) for column in range(17, 23) for row in range(5, 9)}
    assert GRID.measure_mm2(stroma + tumour) == pytest.approx(made.mm2(made.TISSUE))
    assert labels.cover(GRID, CLASSES, marks=False)[:, 12, 6].tolist() == [1, 0]


def test_tissue_that_two_classes_claim_is_labelled_by_neither(draw):
    labels = draw(("stroma", shapely.box(32, 32, 224, 160)), ("tumour", shapely.box(192, 32, 416, 160)))
    assert labels.cover(GRID, CLASSES)[:, 4, 11:15].tolist() == [[1, 0, 0, 0], [0, 0, 0, 1]]


def test_unannotated_tokens_get_their_class_but_ignored_ones_do_not(draw):
    lesion, ignored = shapely.box(280, 80, 368, 144), shapely.box(64, 64, 96, 96)
    stroma, tumour = draw(("tumour", lesion), ("Ignore*", ignored), unannotated="Stroma").cover(GRID, CLASSES)
    assert (stroma[6, 16:19].tolist(), tumour[6, 16:19].tolist()) == ([1, 0.5, 0], [0, 0.5, 1])
    assert tokens(stroma + tumour == 0) == {(4, 4), (4, 5), (5, 4), (5, 5)}


def test_a_box_of_one_tile_labels_the_patch_and_no_token(draw):
    labels = draw(STROMA, ("tumour", shapely.box(270, 70, 270 + SIDE, 70 + SIDE)))
    assert not labels.cover(GRID, CLASSES)[1].any()


@pytest.mark.parametrize(
    ("headings", "row"), [("center_x,center_y", "300,100"), ("Centroid X µm,Centroid Y µm", "150,50")]
)
def test_a_point_in_a_table_is_a_click(tmp_path, headings, row):
    made.write_slide(tmp_path / "one.tif")
    (tmp_path / "clicks.csv").write_text(
        f"slide,label,{headings}\none,tumour,{row}\none,stroma,3,3\n", encoding="utf-8"
    )
    stroma, tumour = load(tmp_path / "clicks.csv", size_px=SIDE).drawn[0].cover(GRID, CLASSES)
    assert (tokens(stroma), tokens(tumour)) == ({(0, 0)}, {(18, 6)})
