"""Comparing a model's maps with the outlines that were drawn on the same slides."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image

from fewpatch.evaluation.segmentation import MapComparison, MapScores, score_maps
from fewpatch.maps.measure import measure_shares
from fewpatch.maps.picture import sample_tokens, tint
from fewpatch.maps.scan_files import ScanSettings
from fewpatch.maps.scan_report import PICTURE_PX, shrink_picture
from fewpatch.maps.segment import lay_tokens, segment_slide
from fewpatch.maps.tissue_map import OFF_TISSUE
from fewpatch.model.model import Model
from fewpatch.patches.patchset import Mask, PatchSet
from fewpatch.slides.readers.pyramid import Colour, UnreadableRegion
from fewpatch.slides.slide import Slide
from fewpatch.slides.tissue import NoTissue
from fewpatch.slides.tokens import TokenGrid

MAX_PICTURED_PAIRS = 24


def compare_with_outlines(
    model: Model, patches: PatchSet, settings: ScanSettings, device: torch.device
) -> tuple[MapScores | None, list[tuple[str, str, str]]]:
    """The scores, if any slide has outlines; and for the slides with the lowest Dice, the name and two pictures."""
    ids = patches.table.drop_duplicates("slide_key").set_index("slide_key")
    outlined = {one.slide.key: one for one in patches.drawn if any(shape.geometry.area for shape in one.shapes)}
    if outlined:  # false lesions on the slides that have none count too
        outlined |= {one.slide.key: one for one in patches.drawn if one.unannotated}
    slides, pictures = [], []
    for key in ids.index.intersection(list(outlined)):
        labels = outlined[key]
        with labels.slide as slide:
            grid = lay_tokens(slide, model)
            truth = labels.cover(grid, model.classes, marks=False)
            wanted = np.asarray(truth.any(0))
            try:
                tissue_map = segment_slide(model, slide, settings, device, wanted).map
            except NoTissue:  # a class may be glass
                continue
            mapped = [tissue_map.calls == number for number in range(len(model.classes))]
            overlap = np.array([[grid.measure_mm2(shares * called) for called in mapped] for shares in truth])
            shares = measure_shares(
                overlap.sum(0), tissue_map.levels[:-1], tissue_map.calls != OFF_TISSUE, settings.tile_mm2
            )
            slides.append(MapComparison(ids["slide"][key], ids["patient"][key], overlap, shares))
            calls = np.where(tissue_map.calls == OFF_TISSUE, OFF_TISSUE, truth.argmax(0)), tissue_map.calls
            pictures.append((slides[-1].slide, *_draw_pair(slide, grid, wanted, calls, model.colours)))
    if not slides:
        return None, []
    scores = score_maps(slides, model.classes)
    worst = np.argsort([slide["dice"] for slide in scores.per_slide], kind="stable")[:MAX_PICTURED_PAIRS]
    return scores, [pictures[number] for number in worst]


def _draw_pair(
    slide: Slide, grid: TokenGrid, wanted: Mask, calls: Sequence[npt.NDArray[np.integer]], colours: Sequence[Colour]
) -> tuple[str, str]:
    """The outlined part of a slide under the outlines, and under the map."""
    rows, columns = np.flatnonzero(wanted.any(1)), np.flatnonzero(wanted.any(0))
    left, top, right, bottom = grid.to_level0(
        np.array([[columns[0], rows[0]], [columns[-1] + 1, rows[-1] + 1]])
    ).ravel()
    box = int(left), int(top), int(right - left), int(bottom - top)
    width, height = (max(side * PICTURE_PX // max(box[2:]), 1) for side in box[2:])
    background = Image.new("RGB", (width, height), slide.background)
    with suppress(UnreadableRegion):
        background = Image.fromarray(slide.read(*box, width, height))
    outlined, mapped = (
        tint(background, sample_tokens(grid, one, box, (width, height), OFF_TISSUE), colours) for one in calls
    )
    return shrink_picture(outlined), shrink_picture(mapped)
