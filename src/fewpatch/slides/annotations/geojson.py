"""Reading QuPath's GeoJSON: a FeatureCollection, a bare array of features, or one feature."""

import json
from collections.abc import Iterator
from typing import Any

import shapely

from fewpatch.slides.annotations.qupath import PREDICTION
from fewpatch.slides.annotations.shapes import Geometry, Shape, fill_outline

MAX_NESTING = 16  # of objects within objects, and of geometry collections

_NOT_AREAS = ("Point", "MultiPoint", "LineString", "MultiLineString")
_OLD_DETECTIONS = ("PathCellObject", "PathDetectionObject")  # QuPath 0.2 gives the kind of object as its id


def parse_geojson(data: bytes) -> Iterator[Shape]:
    """The shapes of a file. ValueError if it is not GeoJSON; a single bad feature is only marked as malformed."""
    document = json.loads(data)
    if isinstance(document, dict):
        document = [document] if document.get("type") == "Feature" else document.get("features")
    if not isinstance(document, list):
        raise ValueError("it holds no GeoJSON features")
    return _walk_features(document, 0)


def _walk_features(features: list[Any], depth: int) -> Iterator[Shape]:
    if depth > MAX_NESTING:
        raise ValueError(f"objects are nested more than {MAX_NESTING} deep")
    for feature in features:
        try:
            properties = feature.get("properties") or {}
            shape, children = _read_feature(feature, properties), properties.get("childObjects")
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError, shapely.errors.ShapelyError):
            shape, children = Shape(skip="malformed"), None
        yield shape
        if isinstance(children, list):
            yield from _walk_features(children, depth + 1)


def _read_feature(feature: dict[str, Any], properties: dict[str, Any]) -> Shape:
    kind = properties.get("objectType") or properties.get("object_type")
    if _is_prediction(kind, properties):
        return Shape(skip="predicted")
    if kind in ("cell", "detection") or feature.get("id") in _OLD_DETECTIONS:
        return Shape(skip="detection")
    area, label = _read_area(feature["geometry"], 0), _read_label(properties.get("classification"))
    if label.endswith("*"):
        # Ignore* marks what must not be used. Others, such as Region*, only frame the part that was worked on.
        return Shape(area, skip="ignored", excludes=True) if label == "Ignore*" else Shape(skip="ignored")
    return Shape(area, label)


def _is_prediction(kind: object, properties: dict[str, Any]) -> bool:
    if PREDICTION.items() <= (properties.get("metadata") or {}).items():
        return True
    # Older versions of QuPath drop metadata, and list measurements as {name, value}.
    names = (item["name"] if isinstance(item, dict) else item for item in properties.get("measurements") or ())
    return kind == "tile" and any("prob" in name.lower() for name in names)


def _read_label(classification: Any) -> str:
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names") or ())
    label: str = (classification or "").strip()
    label.encode()  # JSON can hold half a character, which no output file can
    return label


def _read_area(geometry: dict[str, Any], depth: int) -> Geometry:
    kind = geometry["type"]
    if kind in _NOT_AREAS:
        return shapely.Polygon()
    if kind == "GeometryCollection" and depth < MAX_NESTING:
        parts = [_read_area(part, depth + 1) for part in geometry["geometries"]]
    else:
        polygons = {"Polygon": [geometry["coordinates"]], "MultiPolygon": geometry["coordinates"]}[kind]
        parts = [_read_polygon(*rings) for rings in polygons if rings]
    return parts[0] if len(parts) == 1 else shapely.union_all(parts)


def _read_polygon(outline: Any, *holes: Any) -> Geometry:
    area = fill_outline(outline)
    return area.difference(shapely.union_all([fill_outline(hole) for hole in holes])) if holes else area
