"""Every kind of label gives a fine map of another generated slide."""

import made_maps as made
import made_slides
import numpy as np
import pytest
import shapely
from made_maps import LESION, SIDE, TISSUE, dice, disc, mapped, segment
from PIL import Image

from fewpatch.commands.load import load
from fewpatch.inference.classify import classify
from fewpatch.patches.options import SlideOptions
from fewpatch.patches.splits import draw_labels
from fewpatch.training.probe import tokens

pytestmark = pytest.mark.slow

TAUGHT = disc(150, 170, 200)
IN_TUMOUR = [(150 + 65 * np.cos(turn), 170 + 65 * np.sin(turn)) for turn in range(12)]
IN_STROMA = [(x, y) for x in (275, 330, 390) for y in (60, 120, 200, 265)]


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return made.write_slide(tmp_path_factory.mktemp("unseen") / "unseen.tif", seed=1)


@pytest.fixture
def slide(tmp_path):
    return made.write_slide(tmp_path / "taught.tif", stroma=TISSUE, tumour=TAUGHT)


def score(model, unseen):
    """Dice inside the tissue's rim, of which few labels say nothing. Whole tiles could reach 0.57."""
    return dice(mapped(segment(model, unseen).map, "tumour") & shapely.box(64, 64, 384, 256), LESION)


@pytest.mark.parametrize(
    "kind",
    [
        shapely.MultiPoint,
        shapely.LineString,
        lambda xy: shapely.MultiPoint(xy).buffer(2),
        lambda xy: shapely.LineString(xy).buffer(0.5),
    ],
    ids=["points", "lines", "tiny outlines", "thin outlines"],
)
def test_small_drawings_teach(slide, unseen, kind):
    model = made.train_model(made.annotate(slide, ("tumour", kind(IN_TUMOUR)), ("stroma", kind(IN_STROMA)))).model
    assert score(model, unseen) > 0.8


def test_points_in_a_table_teach(slide, unseen):
    rows = [f"taught,{name},{x},{y}" for name, xy in (("tumour", IN_TUMOUR), ("stroma", IN_STROMA)) for x, y in xy]
    table = slide.with_name("clicks.csv")
    table.write_text("\n".join(["slide,label,center_x,center_y", *rows]), encoding="utf-8")
    model = made.train_model(table).model
    assert score(model, unseen) > 0.8


def test_patch_boxes_teach(slide, unseen):
    corners = {"tumour": [(90, 120), (140, 120), (120, 170)], "stroma": [(260, 40), (340, 120), (280, 210)]}
    boxes = [(name, shapely.box(x, y, x + SIDE, y + SIDE)) for name in corners for x, y in corners[name]]
    model = made.train_model(made.annotate(slide, *boxes)).model
    assert score(model, unseen) > 0.7


def test_unannotated_tissue_teaches(slide, unseen):
    made.annotate(slide, ("tumour", TAUGHT))
    assert score(made.train_model(slide, slide_options=SlideOptions(unannotated="stroma")).model, unseen) > 0.8


def test_outlines_on_a_picture_teach(tmp_path, unseen):
    (tmp_path / "regions").mkdir()
    path = tmp_path / "regions" / "one.png"
    Image.fromarray(made.paint(stroma=TISSUE, tumour=TAUGHT)).save(path)
    made.annotate(path, ("stroma", TISSUE), ("tumour", TAUGHT))
    assert score(made.train_model(path.parent, mpp=0.5).model, unseen) > 0.9


@pytest.mark.parametrize(
    ("options", "size_px"),
    [({"mpp": 1}, 80), ({"mpp": 0.55}, 160), ({"mpp": 1, "at_mpp": 1}, 160), ({"mpp": 1, "tiles": "all"}, 160)],
)
def test_coarse_outlined_slides_get_smaller_patches(tmp_path, options, size_px):
    path = made_slides.write_slide(tmp_path / "coarse.tif", made_slides.picture(["ab" * 4] * 8), mpp=None)
    assert load(made.annotate(path, ("stroma", TISSUE)), **options).size_px == size_px


@pytest.mark.parametrize("how", ["budget", "split in Python"])
def test_patches_that_are_left_out_teach_no_token(slide, monkeypatch, how):
    seen, gather = [], tokens._gather_tokens
    monkeypatch.setattr(tokens, "_gather_tokens", lambda *given: seen.append(given[1:3]) or gather(*given))
    data = made.annotate(slide, ("stroma", TISSUE), ("tumour", TAUGHT))
    if how == "budget":
        model = made.train_model(data, labels_per_class=3).model
    else:
        patches = load(data, size_px=SIDE)
        model = made.train_model(patches.take(draw_labels(patches, 3, 0)), out=slide.with_name("model")).model
    (((labels,), patches),) = seen
    table = patches.table
    assert model.token_head and len(table) == 6 and {shape.label for shape in labels.shapes} == {"stroma", "tumour"}
    for shape in labels.shapes:
        x, y = table.loc[table["label"] == shape.label, ["x", "y"]].to_numpy().T
        assert shapely.union_all(shapely.box(x, y, x + SIDE, y + SIDE)).covers(shape.geometry)


def test_the_unfamiliar_flag_is_the_same_with_and_without_slide_ids(tmp_path):
    rows = []
    for number in range(24):
        name, path = ("stroma", "tumour")[number % 2], tmp_path / f"{number}.png"
        pixels = made.paint((SIDE, SIDE), number, **{name: shapely.box(0, 0, SIDE, SIDE)})
        Image.fromarray(pixels - np.uint8(number // 6 * 8)).save(path)  # each slide is darker than the last
        rows.append(f"{path.name},{name},slide-{number // 6}")
    other = load(made.write_slide(tmp_path / "other.tif", stroma=TISSUE, blood=TAUGHT), size_px=SIDE, tiles="all")
    flags = []
    for heading in "slide", "remark":
        table = tmp_path / f"{heading}.csv"
        table.write_text("\n".join([f"path,label,{heading}", *rows]), encoding="utf-8")
        flags.append(classify(made.train_model(table, mpp=0.5).model, other).unfamiliar.tolist())
    assert flags[0] == flags[1] and 0 < sum(flags[0]) < len(other)


def test_the_likelier_half_of_each_bag_is_kept():
    size, rng = tokens.TOKENS_PER_TILE, np.random.default_rng(0)
    weights, logits = np.eye(3)[[2, 0]].repeat(size, 0), rng.normal(size=(2 * size, 3))
    kept = tokens._keep_likelier_half(weights, logits)
    for bag, target in enumerate([2, 0]):
        rows = range(bag * size, (bag + 1) * size)
        best = sorted(rows, key=lambda row: np.exp(logits[row, target]) / np.exp(logits[row]).sum())[size // 2 :]
        assert np.flatnonzero(kept[:, target]).tolist() == sorted(best)


@pytest.mark.parametrize("kind", ["outlines", "patch boxes"])
def test_an_encoder_that_gives_a_class_token_alone_maps_by_tokens_too(slide, unseen, kind):
    corners = {"tumour": [(90, 120), (140, 120), (120, 170)], "stroma": [(260, 40), (340, 120), (280, 210)]}
    boxes = [(name, shapely.box(x, y, x + SIDE, y + SIDE)) for name in corners for x, y in corners[name]]
    shapes = boxes if kind == "patch boxes" else [("tumour", TAUGHT), ("stroma", TISSUE - TAUGHT)]
    model = made.train_model(made.annotate(slide, *shapes), {"backbone": "test_vit", "pools": ()}).model
    assert not model.encoder.token_columns and score(model, unseen) > 0.7
