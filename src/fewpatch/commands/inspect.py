"""`fewpatch inspect`: what the other commands would find in DATA. It needs no torch."""

from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from PIL import ImageOps
from rich.cells import cell_len

from fewpatch.console import counted, listed, progress
from fewpatch.errors import InputError
from fewpatch.patches.bags import find_bags
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import Data, data_path, list_data, open_data
from fewpatch.patches.options import DataOptions, LabelsOf, SlideOptions
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.previews import draw_preview
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.annotation_files import match_annotations
from fewpatch.patches.sources.pcam import find_pcam
from fewpatch.patches.sources.slides import open_listed_slide
from fewpatch.reports import contact_sheet, picture, write_report
from fewpatch.reports.result import Result
from fewpatch.slides.readers.images import read_header
from fewpatch.slides.readers.pyramid import Pixels
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import PathLike, atomic, fit_name, write_json
from fewpatch.storage.outputs import output_folder, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
CONTACT_SHEET, MASKS, REPORT, FACTS = FILES = "contact-sheet.png", "masks", "report.html", "inspect.json"
EXAMPLES = 8  # of each class, and at least _LEAST_EXAMPLES in all
CLASSES_SHOWN = 40
SLIDES_SHOWN = 120  # in the report; every slide has its file in masks/
PROBLEMS_SHOWN = 10

_LEAST_EXAMPLES = 32
_NO_LABEL = "(no label)"
_SHOWN_PX = 640


@dataclass(frozen=True)
class ClassCount:
    """`name` is "" for the patches that have no label. `slides` and `patients` are 0 where unknown."""

    name: str
    patches: int
    slides: int
    patients: int


@dataclass(frozen=True)
class SlideFile:
    """A slide that could be opened. `mask` is its preview's path in the output folder, if one was drawn."""

    name: str
    width: int
    height: int
    mpp: float
    mpp_source: str
    patches: int
    labelled: int
    tissue_mm2: float | None = None
    mask: str | None = None


@dataclass(frozen=True)
class Inspected(Result):
    """`size_px` and `mpp` are those of the patches. `resolutions` counts files by their own µm/px and its source."""

    name: str
    patches: int
    size_px: int
    mpp: float | None
    resolutions: dict[str, int]
    classes: tuple[ClassCount, ...]
    slides: int
    patients: int
    slide_files: tuple[SlideFile, ...]
    problems: tuple[str, ...]
    failed: int
    folder: Path | None
    labels_of: LabelsOf = "patch"

    def summary(self) -> str:
        scale = f"{self.mpp:g} µm/px" if self.mpp else "an unknown µm/px (give --mpp)"
        lines = [f"{self.name}: {counted(self.patches, 'patch')} of {self.size_px} px at {scale}."]
        if self.resolutions:
            sources = (f"{source} in {counted(count, 'file')}" for source, count in self.resolutions.items())
            lines.append(f"Resolution: {listed(sources)}.")
        lines.append(f"Slides: {self.slides or 'unknown'}. Patients: {self.patients or 'unknown'}.")
        if self.labels_of != "patch":
            lines.append(f"Labels describe whole {self.labels_of}s, whose tiles may be of any class.")
        names = [one.name or _NO_LABEL for one in self.classes[:CLASSES_SHOWN]]
        width = max(map(cell_len, names))
        for name, one in zip(names, self.classes, strict=False):
            spread = f" on {counted(one.slides, 'slide')}" if one.slides else ""
            lines.append(f"  {name}{' ' * (width - cell_len(name))} {one.patches:>9,}{spread}")
        if len(self.classes) > len(names):
            lines.append(f"  and {len(self.classes) - len(names):,} more")
        left_out = f", with {counted(self.failed, 'input')} left out" if self.failed else ""
        lines.append(f"{counted(len(self.problems), 'problem')}{left_out}:" if self.problems else "No problems.")
        lines += [f"  {problem}" for problem in self.problems[:PROBLEMS_SHOWN]]
        if len(self.problems) > PROBLEMS_SHOWN:
            lines.append(f"  and {len(self.problems) - PROBLEMS_SHOWN:,} more, all in the report")
        lines.append(f"Open {self.folder / REPORT}" if self.folder else "Give -o DIR for a report with pictures.")
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """The count of each class's patches."""
        from fewpatch.reports import plots

        return plots.plot_counts(pd.Series({one.name or _NO_LABEL: one.patches for one in self.classes}), "Patches")


def inspect(
    data: Data,
    out: PathLike | None = None,
    *,
    labels_of: LabelsOf | None = None,
    mpp: float | None = None,
    patch_size: int | None = None,
    at_mpp: float | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
) -> Inspected:
    """Read DATA as other commands do, and say what it holds. Bad files are listed instead of stopping it.

    Args:
        data, mpp, patch_size, at_mpp, patients, slide_options: What to read, and how. See `load`.
        labels_of: See `train`. The tiles of a labelled slide or patient are counted under its label.
        out: A folder for a report, with pictures of the patches and of each slide's tissue and annotations.

    Returns:
        Counts of patches, classes, slides and patients, and each problem.

    Raises:
        InputError: No patch can be used.

    Example:
        >>> fewpatch.inspect("slides", "looked-at").problems
    """
    options = DataOptions(
        mpp, FieldOfView(patch_size, at_mpp), patients, slide_options, quiet=True, labels_of=labels_of
    )
    with nullcontext() if out is None else output_folder(out, "inspect", FILES) as folder:
        patches = open_data(data, options.for_pool())
        bags = find_bags(patches.table)
        if bags:
            patches = patches.relabel(patches.table["label"].mask(patches.table["label"] == "", bags.labels).to_numpy())
        slides, resolutions = _survey_files(data, mpp)
        found = replace(_count_contents(patches, slides, resolutions, folder), labels_of=bags.unit if bags else "patch")
        if folder is None:
            return found
        with replacing(folder, FILES) as staging:
            return _write_report(found, patches, slides, slide_options, staging)


def _survey_files(data: Data, mpp: float | None) -> tuple[list[Slide], Counter[str]]:
    """The slides that open, and every readable file's own resolution. `load` has already named the others."""
    slides, resolutions = [], Counter[str]()
    path = data_path(data)
    files = list_data(data, DataOptions(), Problems(str(path), skip_bad=True, quiet=True))
    if files is None:
        is_pcam = not isinstance(data, PatchSet) and find_pcam(path)
        return [], Counter({"PCam's published figure": 1} if is_pcam else {})
    for file in files.drop_duplicates("source").itertuples():
        given = (mpp, "--mpp") if np.isnan(file.mpp) else (file.mpp, "the table")
        own: float | None
        with suppress(InputError):
            if file.is_slide:
                slide = open_listed_slide(file.source, file.mpp, mpp)
                slide.mpp_source = slide.mpp_source if slide.states_mpp else given[1]
                slides.append(slide)
                own, source = slide.mpp, slide.mpp_source
            else:
                stated = read_header(Path(file.source)).mpp if np.isnan(file.mpp) else None
                own, source = (stated, "the image's header") if stated else given
            resolutions[f"{own:.4g} µm/px from {source}" if own else "not stated"] += 1
    return slides, resolutions


def _count_contents(
    patches: PatchSet, slides: list[Slide], resolutions: Counter[str], folder: Path | None
) -> Inspected:
    table, problems = patches.table, [problem.message for problem in patches.problems]

    def distinct(rows: pd.DataFrame) -> tuple[int, int]:
        return len(set(rows["slide"].unique()) - {""}), len(set(rows["patient"].unique()) - {""})

    copies = table["id"][table["key"].duplicated()]
    if len(copies):
        problems.append(
            f"{patches.name}: the same pixels occur again in {counted(len(copies), 'patch')}: {listed(copies)}."
        )
    classes = [ClassCount(label, len(rows), *distinct(rows)) for label, rows in table.groupby("label")]
    cut, labelled = table["source"].value_counts(), table["source"][table["label"] != ""].value_counts()
    slide_files = [
        SlideFile(
            *(slide.path.name, slide.width, slide.height, slide.mpp, slide.mpp_source),
            patches=int(cut.get(str(slide.path), 0)),
            labelled=int(labelled.get(str(slide.path), 0)),
        )
        for slide in slides
    ]
    slide_count, patient_count = distinct(table)
    return Inspected(
        name=patches.name,
        patches=len(patches),
        size_px=patches.size_px,
        mpp=patches.mpp,
        resolutions=dict(resolutions.most_common()),
        classes=tuple(sorted(classes, key=lambda one: not one.name)),
        slides=slide_count,
        patients=patient_count,
        slide_files=tuple(slide_files),
        problems=tuple(problems),
        failed=patches.failed,
        folder=folder,
    )


def _write_report(
    found: Inspected, patches: PatchSet, slides: list[Slide], options: SlideOptions, out: Path
) -> Inspected:
    """Write the pictures and the report. The result has the slides' masks, and any problem met in drawing them."""
    problems = Problems(found.name, skip_bad=True, quiet=True)
    annotation_files = match_annotations(data_path(patches), [slide.path for slide in slides])
    colours = patches.colours
    files, plates = list(found.slide_files), list[dict[str, object]]()
    with progress("Drawing slides", len(slides)) as advance:
        for index, slide in enumerate(slides):
            try:
                with slide:
                    drawn = draw_preview(slide, annotation_files.find(slide.path), options, colours)
            except InputError as error:
                if files[index].patches:  # otherwise `load` has said so
                    problems.add(str(error), failed=1)
            else:
                mask = f"{MASKS}/" + fit_name(f"{index + 1:03}-{slide.name}", ".png")  # slides may share a name
                with atomic(out / mask) as partial:
                    drawn.image.save(partial)
                files[index] = replace(files[index], tissue_mm2=drawn.tissue_mm2, mask=mask)
                if len(plates) < SLIDES_SHOWN:
                    small = picture(ImageOps.contain(drawn.image, (_SHOWN_PX, _SHOWN_PX)))
                    plates.append({"slide": files[index], "picture": small, "legend": drawn.legend})
            advance(1)
    examples = _draw_examples(patches, found.classes[:CLASSES_SHOWN], problems)
    flat = [(number, *example) for number, row in enumerate(examples, 1) for example in row]
    captions = [f"{k}. {found.classes[k - 1].name or _NO_LABEL}\n{name.rpartition('/')[2]}" for k, name, _ in flat]
    with atomic(out / CONTACT_SHEET) as partial:
        contact_sheet([pixels for *_, pixels in flat], captions, EXAMPLES).save(partial)
    all_problems, failed = (*found.problems, *map(str, problems.found)), found.failed + len(problems.found)
    found = replace(found, slide_files=tuple(files), problems=all_problems, failed=failed)
    facts = {key: value for key, value in asdict(found).items() if key != "folder"}
    write_report(
        out / REPORT,
        "inspect.html",
        **facts,
        data_name=Path(found.name).absolute().name,
        plates=plates,
        examples=[[(name, picture(pixels)) for name, pixels in row] for row in examples],
    )
    write_json(out / FACTS, {"format": "fewpatch inspection", "version": FORMAT_VERSION, **facts})
    return found


def _draw_examples(
    patches: PatchSet, classes: tuple[ClassCount, ...], problems: Problems
) -> list[list[tuple[str, Pixels]]]:
    """For each class, the ids and pixels of a few patches drawn at random."""
    count, rng = EXAMPLES * max(_LEAST_EXAMPLES // EXAMPLES // len(classes), 1), np.random.default_rng(0)
    members, examples = patches.table.groupby("label").indices, list[list[tuple[str, Pixels]]]()
    for one in classes:
        examples.append([])
        for row in np.sort(rng.choice(members[one.name], min(count, one.patches), replace=False)):
            with problems.one_input():
                examples[-1].append((patches.table["id"].iloc[row], patches.read([row])[0]))
    return examples
