"""Reading the XML of ASAP and of Aperio's ImageScope."""

import io
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from defusedxml import ElementTree

from fewpatch.slides.annotations.shapes import Shape, fill_outline

MAX_XML_DEPTH = 32

_CAMELYON_TUMOUR = {"_0": "Tumor", "_1": "Tumor"}
_EXCLUSIONS = ("_2", "exclusion")
_ASAP_AREAS = ("polygon", "spline", "rectangle")
_FREEHAND, _RECTANGLE, _ELLIPSE = "0", "1", "2"  # ImageScope's other types are arrows, rulers and counters


def parse_xml(data: bytes) -> Iterator[Shape]:
    """The shapes of a file. ValueError or SyntaxError if it is neither format. Entities are refused, never expanded."""
    depth = 0
    for event, element in ElementTree.iterparse(io.BytesIO(data), events=("start", "end")):
        depth += 1 if event == "start" else -1
        root = element
        if depth > MAX_XML_DEPTH:
            raise ValueError(f"elements are nested more than {MAX_XML_DEPTH} deep")
    if root.tag == "ASAP_Annotations":
        return map(_read_asap_shape, root.iterfind("Annotations/Annotation"))
    if root.tag == "Annotations":
        return _read_imagescope_layers(root)
    raise ValueError("it is neither ASAP's nor ImageScope's XML")


def _read_point(element: Element) -> tuple[float, float]:
    x, y = (float(element.get(axis, "").replace(",", ".")) for axis in "XY")  # written with the local decimal mark
    return x, y


def _read_asap_shape(annotation: Element) -> Shape:
    if annotation.get("Type", "polygon").lower() not in _ASAP_AREAS:
        return Shape(skip="not an area")
    try:
        points = sorted(annotation.iterfind("Coordinates/Coordinate"), key=lambda point: float(point.get("Order", 0)))
        area = fill_outline([_read_point(point) for point in points])
    except (ValueError, shapely.errors.ShapelyError):
        return Shape(skip="malformed")
    group = annotation.get("PartOfGroup", "").strip()
    if group.lower() in _EXCLUSIONS:
        return Shape(area, excludes=True)
    return Shape(area, "" if group == "None" else _CAMELYON_TUMOUR.get(group, group))


def _read_imagescope_layers(root: Element) -> Iterator[Shape]:
    for number, layer in enumerate(root.iterfind("Annotation")):
        names = [layer.get("Name", "")]
        for attribute in layer.iterfind("Attributes/Attribute"):
            name = attribute.get("Name", "")  # "Description" is the attribute that every new layer is given
            names.append(attribute.get("Value", "") if name == "Description" else name)
        # ImageScope's own "Layer 1" says nothing, so it yields to the region's text.
        label = next((name for name in map(str.strip, names) if name.rstrip("0123456789 ") not in ("", "Layer")), "")
        grade = names[0].strip() if names[0].strip().isdecimal() else ""
        for region in layer.iterfind("Regions/Region"):
            yield _read_imagescope_shape(region, label or region.get("Text", "").strip() or grade, number)


def _read_imagescope_shape(region: Element, label: str, layer: int) -> Shape:
    kind = region.get("Type", _FREEHAND)
    if kind not in (_FREEHAND, _RECTANGLE, _ELLIPSE):
        return Shape(skip="not an area")
    try:
        points = [_read_point(vertex) for vertex in region.iterfind("Vertices/Vertex")]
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
    return Shape(area, label, excludes=region.get("NegativeROA") == "1", layer=layer)
