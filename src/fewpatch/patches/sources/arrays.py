"""Images in memory as patches: NumPy arrays, tensors and PIL images, alone, in lists or in a data frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import pandas as pd
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.patches.field_of_view import Cuts, FieldOfView, cut_square, plan_cuts
from fewpatch.patches.patchset import PatchSet, Read, Rows, split_rows
from fewpatch.patches.problems import Problems
from fewpatch.patches.readers import decode_all, list_cut_rows
from fewpatch.patches.tables.headings import find_columns
from fewpatch.patches.tables.values import read_names
from fewpatch.slides.readers.pyramid import MAX_MPP, MIN_MPP, Pixels
from fewpatch.slides.readers.samples import Encoding

UNIT_SLACK = 0.1  # resampling rings a little past 0 and 1, while normalised values and bytes go far past

_NAMES = ("label", "slide", "patient")
_CHANNELS = (3, 4)
_BATCH_IMAGES = 16


class Array(Protocol):
    """A NumPy array or a tensor."""

    def __array__(self) -> npt.NDArray[Any]: ...


Images = Array | Image.Image | Sequence[Array | Image.Image]


def is_images(value: object) -> bool:
    """Whether this is an image or several, and not paths or a table."""
    if isinstance(value, Image.Image) or (getattr(value, "ndim", 0) >= 2 and not isinstance(value, pd.DataFrame)):
        return True
    is_list = isinstance(value, list | tuple | pd.Series | np.ndarray) and getattr(value, "ndim", 1) == 1
    return is_list and is_images(next(iter(value), None))  # type: ignore[call-overload]


def tabulate_images(images: Any, labels: npt.ArrayLike | None = None) -> pd.DataFrame:
    """A data frame with a row for each image, which is pixels or a path, and its label."""
    is_one = isinstance(images, Image.Image) or getattr(images, "ndim", 0) in (2, 3)
    column = pd.Series([images] if is_one else list(images), dtype=object)
    names = np.full(len(column), "") if labels is None else np.atleast_1d(np.asarray(labels, object))
    if names.shape not in ((len(column),), (len(column), 1)):
        raise InputError(f"There are {len(column):,} images, but labels of shape {names.shape}. Give one for each.")
    return pd.DataFrame({"image": column, "label": names.ravel()})


def find_image_column(frame: pd.DataFrame) -> int | None:
    """The place of the column that holds pixels, or None for a table that names files."""
    return next((at for at in range(frame.shape[1]) if is_images(frame.iloc[:1, at])), None)


def array_patches(frame: pd.DataFrame, mpp: float | None, field: FieldOfView, problems: Problems) -> PatchSet:
    """Patches from a data frame with a column of images. Each is named by its row's index, and has no `source`."""
    ids = [f"image {index}" for index in frame.index]
    images = list(map(_convert_to_rgb, ids, frame.iloc[:, find_image_column(frame)]))
    places = find_columns(list(map(str, frame.columns)), (*_NAMES, "mpp"))
    given = pd.DataFrame({name: frame.iloc[:, at].to_numpy() for name, at in places.items()}, range(len(frame)))
    text = given.astype(object).where(given.notna(), "").map(str).reindex(columns=list(_NAMES), fill_value="")
    table = pd.DataFrame({"id": ids, **{name: read_names(text[name].str.strip()) for name in _NAMES}})
    sizes = pd.DataFrame([image.shape[:2] for image in images], columns=["height", "width"])
    cuts = plan_cuts(sizes.assign(id=ids, mpp=_read_mpp(given, problems).fillna(mpp or np.nan)), field, problems)
    table = list_cut_rows(table, cuts).assign(source="", region="", x=-1, y=-1, extent=-1, slide_key="")
    reader = _ArrayReader(images, cuts)
    return decode_all(table, cuts, reader, reader, split_rows(len(table), _BATCH_IMAGES), problems)


def _read_mpp(given: pd.DataFrame, problems: Problems) -> pd.Series:
    cells = given.reindex(columns=["mpp"])["mpp"]
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    bad = cells[cells.notna() & ~numbers.between(MIN_MPP, MAX_MPP)]
    if len(bad):
        raise InputError(f"{problems.name}: one mpp is {bad.iloc[0]}. Give µm per pixel, such as 0.5.")
    return numbers


def _convert_to_rgb(name: str, image: Any) -> Pixels:
    """uint8 (height, width, 3), from channels first or last. A range is never guessed from the values."""
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    samples = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
    if samples.ndim == 3 and samples.shape[0] in _CHANNELS and samples.shape[2] not in _CHANNELS:
        samples = np.moveaxis(samples, 0, -1)
    if samples.ndim != 3 or samples.shape[2] not in _CHANNELS or not samples.size or samples.dtype.kind not in "uif":
        raise InputError(
            f"{name}: {samples.dtype} of shape {samples.shape} is not an RGB image. "
            "Give numbers of shape (height, width, 3) or (3, height, width)."
        )
    low, high = samples.min(), samples.max()
    if samples.dtype.kind == "f":
        check_unit_range(name, low, high)
    elif low < 0 or high > 255:
        raise InputError(f"{name}: its integers run from {low} to {high}. Scale them to uint8, from 0 to 255.")
    else:
        samples = samples.astype(np.uint8, copy=False)
    return Encoding((0, 1, 2), white=1, has_alpha=samples.shape[2] == 4).to_rgb(samples)


def check_unit_range(name: str, low: float, high: float) -> None:
    """Refuse floats that are not RGB in 0..1, which would otherwise get a class like any other."""
    if not -UNIT_SLACK <= low <= high <= 1 + UNIT_SLACK:
        raise InputError(
            f"{name}: its values run from {low:g} to {high:g}, but floats must be RGB from 0 to 1. "
            "Divide 0 to 255 by 255, and do not normalise: the model does that."
        )


@dataclass(frozen=True, eq=False)
class _ArrayReader:
    images: list[Pixels]
    cuts: Cuts

    def __call__(self, rows: Rows) -> Read:
        side = self.cuts.size_px
        pixels = np.empty((len(rows), side, side, 3), np.uint8)
        for place, row in enumerate(rows):
            pixels[place] = cut_square(self.images[self.cuts.images[row]], self.cuts.boxes[row], side)
        return Read.whole(pixels)
