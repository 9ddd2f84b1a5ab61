"""Image files as patches."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed, progress
from fewpatch.errors import InputError
from fewpatch.patches.field_of_view import MPP_TOLERANCE, Cuts, FieldOfView, cut_square, plan_cuts
from fewpatch.patches.patchset import PatchSet, Read, Rows
from fewpatch.patches.problems import Problems
from fewpatch.patches.readers import decode_all, list_cut_rows, run_batches
from fewpatch.slides.readers.images import read_header, read_image


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """Reads from image files, decoding each file once for all the patches asked of it."""

    sources: list[str]
    sizes: Rows  # each file's height and width
    cuts: Cuts

    def __call__(self, rows: Rows) -> Read:
        out = np.empty((len(rows), self.cuts.size_px, self.cuts.size_px, 3), np.uint8)

        def fill(places: Rows) -> None:
            out[places] = self.read_one_file(rows[places]).pixels

        order = np.argsort(self.cuts.images[rows], kind="stable")
        run_batches(fill, [order[run] for run in _find_runs(self.cuts.images[rows[order]])], self.cuts.size_px)
        return Read.whole(out)

    def read_one_file(self, rows: Rows) -> Read:
        image = self.cuts.images[rows[0]]
        pixels = read_image(Path(self.sources[image]))
        if list(pixels.shape[:2]) != self.sizes[image].tolist():
            raise InputError(f"{self.sources[image]}: this file changed while it was in use. Run the command again.")
        return Read.whole(np.stack([cut_square(pixels, self.cuts.boxes[row], self.cuts.size_px) for row in rows]))


def image_patches(files: pd.DataFrame, mpp: float | None, field: FieldOfView, problems: Problems) -> PatchSet:
    """Patches from rows of `list_files`. A file's µm/px is its row's, else the one it states, else `mpp`."""
    headers, errors = {}, []
    with progress("Opening images", len(files)) as advance:
        for place, source in enumerate(files["source"]):
            try:
                headers[place] = read_header(Path(source))
            except InputError as error:
                errors.append(str(error))
            advance(1)
    problems.reject_unreadable(errors)
    if not headers:
        raise problems.nothing_left()
    files = files.iloc[list(headers)].reset_index(drop=True)
    facts = pd.DataFrame([vars(header) for header in headers.values()]).astype({"mpp": float})
    grey = files["id"][facts["grey"]]
    if len(grey):
        problems.warn(f"no colour in {counted(len(grey), 'image')}, read as three equal channels: {listed(grey, 3)}.")
    stated = files["mpp"].fillna(facts["mpp"])
    other = stated[(stated / (mpp or np.nan) - 1).abs() > MPP_TOLERANCE]
    if len(other):
        problems.warn(
            f"--mpp {mpp:g} is only for files that state no resolution; {counted(len(other), 'image')} kept "
            f"{listed((f'{value:g}' for value in other.unique()), 3)} µm/px. A table's mpp column overrides a file."
        )
    cuts = plan_cuts(facts.assign(id=files["id"], mpp=stated.fillna(mpp or np.nan)), field, problems)
    reader = ImageFiles(files["source"].tolist(), facts[["height", "width"]].to_numpy(), cuts)
    table = list_cut_rows(files, cuts).assign(region="", x=-1, y=-1, extent=-1, slide_key="")
    patches = decode_all(table, cuts, reader, reader.read_one_file, _find_runs(cuts.images), problems)
    given = files["mpp"].mask(stated.isna(), mpp or np.nan).set_axis(files["source"])
    return replace(patches, given_mpp=given.dropna().to_dict())


def _find_runs(values: Rows) -> list[Rows]:
    """The positions of each run of equal values."""
    return np.split(np.arange(len(values)), np.flatnonzero(np.diff(values)) + 1) if len(values) else []
