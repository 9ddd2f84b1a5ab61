"""`fewpatch.load`."""

import numpy.typing as npt

from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import Data, attach_labels, open_data
from fewpatch.patches.options import DataOptions, SlideOptions, Tiles
from fewpatch.patches.patchset import PatchSet
from fewpatch.storage.files import PathLike


def load(
    data: Data,
    *,
    labels: npt.ArrayLike | None = None,
    features: PathLike | None = None,
    mpp: float | None = None,
    size_px: int | None = None,
    at_mpp: float | None = None,
    tiles: Tiles = "labelled",
    skip_bad: bool = False,
    whole: bool = False,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    quiet: bool = False,
) -> PatchSet:
    """Open DATA as patches, as every command does. Commands call `size_px` `patch_size`.

    Args:
        data: A folder, an image, a label table, a PCam split or a slide; or a PatchSet, to fit it anew.
            Or images in memory: PIL images, or arrays or tensors of RGB, as integers in 0..255 or floats in 0..1.
            Or a data frame with a label table's columns, in which images may stand in place of paths.
        labels: A class for each image, where `data` is images in memory or a list of image files.
        features: A folder of TRIDENT, CLAM or STAMP files. The tiles are then theirs, and so are the features.
        mpp: The µm/px of files that state none.
        size_px: The side of a patch, in pixels at `at_mpp`. None keeps the commonest, or takes 160 on slides.
        at_mpp: The µm/px to work at. None keeps the commonest, or takes 0.5 on slides.
        tiles: On slides, the "labelled" tiles only, or "all" the tissue too, or the "tissue" with no annotations.
        skip_bad: Leave out inputs that cannot be used, and count them in `failed`, instead of raising.
        whole: For pre-training: keep images whole, and take `size_px` as their least side.
        patients: A table of `slide` and `patient`. By default, the one that lies with the data.
        slide_options: How slides become patches.
        quiet: Keep problems in the result without logging them.

    Returns:
        The patches. Their `mpp` is None if no file's resolution is known.

    Raises:
        InputError: The data cannot be read, or gives no patch.

    Example:
        >>> patches = fewpatch.load("slide.svs", size_px=160, at_mpp=0.5, tiles="all")
        >>> pixels = patches.read([0, 1])
    """
    field_of_view = FieldOfView(size_px, at_mpp, whole)
    options = DataOptions(mpp, field_of_view, patients, slide_options, 0, tiles, skip_bad, quiet, features=features)
    return open_data(attach_labels(data, labels), options)
