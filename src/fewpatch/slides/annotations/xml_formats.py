"""Reading the XML of ASAP and of Aperio's ImageScope."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from defusedxml import ElementTree

from fewpatch.slides.annotations.shapes import Geometry, Shape, check_points, fill_outline, is_nested
from fewpatch.slides.readers.pyramid import Colour

MAX_XML_DEPTH = 32

_TUMOUR = "Tumor"
_CAMELYON_GROUPS = {"_0": _TUMOUR, "_1": _TUMOUR, "metastases": _TUMOUR, "None": ""}
_EXCLUSIONS = ("_2", "exclusion")
_ASAP_AREAS = ("polygon", "spline", "rectangle")
_FREEHAND, _RECTANGLE, _ELLIPSE = "0", "1", "2"  # ImageScope's other types are arrows, rulers and counters


def parse_xml(text: str) -> Iterator[Shape]:
    """The shapes of a file. ValueError or SyntaxError if it is neither format. Entities are refused, never expanded."""
    depth = 0
    for event, element in ElementTree.iterparse(io.StringIO(text.lstrip()), events=("start", "end")):
        depth += 1 if event == "start" else -1
        root = element
        if depth > MAX_XML_DEPTH:
            raise ValueError(f"elements are nested more than {MAX_XML_DEPTH} deep")
    if root.tag == "ASAP_Annotations":
        return _read_asap_shapes(root)
    if root.tag == "Annotations":
        return _read_imagescope_layers(root)
    raise ValueError("it is neither ASAP's nor ImageScope's XML")


def _read_point(element: Element) -> tuple[float, float]:
    x, y = (float(element.get(axis, "").replace(",", ".")) for axis in "XY")  # written with the local decimal mark
    return x, y


def _join_points(points: list[tuple[float, float]], as_line: bool) -> Geometry:
    xy = check_points(points)
    if len(xy) == 1:
        return shapely.points(xy[0])
    return shapely.linestrings(xy) if as_line else shapely.multipoints(xy)


def _read_asap_shapes(root: Element) -> Iterator[Shape]:
    colours = {group.get("Name"): group.get("Color") for group in root.iterfind("AnnotationGroups/Group")}
    shapes = [_read_asap_shape(annotation, colours) for annotation in root.iterfind("Annotations/Annotation")]
    tumours = shapely.STRtree([shape.geometry for shape in shapes if shape.label == _TUMOUR])
    for shape in shapes:
        # CAMELYON16 leaves some holes in its tumours in no group. Elsewhere, such an outline may be a lesion.
        around = () if shape.label or not shape.geometry.area else tumours.geometries[tumours.query(shape.geometry)]
        is_hole = any(is_nested(shape.geometry, tumour) for tumour in around)
        yield replace(shape, excludes=True) if is_hole else shape


def _read_asap_shape(annotation: Element, colours: dict[str | None, str | None]) -> Shape:
    kind, group = annotation.get("Type", "polygon").lower(), annotation.get("PartOfGroup", "")
    try:
        vertices = sorted(annotation.iterfind("Coordinates/Coordinate"), key=lambda point: float(point.get("Order", 0)))
        points = [_read_point(vertex) for vertex in vertices]
        geometry = fill_outline(points) if kind in _ASAP_AREAS else _join_points(points, kind == "measurement")
    except (ValueError, shapely.errors.ShapelyError):
        return Shape(skip="malformed")
    if group.strip().lower() in _EXCLUSIONS:
        return Shape(geometry, excludes=True)
    label = _CAMELYON_GROUPS.get(group.strip(), group.strip())
    colour = _parse_hex_colour(colours.get(group) or annotation.get("Color", ""))
    return Shape(geometry, label, colour=colour, name=annotation.get("Name") or None)


def _parse_hex_colour(text: str) -> Colour | None:
    if not re.fullmatch("#[0-9a-fA-F]{6}", text):
        return None
    red, green, blue = bytes.fromhex(text[1:])
    return red, green, blue


def _read_imagescope_layers(root: Element) -> Iterator[Shape]:
    for number, layer in enumerate(root.iterfind("Annotation")):
        names = [layer.get("Name", "")]
        for attribute in layer.iterfind("Attributes/Attribute"):
            name = attribute.get("Name", "")  # "Description" is the attribute that every new layer is given
            names.append(attribute.get("Value", "") if name == "Description" else name)
        # ImageScope's own "Layer 1" says nothing, so it yields to the region's text.
        label = next((name for name in map(str.strip, names) if name.rstrip("0123456789 ") not in ("", "Layer")), "")
        grade = names[0].strip() if names[0].strip().isdecimal() else ""
        packed = layer.get("LineColor", "")
        bgr = _parse_hex_colour(f"#{int(packed):06x}") if re.fullmatch(r"\d{1,8}", packed) else None
        for region in layer.iterfind("Regions/Region"):
            text = region.get("Text", "").strip()
            shape = _read_imagescope_shape(region, label or text or grade)
            yield replace(shape, layer=number, colour=bgr[::-1] if bgr else None, name=text or None)


def _read_imagescope_shape(region: Element, label: str) -> Shape:
    kind = region.get("Type", _FREEHAND)
    try:
        points = [_read_point(vertex) for vertex in region.iterfind("Vertices/Vertex")]
        if kind not in (_FREEHAND, _RECTANGLE, _ELLIPSE):
            return Shape(_join_points(points, as_line=True), skip="not an area")
        if len(points) == 2 and kind != _FREEHAND:  # opposite corners of the box
            (x0, y0), (x1, y1) = points
            points = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
            if kind == _ELLIPSE and not fill_outline(points).is_empty:
                angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
                x, y = (x0 + x1 + (x1 - x0) * np.cos(angles)) / 2, (y0 + y1 + (y1 - y0) * np.sin(angles)) / 2
                points = list(zip(x, y, strict=True))
        area = fill_outline(points)
    except (ValueError, shapely.errors.ShapelyError):
        return Shape(skip="malformed")
    return Shape(area, label, excludes=region.get("NegativeROA") == "1")
