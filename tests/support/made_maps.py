"""Generated slides of any shapes, and the maps that a scan makes of them. Shapes are in level-0 pixels."""

import json

import made_slides
import numpy as np
import shapely
import tiny

from fewpatch.commands.train import train
from fewpatch.maps.scan import settle_scan
from fewpatch.maps.segment import segment_slide
from fewpatch.patches.options import SlideOptions
from fewpatch.slides.slide import Slide

SIDE, TOKEN = 64, 16
INK = {"tumour": made_slides.COLOURS["a"], "stroma": made_slides.COLOURS["b"], "blood": made_slides.COLOURS["c"]}
COLOURS = {"stroma": (150, 200, 150), "tumour": (200, 0, 0), "blood": (90, 90, 250)}  # of the annotations

SIZE = 448, 320
TISSUE = shapely.box(32, 32, 416, 288)
LESION = shapely.box(272, 80, 368, 144)  # on the tokens' grid but not on the tiles', and far from the diagonal


def disc(x, y, diameter):
    return shapely.Point(x, y).buffer(diameter / 2)


def paint(size=SIZE, seed=0, **shapes):
    """(height, width, 3) uint8: glass, and over it each class's shape in turn."""
    y, x = np.indices(size[::-1]) + 0.5
    pixels, grain = (
        np.full((*x.shape, 3), made_slides.GLASS, np.uint8),
        np.random.default_rng(seed).normal(0, 6, x.shape),
    )
    for name, shape in shapes.items():
        shapely.prepare(shape)
        inside = shapely.contains_xy(shape, x, y)
        pixels[inside] = (grain[inside, None] + INK[name]).clip(0, 255)
    return pixels


def write_slide(path, size=SIZE, mpp=0.5, seed=0, **shapes):
    """By default, a LESION in stroma."""
    return made_slides.write_slide(path, paint(size, seed, **(shapes or {"stroma": TISSUE, "tumour": LESION})), mpp)


def annotate(path, *shapes):
    """Write QuPath's GeoJSON beside a slide. Each shape is (class, geometry) or (class, geometry, its own name)."""
    features = []
    for label, geometry, *name in shapes:
        classification = {"name": label, "color": COLOURS.get(label, (0, 0, 180))}
        properties = {"objectType": "annotation", "classification": classification, "name": next(iter(name), None)}
        features.append({"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": properties})
    made_slides.write_geojson(path.with_suffix(".geojson"), *features)
    return path


def outlined_slide(path, lesion=LESION, seed=0):
    write_slide(path, seed=seed, stroma=TISSUE, tumour=lesion)
    return annotate(path, ("stroma", TISSUE - lesion), ("tumour", lesion))


def train_model(data, encoder=None, out=None, **options):
    """The tiny network on tiles of 4 by 4 tokens. By default, the file lies beside `data`."""
    recipe = tiny.recipe(encoder=encoder or {}, head={"views": 0, "estimate_folds": 0})
    out = out or data.with_name(f"{data.stem}.safetensors")
    return train(data, out, recipe=recipe, patch_size=SIDE, at_mpp=0.5, device="cpu", **options)


def segment(model, path, stride=None, **options):
    with Slide(path) as slide:
        return segment_slide(model, slide, settle_scan(model, SlideOptions(**options), "float32", stride), "cpu")


def mapped(tissue_map, name=None):
    """The tokens of one class, or all tissue, as a shape."""
    grid, calls = tissue_map.grid, tissue_map.calls
    y, x = np.nonzero(calls == tissue_map.classes.index(name) if name else calls >= 0)
    squares = shapely.box(*np.array([x, y, x + 1, y + 1]) * grid.step)
    return shapely.union_all(squares) & shapely.box(0, 0, grid.width, grid.height)


def read_features(path):
    return json.loads(path.read_bytes())["features"]


def class_of(feature):
    return feature["properties"]["classification"]["name"].removesuffix(": predicted")


def read_regions(folder):
    """Each class's shape in a scan's regions.geojson."""
    shapes = {}
    for feature in read_features(folder / "regions.geojson"):
        shapes.setdefault(class_of(feature), []).append(shapely.geometry.shape(feature["geometry"]))
    return {name: shapely.union_all(parts) for name, parts in shapes.items()}


def dice(first, second):
    return 2 * (first & second).area / (first.area + second.area)


def mm2(shape, mpp=0.5):
    return shape.area * mpp**2 / 1e6
