"""Tiny generated slides and annotations. Lengths are level-0 pixels; a layout is rows of letters, one for each cell."""

import json

import numpy as np
import tifffile
from PIL import Image

GLASS = (244, 244, 244)
COLOURS = {"a": (120, 50, 140), "b": (225, 130, 180), "c": (170, 60, 90)}  # purple, pink, dark red
LAYOUT = (
    ".......",
    ".aabbb.",
    ".aabbb.",
    ".a.....",
    ".......",
)
CELL = 64


def picture(layout=LAYOUT, cell=CELL, seed=0):
    """(rows × cell, columns × cell, 3) uint8: textured "tissue" for a, b and c, and glass for anything else."""
    rng = np.random.default_rng(seed)
    pixels = np.full((len(layout) * cell, len(layout[0]) * cell, 3), GLASS, np.uint8)
    for letter, colour in COLOURS.items():
        for x, y in cells(letter, layout, cell):
            grain = Image.fromarray(rng.normal(0, 10, (16, 16)).astype(np.float32)).resize((cell, cell))
            pixels[y : y + cell, x : x + cell] = (np.asarray(grain)[..., None] + colour).clip(0, 255)
    return pixels


def cells(letters="abc", layout=LAYOUT, cell=CELL):
    """The top-left corners (x, y) of the cells that hold one of these letters, as a set."""
    return {(c * cell, r * cell) for r, row in enumerate(layout) for c, letter in enumerate(row) if letter in letters}


def write_slide(path, pixels=None, mpp=0.5, *, levels=(1, 4), tile=32, compression="zlib", **tags):
    """A tiled pyramidal TIFF, lossless unless compression="jpeg". mpp=None states no resolution."""
    image = Image.fromarray(picture() if pixels is None else pixels)
    if mpp is not None:
        tags.update(resolution=(1e4 / mpp, 1e4 / mpp), resolutionunit="CENTIMETER")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for factor in levels:
            level = np.asarray(image.resize((image.width // factor, image.height // factor), Image.Resampling.BOX))
            layout = {"tile": (tile, tile), "compression": compression, "subfiletype": int(factor > 1)}
            tiff.write(level, metadata=None, **layout, **tags)
    return path


def corrupt_tile(path, x, y, level=0):
    """Spoil the stored tile that holds (x, y), given in that level's pixels."""
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        page = tiff.pages[level]
        index = y // page.tilelength * page.chunked[1] + x // page.tilewidth
        file.seek(page.dataoffsets[index])
        file.write(bytes(min(page.databytecounts[index], 64)))
    return path


def unscan(path, left, top, right, bottom):
    """Drop the stored tiles outside this box, as scanners do for glass. The slide then has bounds."""
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages:
            step = page.tilewidth * round(tiff.pages.first.imagewidth / page.imagewidth)
            y, x = np.indices(page.chunked[:2]).reshape(2, -1) * step
            scanned = (x + step > left) & (x < right) & (y + step > top) & (y < bottom)
            page.tags["TileByteCounts"].overwrite((scanned * page.databytecounts).tolist())
    return path


def write_leica(path, pixels, left, top):
    """A Leica slide at 0.5 µm/px, scanned from (left, top) on. QuPath measures from that corner."""
    height, width, _ = pixels.shape
    across, down = width - left, height - top
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{500 * width}" sizeY="{500 * height}"><image>'
        f'<pixels><dimension sizeX="{across}" sizeY="{down}" r="0" ifd="0"/></pixels>'
        f'<view sizeX="{500 * across}" sizeY="{500 * down}" offsetX="{500 * left}" offsetY="{500 * top}"/>'
        "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>"
        "<illuminationSettings><illuminationSource>brightfield</illuminationSource>"
        "</illuminationSettings></scanSettings></image></collection></scn>"
    )
    return write_slide(path, pixels[top:, left:], levels=(1,), description=description)


def box(left, top, right, bottom, cell=CELL):
    """A closed ring around these cells."""
    corners = (left, top), (right, top), (right, bottom), (left, bottom), (left, top)
    return [[x * cell, y * cell] for x, y in corners]


def feature(label, *rings, kind="Polygon", **properties):
    """A QuPath annotation: an outline, then any holes."""
    classification = {"classification": {"name": label, "color": [200, 0, 0]}} if label else {}
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": list(rings)},
        "properties": {"objectType": "annotation", **classification, **properties},
    }


def write_geojson(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")
    return path


def write_asap(path, *regions):
    """Each region is (group, ring)."""
    shapes = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        + "".join(f'<Coordinate Order="{i}" X="{x},0" Y="{y},0"/>' for i, (x, y) in enumerate(ring[:-1]))
        + "</Coordinates></Annotation>"
        for group, ring in regions
    )
    path.write_text(f"<ASAP_Annotations><Annotations>{shapes}</Annotations></ASAP_Annotations>", encoding="utf-8")
    return path


def write_imagescope(path, *layers):
    """Each layer is (name, regions), and each region is (points, a dict of its XML attributes)."""
    text = "".join(
        f'<Annotation Name="{name}"><Regions>'
        + "".join(
            "<Region {}><Vertices>{}</Vertices></Region>".format(
                " ".join(f'{key}="{value}"' for key, value in attributes.items()),
                "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points),
            )
            for points, attributes in regions
        )
        + "</Regions></Annotation>"
        for name, regions in layers
    )
    path.write_text(f"<Annotations>{text}</Annotations>", encoding="utf-8")
    return path


def annotated_slide(path, layout=LAYOUT, cell=CELL, mpp=0.5, seed=0, names=None):
    """A slide with a GeoJSON beside it that labels each letter's cells: "a" and "b", or as `names` maps them."""
    write_slide(path, picture(layout, cell, seed), mpp)
    features = [
        feature(name, *([box(x, y, x + cell, y + cell, 1)] for x, y in sorted(corners)), kind="MultiPolygon")
        for letter, name in (names or {letter: letter for letter in COLOURS}).items()
        if (corners := cells(letter, layout, cell))
    ]
    write_geojson(path.with_suffix(".geojson"), *features)
    return path
