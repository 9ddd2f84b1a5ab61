"""Slide: RGB pixels of any box at any resolution. Positions are always level-0 pixels."""

import itertools
import math
import os
import threading
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from PIL import Image

from fewpatch.console import log
from fewpatch.errors import InputError
from fewpatch.slides.readers.formats import Pyramid, find_main_file, open_pyramid
from fewpatch.slides.readers.pyramid import MAX_MPP, MIN_MPP, Box, Facts, Pixels, UnreadableRegion, make_canvas
from fewpatch.slides.stored_tiles import StoredTiles
from fewpatch.storage.files import PathLike, digest, repair_name, sample_bytes
from fewpatch.threads import map_in_threads

ICC_POLICY = "ignored"
MAX_SIDE_PX = 1_000_000
MAX_DAMAGED_PIECES = 1000

_LEVEL_TOLERANCE = 1.03  # a level 4.007 times smaller serves a request for 4
_BLOCK_PX = 2048  # the longest side that is read from a level at once
_PIECE_PX = 64  # damage is traced down to pieces of this side


def slide_name(path: Path) -> str:
    """The name that tables and output folders give a slide: its file's stem, or its DICOM folder's name."""
    return repair_name(path.name if path.is_dir() else path.stem)


class Slide:
    """A whole-slide image in its stored colours. It is safe across threads, and reopens after `close` or pickling.

    Args:
        path: A slide file, or the folder of one DICOM series.
        mpp: µm per level-0 pixel, used only if the file states none that is plausible (`states_mpp` is then False).
        override: Use `mpp` whatever the file states.
    Attributes:
        width, height, bounds: The frame's size, and its scanned part as (x, y, width, height), in level-0 pixels.
        qupath_origin: The level-0 (x, y) that QuPath shows as (0, 0).
        key: A digest of the content, which survives a move or a rename.
        stored: The tiles of its feature file, if it was opened with one. They are then the only tiles that it has.
    Raises:
        InputError: The file cannot be read, or its resolution is unknown.
    Example:
        >>> slide = Slide("case.svs")
    """

    stored: StoredTiles | None = None
    has_pixels = True

    def __init__(self, path: PathLike, mpp: float | None = None, override: bool = False) -> None:
        self.path = Path(os.path.abspath(path))  # noqa: PTH100 - a link keeps its own name and annotations
        self.name = slide_name(self.path)
        self._file = find_main_file(self.path)
        self._lock = threading.Lock()
        self._pyramid: Pyramid | None = None
        facts = self._open().facts
        self.width, self.height, self.downsamples = facts.width, facts.height, facts.downsamples
        if max(self.width, self.height) > MAX_SIDE_PX:
            raise InputError(f"{self.path}: a side is longer than {MAX_SIDE_PX:,} px. Export it in parts.")
        self.bounds: Box = facts.bounds or (0, 0, self.width, self.height)
        self.background, self.held_bytes, self.qupath_origin = facts.background, facts.held_bytes, facts.qupath_origin
        if override and mpp is not None:
            facts = replace(facts, mpp_xy=None)
        self.mpp, self.states_mpp = _choose_mpp(self.path, facts, mpp)
        self.mpp_source = facts.mpp_source if self.states_mpp else "--mpp"
        self.key = digest(facts.fingerprint, *sample_bytes(self._file))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pyramid": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def close(self) -> None:
        """Let go of the file. Reads under way in other threads finish first."""
        self._pyramid = None

    def _open(self) -> Pyramid:
        with self._lock:
            pyramid = self._pyramid or open_pyramid(self._file)
            self._pyramid = pyramid
            return pyramid

    def level_for(self, downsample: float) -> int:
        """The coarsest level that still holds the detail of a picture this many times smaller than level 0."""
        return max(bisect_right(self.downsamples, downsample * _LEVEL_TOLERANCE) - 1, 0)

    def read(self, x: int, y: int, width: int, height: int, out_width: int, out_height: int) -> Pixels:
        """Read a box from the coarsest level that holds enough detail.

        Args:
            x, y, width, height: The box's top-left corner and size in level-0 pixels, from the scan's origin.
            out_width, out_height: The size of the result in pixels.
        Returns:
            uint8 RGB, (out_height, out_width, 3). Whatever was not scanned is the background colour.
        Raises:
            UnreadableRegion: A stored tile in the box is damaged. This is an `InputError`.
        Example:
            >>> halved = slide.read(10_000, 8_000, 448, 448, 224, 224)
        """
        level = self.level_for(min(width / out_width, height / out_height))
        box = int(x), int(y), int(width), int(height)
        if max(width, height) <= _BLOCK_PX * self.downsamples[level]:
            return self._read_block(level, box, out_width, out_height)
        pixels = np.empty((out_height, out_width, 3), np.uint8)
        for block, part in _split(box, pixels.shape, _BLOCK_PX * self.downsamples[level]):
            pixels[part] = self._read_block(level, block, pixels[part].shape[1], pixels[part].shape[0])
        return pixels

    def thumbnail(self, max_px: int) -> Pixels:
        """Read the whole level-0 frame as a small picture.

        Args:
            max_px: The most pixels on the picture's longer side.
        Returns:
            uint8 RGB, (height, width, 3). Unreadable parts are left as background.
        Example:
            >>> picture = slide.thumbnail(1024)
        """
        return self.overview(max(self.width / max_px, self.height / max_px, 1))[0]

    def overview(self, downsample: float) -> tuple[Pixels, npt.NDArray[np.bool_]]:
        """The whole frame this many times smaller, and a mask of the pixels that no level could give."""
        width, height = (max(round(side / downsample), 1) for side in (self.width, self.height))
        pixels, damaged = make_canvas(width, height, self.background), np.zeros((height, width), bool)
        failures = itertools.count(1)

        def fill(level: int, box: Box, out: Pixels, lost: npt.NDArray[np.bool_]) -> None:
            try:
                out[:] = self._read_block(level, box, out.shape[1], out.shape[0])
            except UnreadableRegion:
                side = max(box[2:])
                if side > _PIECE_PX * self.downsamples[level] and lost.size > 1:
                    for block, part in _split(box, out.shape, side / 2):
                        fill(level, block, out[part], lost[part])
                elif next(failures) > MAX_DAMAGED_PIECES:
                    raise
                elif level:
                    fill(level - 1, box, out, lost)
                else:
                    lost[:] = True

        level = self.level_for(downsample)
        blocks = _split((0, 0, self.width, self.height), pixels.shape, _BLOCK_PX * self.downsamples[level])
        list(map_in_threads(lambda block: fill(level, block[0], pixels[block[1]], damaged[block[1]]), blocks))
        return pixels, damaged

    def _read_block(self, level: int, box: Box, out_width: int, out_height: int) -> Pixels:
        # Whole pixels of the level: half a pixel's shift does less harm than the blur of interpolating.
        x, y, width, height = (round(value / self.downsamples[level]) for value in box)
        try:
            pixels = self._open().read(level, (x, y, max(width, 1), max(height, 1)))
        except UnreadableRegion as error:
            where = f"{self.path}: the pixels at x = {box[0]}, y = {box[1]}"
            raise UnreadableRegion(f"{where} cannot be read ({error}). Copy or scan the slide again.") from error
        return _resample(pixels, out_width, out_height)


def _resample(pixels: Pixels, width: int, height: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels if pixels.flags.writeable else pixels.copy()
    image, factor = Image.fromarray(pixels), pixels.shape[1] // width
    if image.size == (factor * width, factor * height):
        return np.array(image.reduce(factor))
    # Hamming's short filter is as sharp as Lanczos's once pixels are merged, at a third of the work.
    method = Image.Resampling.HAMMING if image.width > 1.5 * width else Image.Resampling.LANCZOS
    return np.array(image.resize((width, height), method, reducing_gap=2))


def _split(box: Box, shape: tuple[int, ...], side: float) -> Iterator[tuple[Box, tuple[slice, slice]]]:
    """Cut a level-0 box into boxes of about `side`, each with its rows and columns in an output of `shape`."""

    def cut(start: int, length: int, out: int) -> Iterator[tuple[int, int, slice]]:
        step = max(math.ceil(side * out / length), 1)
        for first, last in itertools.pairwise([*range(0, out, step), out]):
            near, far = round(first * length / out), round(last * length / out)
            yield start + near, far - near, slice(first, last)

    for y, height, rows in cut(box[1], box[3], shape[0]):
        for x, width, columns in cut(box[0], box[2], shape[1]):
            yield (x, y, width, height), (rows, columns)


def _choose_mpp(path: Path, facts: Facts, given: float | None) -> tuple[float, bool]:
    """µm/px, and whether it is the file's own. It is never guessed from the objective's power."""
    if given is not None and not MIN_MPP <= given <= MAX_MPP:
        raise InputError(f"{path}: --mpp {given:g} is no slide's resolution. Give µm/px, {MIN_MPP} to {MAX_MPP:g}.")
    x, y = facts.mpp_xy or (0.0, 0.0)
    if not MIN_MPP <= x <= MAX_MPP:
        if given is None:
            remedy = "Give its µm/px with --mpp (often 0.5 at 20×, 0.25 at 40×)."
            raise InputError(f"{path}: the file states no resolution that is plausible for a slide. {remedy}")
        return float(given), False
    if not math.isclose(x, y, rel_tol=0.02):
        raise InputError(f"{path}: its pixels are {x:.4g} by {y:.4g} µm. Export it with square pixels.")
    if given is not None and not math.isclose(given, x, rel_tol=0.05):
        remedy = "To correct a file, give its µm/px in a label table's mpp column."
        log.warning(f"{path}: read at the {x:.4g} µm/px that it states; --mpp is for files that state none. {remedy}")
    return round(x, 6), True
