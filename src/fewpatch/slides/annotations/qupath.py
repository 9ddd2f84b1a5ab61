"""Writing GeoJSON that QuPath imports.

Features are made as JSON text, which keeps half a million tiles quick and small. Positions come in as level-0
pixels, and `origin` is subtracted from them: pass `slide.qupath_origin`, from which QuPath measures.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import shapely

from fewpatch.slides.annotations.shapes import Geometry, keep_areas
from fewpatch.storage.files import atomic

# The last part of a prediction's class. The class is all that outlives "Split annotations" and an export from 0.4.
PREDICTED = "predicted"

_CHUNK = 10_000


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def split_class(label: str) -> list[str]:
    """The parts of a class as QuPath reads them: `grade:3` and `grade: 3` are both "grade" and "3"."""
    return [" ".join(part.split()) for part in label.split(":") if part.strip()]


def fold_class(label: str) -> str:
    """What is the same in all spellings of one class, whatever their case and the spaces around their colons."""
    return ":".join(split_class(label.casefold()))


def is_predicted(label: str) -> bool:
    """Whether a class bears the mark of fewpatch's predictions. QuPath may have derived a further class from it."""
    return PREDICTED in split_class(label.casefold())[1:]


def _describe_class(label: str, colour: Sequence[int], predicted: bool) -> dict[str, object]:
    # QuPath loses the whole file over a blank part, a line break, or a name with no colour.
    parts = split_class(label) or ["_"]
    name = ": ".join([*parts, PREDICTED] if predicted else parts)
    return {"name": name, "color": [int(value) for value in colour]}


def format_area(
    geometry: Geometry,
    *,
    label: str | None = None,
    colour: Sequence[int] = (128, 128, 128),
    predicted: bool = False,
    name: str | None = None,
    measurements: Mapping[str, float] | None = None,
    origin: Sequence[float] = (0, 0),
) -> str:
    """One area, line or point as an annotation. Measurements that are not finite are left out.

    A `predicted` area has the class `<label>: predicted`, which is never read as a label. It is locked, so that a
    correction with the brush starts a new annotation.
    """
    properties = {
        "objectType": "annotation",
        "name": name,
        "classification": _describe_class(label, colour, predicted) if label else None,
        "isLocked": predicted,
        "measurements": {key: float(value) for key, value in (measurements or {}).items() if math.isfinite(value)},
    }
    # QuPath 0.4 and 0.5 throw on a MultiPolygon of one part, and later versions may on an invalid outline.
    valid = geometry if geometry.is_valid else shapely.make_valid(geometry, method="structure")
    outline = shapely.to_geojson(
        shapely.transform(keep_areas(valid) if geometry.area else valid, lambda xy: xy - origin)
    )
    outline = outline.replace(".0,", ",").replace(".0]", "]")  # a fifth of the file
    stated = {key: value for key, value in properties.items() if value}
    return f'{{"type":"Feature","geometry":{outline},"properties":{_to_json(stated)}}}'


def format_tiles(
    x: npt.ArrayLike,
    y: npt.ArrayLike,
    extent: int,
    probabilities: npt.ArrayLike,
    classes: Sequence[str],
    colours: Sequence[Sequence[int]],
    *,
    measurements: Mapping[str, npt.ArrayLike] | None = None,
    origin: Sequence[int] = (0, 0),
) -> Iterator[str]:
    """Predicted tiles from their top-left corners and (n, classes) probabilities.

    Each is locked, and has its likeliest class as `<class>: predicted`, that class's RGB from `colours`, and a
    `prob_<class>` measurement for every class. `measurements` adds others, each with a number for every tile.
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
    described = (_describe_class(name, colour, predicted=True) for name, colour in zip(classes, colours, strict=True))
    classifications = [_to_json(description).replace("%", "%%") for description in described]
    templates = [
        '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
        f'"properties":{{"objectType":"tile","classification":{classification},'
        f'"isLocked":true,"measurements":{{{measured}}}}}}}'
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
