"""Writing GeoJSON that QuPath imports.

Features are made as JSON text, which keeps half a million tiles quick and small. Positions come in as level-0
pixels, and `origin` is subtracted from them: pass `slide.bounds[:2]`, since QuPath measures from the bounds.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import shapely

from fewpatch.slides.annotations.shapes import Geometry, keep_areas
from fewpatch.slides.colours import class_colours
from fewpatch.storage.files import atomic

PREDICTION = {"fewpatch": "prediction"}  # metadata of features that must never be read back as labels

_CHUNK = 10_000


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _describe_class(label: str, colour: Sequence[int]) -> dict[str, object]:
    return {"name": label, "color": [int(value) for value in colour]}  # QuPath throws on a name with no colour


def format_area(
    geometry: Geometry,
    *,
    label: str | None = None,
    colour: Sequence[int] = (128, 128, 128),
    object_type: str = "annotation",
    name: str | None = None,
    measurements: Mapping[str, float] | None = None,
    metadata: Mapping[str, str] | None = None,
    origin: Sequence[float] = (0, 0),
) -> str:
    """One area as a feature. Measurements that are not finite are left out."""
    properties = {
        "objectType": object_type,
        "name": name,
        "classification": _describe_class(label, colour) if label else None,
        "measurements": {key: float(value) for key, value in (measurements or {}).items() if math.isfinite(value)},
        "metadata": dict(metadata or {}),
    }
    outline = shapely.to_geojson(shapely.transform(keep_areas(geometry), lambda xy: xy - origin))
    stated = {key: value for key, value in properties.items() if value}
    return f'{{"type":"Feature","geometry":{outline},"properties":{_to_json(stated)}}}'


def format_tiles(
    x: npt.ArrayLike,
    y: npt.ArrayLike,
    extent: int,
    probabilities: npt.ArrayLike,
    classes: Sequence[str],
    *,
    measurements: Mapping[str, npt.ArrayLike] | None = None,
    origin: Sequence[int] = (0, 0),
) -> Iterator[str]:
    """Predicted tiles from their top-left corners and (n, classes) probabilities.

    Each has its likeliest class, in the colours of `class_colours`, and a `prob_<class>` measurement for every class.
    `measurements` adds others, each with a number for every tile.
    """
    shares, extra = np.asarray(probabilities), measurements or {}
    values = np.column_stack([shares, *extra.values()])
    if not np.isfinite(values).all():
        raise ValueError("probabilities and measurements must be finite")
    left, top = np.asarray(x, np.int64) - origin[0], np.asarray(y, np.int64) - origin[1]
    right, bottom = left + extent, top + extent
    corners = left, top, right, top, right, bottom, left, bottom, left, top
    forms = {f"prob_{name}": "%.4f" for name in classes} | dict.fromkeys(extra, "%g")
    measured = ",".join(f"{_to_json(name).replace('%', '%%')}:{form}" for name, form in forms.items())
    described = map(_describe_class, classes, class_colours(len(classes)))
    classifications = [_to_json(description).replace("%", "%%") for description in described]
    templates = [
        '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
        f'"properties":{{"objectType":"tile","classification":{classification},'
        f'"measurements":{{{measured}}},"metadata":{_to_json(PREDICTION)}}}}}'
        for classification in classifications
    ]
    for start in range(0, len(shares), _CHUNK):
        part = slice(start, start + _CHUNK)
        rings = np.column_stack([corner[part] for corner in corners]).tolist()
        for best, ring, row in zip(shares[part].argmax(axis=1).tolist(), rings, values[part].tolist(), strict=True):
            yield templates[best] % (*ring, *row)


def write_features(path: Path, features: Iterable[str]) -> None:
    """Write features, as the `format_` functions give them, into one FeatureCollection."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.write('{"type":"FeatureCollection","features":[')
        file.writelines((",\n" if index else "\n") + text for index, text in enumerate(features))
        file.write("\n]}\n")
