"""Scanners' own formats, read by OpenSlide."""

import threading
from pathlib import Path

import numpy as np
import openslide
from PIL import Image, ImageColor

from fewpatch.slides.readers.pyramid import Box, Facts, Pixels, UnreadableRegion
from fewpatch.slides.readers.tiff import TILE_CACHE_BYTES

_CACHE = openslide.OpenSlideCache(TILE_CACHE_BYTES)


class OpenSlidePyramid:
    """An OpenSlide handle that outlives a damaged tile."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._handle = self._open()
        told = {name.removeprefix("openslide."): value for name, value in self._handle.properties.items()}
        width, height = self._handle.dimensions
        red, green, blue, *_ = ImageColor.getrgb("#" + told.get("background-color", "ffffff"))
        frame = {"x": 0, "y": 0, "width": width, "height": height}
        x, y, across, down = (int(told.get(f"bounds-{name}", default)) for name, default in frame.items())
        mpp_xy = (float(told["mpp-x"]), float(told.get("mpp-y", told["mpp-x"]))) if "mpp-x" in told else None
        source, fingerprint = f"{told['vendor']} metadata", told.get("quickhash-1", "")
        downsamples, bounds = self._handle.level_downsamples, (x, y, across, down)
        # QuPath crops to the bounds, but up to 0.7 its OpenSlide finds none in a generic TIFF.
        origin = (0, 0) if told["vendor"] == "generic-tiff" else (x, y)
        self.facts = Facts(
            width, height, downsamples, mpp_xy, source, bounds, (red, green, blue), fingerprint, qupath_origin=origin
        )

    def _open(self) -> openslide.OpenSlide:
        handle = openslide.OpenSlide(self._path)
        handle.set_cache(_CACHE)
        return handle

    def read(self, level: int, box: Box) -> Pixels:
        """A box in the level's own pixels. What was not scanned is background."""
        downsample = self.facts.downsamples[level]
        where = (round(box[0] * downsample), round(box[1] * downsample)), level, box[2:]
        try:
            image = self._handle.read_region(*where)
        except openslide.OpenSlideError:
            image = self._read_afresh(*where)
        if image.getchannel("A").getextrema()[0] == 255:
            return np.asarray(image.convert("RGB"))
        canvas = Image.new("RGB", image.size, self.facts.background)
        canvas.paste(image, mask=image)
        return np.asarray(canvas)

    def _read_afresh(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        """One bad tile spoils a handle for every thread, so only a failure on a private handle counts.

        The old handle is not closed: other threads may be in it, and it closes itself when they leave.
        """
        with self._lock:
            try:
                self._handle = self._open()
                return self._open().read_region(corner, level, size)
            except openslide.OpenSlideError as error:
                raise UnreadableRegion(str(error)) from error
