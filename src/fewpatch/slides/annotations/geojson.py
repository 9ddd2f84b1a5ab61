"""Reading QuPath's GeoJSON: a FeatureCollection, a bare array of features, or one feature."""

import ast
import json
from collections.abc import Iterator
from typing import Any

import shapely

from fewpatch.slides.annotations.qupath import is_predicted
from fewpatch.slides.annotations.shapes import Geometry, Shape, check_points, fill_outline
from fewpatch.slides.readers.pyramid import Colour

MAX_NESTING = 16  # of objects within objects, and of geometry collections

_DETECTIONS = ("cell", "detection", "PathCellObject", "PathDetectionObject")
_MALFORMED = AttributeError, LookupError, OverflowError, SyntaxError, TypeError, ValueError, shapely.errors.ShapelyError


def parse_geojson(text: str) -> Iterator[Shape]:
    """The shapes of a file. ValueError if it is not GeoJSON; a single bad feature is only marked as malformed."""
    document = json.loads(text)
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
            shape = _read_feature(feature, properties)
            children = properties.get("childObjects") or properties.get("children")
        except _MALFORMED:
            shape, children = Shape(skip="malformed"), None
        yield shape
        if isinstance(children, list):
            yield from _walk_features(children, depth + 1)


def _read_feature(feature: dict[str, Any], properties: dict[str, Any]) -> Shape:
    kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")  # the id in QuPath 0.2
    label, colour = _read_class(_parse_if_text(properties.get("classification")))
    if _is_prediction(kind, label, properties):
        return Shape(skip="predicted")
    if kind in _DETECTIONS:
        return (
            Shape(_read_geometry(feature["geometry"]).centroid, label, "detection")
            if label
            else Shape(skip="detection")
        )
    if kind == "root":
        return Shape(skip="ignored")
    geometry = _read_geometry(feature["geometry"])
    name = _clean_text(str(properties["name"])) if properties.get("name") else None
    if label.endswith("*"):
        return Shape(geometry, label, "ignored", excludes=label.casefold() == "ignore*", name=name)
    return Shape(geometry, label, colour=colour, name=name)


def _parse_if_text(value: Any) -> Any:
    """GeoPandas and other GIS tools turn a nested property into its JSON or Python text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[{")):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return ast.literal_eval(value.strip())


def _clean_text(text: str) -> str:
    return text.strip().encode().decode()  # JSON can hold half a character, which no output file can


def _is_prediction(kind: object, label: str, properties: dict[str, Any]) -> bool:
    if is_predicted(label):
        return True
    # Version 0.1.0 marked predictions in their metadata. QuPath 0.4 drops that, but keeps a tile's measurements.
    if (_parse_if_text(properties.get("metadata")) or {}).get("fewpatch") == "prediction":
        return True
    measurements = _parse_if_text(properties.get("measurements")) or ()
    names = (item["name"] if isinstance(item, dict) else item for item in measurements)
    return kind == "tile" and any("prob" in name.lower() for name in names)


def _read_class(classification: Any) -> tuple[str, Colour | None]:
    if not isinstance(classification, dict):
        return _clean_text(classification or ""), None
    label = _clean_text(classification.get("name") or ": ".join(classification.get("names") or ()))
    match classification.get("color", classification.get("colorRGB")):
        case [int() | float() as red, int() | float() as green, int() | float() as blue, *_]:
            return label, (int(red) & 255, int(green) & 255, int(blue) & 255)
        case int(packed):  # before QuPath 0.4
            return label, (packed >> 16 & 255, packed >> 8 & 255, packed & 255)
    return label, None


def _read_geometry(geometry: dict[str, Any], depth: int = 0) -> Geometry:
    kind = geometry["type"]
    if kind == "GeometryCollection" and depth < MAX_NESTING:
        parts = [_read_geometry(part, depth + 1) for part in geometry["geometries"]]
    else:
        listed = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
        parts = [_read_part(kind.removeprefix("Multi"), part) for part in listed if part]
    return parts[0] if len(parts) == 1 else shapely.union_all(parts)


def _read_part(kind: str, coordinates: list[Any]) -> Geometry:
    if kind == "Point":
        return shapely.points(check_points([coordinates])[0])
    if kind == "LineString":
        return shapely.linestrings(check_points(coordinates))
    if kind != "Polygon":
        raise ValueError("not a GeoJSON geometry")
    area, *holes = map(fill_outline, coordinates)
    return area.difference(shapely.union_all(holes)) if holes else area
