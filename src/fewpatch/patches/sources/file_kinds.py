"""Telling slides from patch images, among many files, by their headers alone."""

import heapq
from pathlib import Path

import numpy as np

from fewpatch.errors import InputError
from fewpatch.slides.readers.formats import is_slide
from fewpatch.slides.readers.images import IMAGE_SUFFIXES, read_header

MAX_PLAIN_SIDE_PX = 8192  # a larger image is never taken for a patch
MAX_TILED_PATCH_PX = 512
_PROBED_FILES = 32
BLANK_ROW = {"label": "", "slide": "", "patient": "", "x": -1, "y": -1, "extent": -1, "mpp": np.nan, "is_point": False}


def find_slides_among(sources: list[str]) -> set[str]:
    """Opening every patch to ask would be slow. Where the largest image files are no slides, none is."""
    paths = [Path(source) for source in sources]
    images = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    if images and not any(map(is_slide, heapq.nlargest(_PROBED_FILES, images, key=_size_bytes))):
        paths = [path for path in paths if path.suffix.lower() not in IMAGE_SUFFIXES]
    return {str(path) for path in paths if is_slide(path)}


def _size_bytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0  # the reader will name it


def could_be_patch(source: str) -> bool:
    """Whether a file that passes for a slide is better read as an image when it lies among patches."""
    if Path(source).suffix.lower() not in IMAGE_SUFFIXES:
        return False
    try:
        header = read_header(Path(source))
    except InputError:
        return False
    return max(header.width, header.height) <= (MAX_TILED_PATCH_PX if header.tiled else MAX_PLAIN_SIDE_PX)
