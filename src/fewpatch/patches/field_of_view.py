"""The field of view: which square of each image becomes a patch. Tissue is cropped or resampled, never squeezed."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pandas as pd
from PIL import Image

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.problems import Problems
from fewpatch.slides.readers.pyramid import MAX_MPP, MIN_MPP, Pixels

DEFAULT_MPP, DEFAULT_SIZE_PX = 0.5, 160  # on slides
MPP_TOLERANCE = 0.02
MIN_SIZE_PX, MAX_SIZE_PX = 8, 8192
WHOLE_SIDE_RANGE_PX = (32, 2048)
_SPARE = 0.1  # a strip narrower than this share of a square is not worth one more


@dataclass(frozen=True)
class FieldOfView:
    """A patch's side in pixels, and its µm/px. None keeps the data's own. With `whole`, the side is a minimum.

    It is `inherited` if the side came from a model or from other data, and so is no request to crop.
    """

    size_px: int | None = None
    mpp: float | None = None
    whole: bool = False
    inherited: bool = False

    def __post_init__(self) -> None:
        check_mpp(self.mpp)
        if self.size_px is not None and not MIN_SIZE_PX <= self.size_px <= MAX_SIZE_PX:
            raise InputError(f"The patch size is {self.size_px} px. Give {MIN_SIZE_PX} to {MAX_SIZE_PX:,}.")


def check_mpp(mpp: float | None) -> None:
    """Refuse a µm/px that no microscope has."""
    if mpp is not None and not MIN_MPP <= mpp <= MAX_MPP:
        raise InputError(f"--mpp {mpp:g} is not plausible. Give µm per pixel, from {MIN_MPP:g} to {MAX_MPP:g}.")


@dataclass(frozen=True)
class Cuts:
    """For each patch, the position of its image and its square there: left, top and side in the image's pixels."""

    images: npt.NDArray[np.int64]
    boxes: npt.NDArray[np.float64]
    size_px: int
    mpp: float | None


def cut_square(pixels: Pixels, box: npt.NDArray[np.float64], size_px: int) -> Pixels:
    """One square of an image, as (size_px, size_px, 3)."""
    left, top, side = box.tolist()
    if side == size_px:
        return pixels[int(top) : int(top) + size_px, int(left) : int(left) + size_px]
    right, bottom = min(left + side, pixels.shape[1]), min(top + side, pixels.shape[0])
    image = Image.fromarray(pixels).resize((size_px, size_px), Image.Resampling.LANCZOS, (left, top, right, bottom))
    return np.asarray(image)


def plan_cuts(images: pd.DataFrame, field: FieldOfView, problems: Problems) -> Cuts:
    """Fit images to a field. `images` has `id`, `width`, `height`, and `mpp` with NaN where it is unknown."""
    scale, mpp = _find_scales(images["mpp"], field)
    sizes = images[["width", "height"]].to_numpy(dtype=np.float64)
    reach = np.rint(sizes.min(axis=1) * scale).astype(np.int64)  # the largest patch that each could give
    if field.whole:
        least = field.size_px or WHOLE_SIDE_RANGE_PX[0]
        size_px = max(least, min(int(reach[reach >= least].min(initial=MAX_SIZE_PX)), WHOLE_SIDE_RANGE_PX[1]))
    else:
        size_px = field.size_px or min(max(int(pd.Series(reach).mode().max()), MIN_SIZE_PX), MAX_SIZE_PX)
    usable: npt.NDArray[np.bool_] = reach >= np.where(scale == 1, size_px, size_px * (1 - MPP_TOLERANCE))
    wanted = f"{size_px} px" + (f" at {mpp:g} µm/px" if mpp else "")
    small = [f"{row.id} ({row.width}×{row.height} px)" for row in images[~usable].itertuples()]
    problems.reject(
        [f"{name}: too small for {wanted}. Remove it, or check --mpp." for name in small],
        f"{counted(len(small), 'image')} cannot fill a field of {wanted}: {listed(small, 3)}. "
        f"Remove them, check --mpp, or train with a smaller --patch-size{_hint_size(reach)}.",
    )
    if not usable.any():
        raise InputError(f"{problems.name}: every image is too small for a field of {wanted}. Check --mpp.")
    usable[usable] = _check_scale_known(images[usable], field, size_px, field.mpp or mpp, problems)
    rows = np.flatnonzero(usable)
    sizes, scale = sizes[rows], scale[rows]
    sides = np.minimum(size_px / scale, sizes.min(axis=1))
    resampled = int((scale != 1).sum())
    if resampled:
        own = listed((f"{value:g}" for value in images["mpp"].iloc[rows][scale != 1].unique()), 3)
        problems.warn(f"resampled {counted(resampled, 'image')} from {own} to {mpp:g} µm/px.")
    if field.whole:
        squares = [
            (row, left, top, side)
            for row, (width, height), side in zip(rows, sizes, sides, strict=True)
            for top in _spread_squares(height, side)
            for left in _spread_squares(width, side)
        ]
        return Cuts(np.array([square[0] for square in squares]), np.array(squares)[:, 1:], size_px, mpp)
    cropped = int((sizes.max(axis=1) > sides * (1 + MPP_TOLERANCE)).sum())
    if cropped:
        problems.warn(f"cropped {counted(cropped, 'larger image')} to the central {wanted}.")
    corners = (sizes - sides[:, None]) / 2
    return Cuts(rows, np.column_stack([np.where(scale[:, None] == 1, corners // 1, corners), sides]), size_px, mpp)


def _hint_size(reach: npt.NDArray[np.int64]) -> str:
    return f" ({reach.min()} fits all)" if reach.min() >= MIN_SIZE_PX else ""


def _check_scale_known(
    images: pd.DataFrame, field: FieldOfView, size_px: int, mpp: float | None, problems: Problems
) -> npt.NDArray[np.bool_]:
    """Which images may be cut. Where either resolution is unknown, only an equal size vouches for the scale."""
    unknown = images["mpp"].isna().to_numpy()
    if field.mpp and unknown.any() and (field.whole or not field.size_px):
        raise InputError(
            f"{problems.name}: {images['id'][unknown].iloc[0]} states no resolution, so it cannot be brought to "
            f"{field.mpp:g} µm/px. Give its µm/px with --mpp."
        )
    larger = images[["width", "height"]].max(axis=1).to_numpy() > size_px * (1 + MPP_TOLERANCE)
    unfit = np.zeros(len(images), bool)
    cause = "no resolution is stated. Give the µm/px with --mpp"
    if field.inherited and not field.mpp:
        unfit = larger
        cause = "the resolution of the model or the first DATA is unknown. Give --mpp, in training too"
    elif mpp and not field.whole:
        unfit = larger & unknown
    names = [f"{row.id} ({row.width}×{row.height} px)" for row in images[unfit].itertuples()]
    summary = f"cannot tell whether to crop or to shrink {counted(len(names), 'image')} to {size_px} px, since {cause}."
    if unfit.all():
        raise InputError(f"{problems.name}: {summary} The first is {names[0]}.")
    problems.reject([f"{name}: not {size_px} px, and {cause}." for name in names], f"{summary} See {listed(names, 3)}.")
    assumed = int((unknown & ~unfit).sum())
    if mpp and assumed:
        problems.warn(
            f"the resolution of {counted(assumed, 'image')} is unknown, so the pixels are taken as they are, "
            f"at {mpp:g} µm/px. If it is another, give --mpp."
        )
    return np.asarray(~unfit)


def _find_scales(own: pd.Series, field: FieldOfView) -> tuple[npt.NDArray[np.float64], float | None]:
    """How many patch pixels each image's pixel makes, and the patches' µm/px."""
    if own.isna().all():
        return np.ones(len(own)), None
    mpp = field.mpp or float(own.mode().max())
    scale = (own / mpp).fillna(1).to_numpy(dtype=np.float64)
    return np.where(np.abs(scale - 1) <= MPP_TOLERANCE + 1e-9, 1.0, scale), mpp


def _spread_squares(length: float, side: float) -> list[float]:
    """Starts of the fewest squares that cover a length, overlapping evenly."""
    count = math.ceil(length / side - _SPARE)
    starts = np.linspace(0, length - side, count) if count > 1 else [(length - side) / 2]
    return [float(math.floor(start)) for start in starts]
