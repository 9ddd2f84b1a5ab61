"""Annotation files on disk: telling them from other files, and unpacking and parsing them within limits."""

import gzip
import itertools
import re
import zipfile
import zlib
from pathlib import Path
from typing import Literal

import charset_normalizer
from charset_normalizer.utils import any_specified_encoding

from fewpatch.errors import InputError
from fewpatch.slides.annotations.geojson import parse_geojson
from fewpatch.slides.annotations.shapes import Shape
from fewpatch.slides.annotations.xml_formats import parse_xml

MAX_ANNOTATION_BYTES = 256 << 20  # after unpacking
MAX_SHAPES = 1_000_000
MAX_NODES = 10_000_000  # XML tags, or JSON lists and objects: about one for each vertex

# Windows and editors add a second suffix, as in a.geojson.txt.
ANNOTATION_SUFFIX = re.compile(r"(\.(geojson|json|xml))+(\.gz|\.zip|\.txt)?$|\.zip$", re.IGNORECASE)

_OTHER_FORMATS = re.compile(r"\.(qpdata|ndpa|annotations?|anno|mld|itn|roi|cz|ano|wkt|shp|gpkg|geojsonl)$", re.I)
_HEAD_BYTES = 1 << 16
_READABLE = re.compile(rb'<(ASAP_)?Annotations[\s/>]|"(Feature|FeatureCollection|geometry)"|"features"\s*:\s*\[\s*\]')
_ANY_OUTLINES = re.compile(
    rb"<(\w+:)?(annotations?|vertex|vertices|point|pointlist|coordinates?|polygon|graphic|contour)[\s/>]"
    rb'|"(annotations?|vertices|points|coordinates|polygons?|shapes|segmentation|contours?)"\s*:',
    re.IGNORECASE,
)
_ANY_CONTENT = re.compile(rb'<\w+[^<]*>|"\s*:')
_READ_ERRORS = OSError, EOFError, LookupError, RuntimeError, SyntaxError, ValueError, zipfile.BadZipFile, zlib.error


def is_xml(path: Path) -> bool:
    """Whether an annotation file is named as XML, packed or not."""
    return bool(re.search(r"\.xml(\.gz|\.zip|\.txt)?$", path.name, re.IGNORECASE))


def sniff_format(path: Path) -> Literal["readable", "other"] | None:
    """Whether a file holds annotations in a format that we read, in another format, or none, as a scanner's sidecar.

    Only its start is read. An empty or damaged file counts as readable, so that reading it says what is wrong.
    """
    if _OTHER_FORMATS.search(path.name):
        return "other"
    if not ANNOTATION_SUFFIX.search(path.name):
        return None
    if ".geojson" in path.name.lower():
        return "readable"
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                names = _list_members(archive)
            if not names:
                return None
            if len(names) > 1 or _OTHER_FORMATS.search(names[0]):
                return "other"
        head = _unpack(path, _HEAD_BYTES).replace(b"\0", b"")  # what is left of UTF-16 is enough to find tags
    except _READ_ERRORS:
        return "readable"
    if _READABLE.search(head) or not _ANY_CONTENT.search(head):
        return "readable"
    return "other" if _ANY_OUTLINES.search(head) else None


def read_shapes(path: Path) -> list[Shape]:
    """Every object in an annotation file, in its order. InputError if the file cannot be read or is past a limit."""
    try:
        parse, openings = (parse_xml, b"<") if is_xml(path) else (parse_geojson, b"[{")
        data = _unpack(path, MAX_ANNOTATION_BYTES + 1)
        if len(data) > MAX_ANNOTATION_BYTES:
            raise ValueError(f"it holds more than {MAX_ANNOTATION_BYTES >> 20} MB")
        if sum(map(data.count, openings)) > MAX_NODES:  # counted first, since parsing takes 100 bytes for each
            raise ValueError(f"it holds more than {MAX_NODES:,} vertices and other parts")
        # A class name or two is too little text to tell code pages apart, so only the likely ones are offered.
        encodings = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", any_specified_encoding(data[:100]) or "cp1252"]
        text = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=10).best()
        if text is None or not data.strip():
            raise ValueError("it is empty, or not text")
        shapes = list(itertools.islice(parse(str(text)), MAX_SHAPES + 1))
        if len(shapes) > MAX_SHAPES:
            raise ValueError(f"it holds more than {MAX_SHAPES:,} objects")
    except _READ_ERRORS as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(
            f"{path}: cannot be read as annotations ({cause}). Export the annotations again, without detections, "
            "as QuPath GeoJSON, ASAP XML or ImageScope XML; or move this file away from the slides."
        ) from error
    return shapes


def _list_members(archive: zipfile.ZipFile) -> list[str]:
    names = [name for name in archive.namelist() if "__MACOSX" not in name]
    return [name for name in names if ANNOTATION_SUFFIX.search(name) or _OTHER_FORMATS.search(name)]


def _unpack(path: Path, most_bytes: int) -> bytes:
    suffix = path.suffix.lower()
    if suffix != ".zip":
        with gzip.open(path) if suffix == ".gz" else path.open("rb") as file:
            return file.read(most_bytes)
    with zipfile.ZipFile(path) as archive:
        names = _list_members(archive)
        if len(names) != 1:
            raise ValueError(f"it packs {len(names)} annotation files, not one")
        if archive.getinfo(names[0]).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is not packed by the usual deflate method")  # the others unpack without bound
        with archive.open(names[0]) as member:
            return member.read(most_bytes)
