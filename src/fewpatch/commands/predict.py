"""`fewpatch predict`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from fewpatch.console import counted, listed, log
from fewpatch.errors import InputError
from fewpatch.evaluation.methods import describe_model
from fewpatch.evaluation.slide_calls import Calls, call_slides
from fewpatch.executors import Executor
from fewpatch.inference.classify import classify
from fewpatch.inference.devices import pick_device
from fewpatch.inference.model_data import open_for_model
from fewpatch.inference.runtime import Precision
from fewpatch.maps import scan_files
from fewpatch.maps.batch import scan_batch
from fewpatch.maps.cohort import list_cohort
from fewpatch.maps.heatmap import prediction_columns
from fewpatch.maps.scan import Scanner, settle_scan
from fewpatch.model.leakage_record import IDS_UNCHECKED
from fewpatch.model.model import Model, load_model
from fewpatch.model.stored_features import check_has_features
from fewpatch.patches.loading import Data, data_path, has_features
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.problems import Problems
from fewpatch.reports.citations import cite
from fewpatch.reports.fonts import choose_font
from fewpatch.reports.result import Result
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.storage.files import PathLike, write_csv
from fewpatch.storage.outputs import output_folder, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_NAMED_FAILURES = 20
_CALL_TABLES = {"slide": scan_files.COHORT_TABLE, "patient": scan_files.PATIENT_TABLE}


@dataclass(frozen=True, eq=False)
class Predicted(Result):
    """`table` is what the file `path` holds: patches.csv, or slides.csv. `failures` tells of the `failed` inputs.

    `methods` is a paragraph for a paper. `slides` has the calls on the slides of loose patches, if the model makes any.
    """

    path: Path
    table: pd.DataFrame
    failed: int
    failures: tuple[str, ...] = ()
    report: Path | None = None
    scanned: int = 0
    skipped: int = 0
    methods: str = field(default="", repr=False)
    colours: tuple[Colour, ...] = field(default=(), repr=False)
    slides: pd.DataFrame | None = None

    def summary(self) -> str:
        lines = list(self._describe_slides() if self.report else self._describe_patches())
        if self.failed:
            lines.append(f"Failed: {counted(self.failed, 'slide' if self.report else 'input')}.")
            lines += [f"  {message}" for message in self.failures[:MAX_NAMED_FAILURES]]
            if len(self.failures) > MAX_NAMED_FAILURES:
                lines.append(f"  and {len(self.failures) - MAX_NAMED_FAILURES:,} more.")
        return "\n".join(lines)

    def _describe_patches(self) -> Iterator[str]:
        counts = (f"{label} {count:,}" for label, count in self.table["label"].value_counts().items() if count)
        yield f"Wrote {self.path}: {counted(len(self.table), 'patch')} ({listed(counts, 10)})."
        if self.slides is not None:
            yield f"{_count_calls(self.slides)} Wrote {self.path.with_name(scan_files.COHORT_TABLE)}."
        if self.table["unfamiliar"].any():
            unfamiliar = self.table["unfamiliar"].sum()
            yield f"Unlike the training patches, so not to be trusted: {unfamiliar:,}. See the column `unfamiliar`."

    def _describe_slides(self) -> Iterator[str]:
        done = self.table[self.table["status"] == "done"]
        unlike, seen, damaged = (
            done.query("unlike_training == 1"),
            done.query("trained_on != ''"),
            done.query("unreadable_tiles > 0"),
        )
        earlier = f", and kept {self.skipped:,} finished before" if self.skipped else ""
        yield f"Scanned {counted(self.scanned, 'slide')}{earlier}. Wrote {self.path} and {self.report}."
        if "label" in done:
            yield _count_calls(done)
        if len(unlike):
            shares = (f"{row.slide} ({row.unfamiliar_share:.0%} of tissue)" for row in unlike.itertuples())
            yield f"Unlike the training tissue, so look before trusting them: {listed(shares)}."
        if len(seen):
            yield f"The model trained on these slides or their patients, so they flatter it: {listed(seen['slide'])}."
        if len(damaged):
            counts = (f"{row.unreadable_tiles:,} of {row.slide}" for row in damaged.itertuples())
            yield f"Unreadable tiles were left out: {listed(counts)}."

    def plot(self) -> "Figure":
        """Each slide's probabilities or, if the model calls no slides, its shares; for patches, each class's count."""
        from fewpatch.reports import plots

        if self.slides is not None:
            return plots.plot_shares(self.slides, "prob_", "Probability")
        if not self.report:
            return plots.plot_counts(self.table["label"].value_counts(sort=False), "Patches")
        if "label" in self.table:
            return plots.plot_shares(self.table, "prob_", "Probability", self.colours)
        return plots.plot_shares(self.table, "share_", "Share of tissue", self.colours)


def _count_calls(slides: pd.DataFrame) -> str:
    counts = slides["label"].value_counts().sort_index()
    each = listed(f"{count:,} {label}" for label, count in counts.items())
    return f"Called {counted(counts.sum(), 'slide')}: {each}."


def predict(
    model: PathLike | Model,
    data: Data,
    out: PathLike,
    *,
    features: PathLike | None = None,
    mpp: float | None = None,
    stride: int | None = None,
    within: str | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    device: str = "auto",
    precision: Precision = "auto",
    executor: Executor = Executor(),
    notice: str | None = None,
) -> Predicted:
    """Classify patches, or scan slides and large images into maps and areas. Finished slides are skipped.

    Args:
        model: The file that `train` wrote, or a Model.
        data, features, mpp, patients, slide_options: What to read, and how. See `load`.
        out: The folder to write in.
        stride: The step between tiles, in the model's pixels. By default, its patch size.
        within: Scan and measure only inside the annotated regions of this class.
        device, precision: See `classify`.
        executor: Where the slides are scanned.
        notice: A line to show on every picture and in the report.

    Returns:
        The table of patches or of slides. An input that fails stops no other, so check `failed`.

    Raises:
        InputError: The model, the options or `out` cannot be used, or the only slide cannot.

    Example:
        >>> fewpatch.predict("model.safetensors", "slides", "heatmaps").table[["slide", "area_mm2_tumour"]]
    """
    options = DataOptions(mpp, patients=patients, slides=slide_options, features=features)
    pick_device(device if executor.kind == "local" else "auto")  # a cluster's devices are not this machine's
    model_path = None if isinstance(model, Model) else Path(model).absolute()
    model, problems = load_model(model), Problems(str(data_path(data)), skip_bad=True, quiet=True)
    check_has_features(model.encoder, has_features(data, features))
    cohort, is_all = list_cohort(data, options.at(model.size_px, model.mpp), problems)
    if cohort.empty and within:
        raise InputError(
            f"{problems.name}: --within needs slides with annotations, and these are patches. Leave it out."
        )
    if cohort.empty and stride is not None:
        log.warning("--stride is for slides, so it is not used on these patches.")
    of_patches = None
    if not is_all:
        calls_slides = model.slide_head is not None and cohort.empty
        names = [scan_files.PATCH_TABLE, *(_CALL_TABLES.values() if calls_slides else ())]
        with output_folder(out, scan_files.COMMAND, names) as folder:
            if calls_slides and scan_files.read_scans(folder):
                raise InputError(
                    f"{folder}: its {scan_files.COHORT_TABLE} is that of scanned slides. Choose another -o."
                )
            patches = open_for_model(data, options.for_pool(), model)
            small = patches.take(~patches.table["source"].isin(cohort.get("source", ())))
            of_patches = _classify_patches(model, small, folder, names, device, precision)
        if cohort.empty:
            return of_patches
        log.info(of_patches.summary())
    for problem in problems.found:
        log.warning(problem.message)
    captions = (" ".join(name.split()) for name in model.classes)
    spelt = [name for name in captions if choose_font(name, 20)[0] != name]
    if spelt:
        log.warning(
            f"No font here has the letters of {listed(spelt)}, so pictures spell them as codes. "
            "The report and the other files keep them. Install a font such as Noto Sans CJK."
        )
    if model.leakage.ids_missing:
        log.warning(IDS_UNCHECKED)
    scanner = Scanner(model, model_path, settle_scan(model, slide_options, precision, stride, notice, within))
    with output_folder(out, scan_files.COMMAND, scan_files.COHORT_FILES) as folder:
        batch = scan_batch(scanner, data_path(data), cohort, options, folder, executor, device)
    if is_all and len(cohort) == 1 and batch.errors:
        raise next(iter(batch.errors.values()))
    unlisted = [problem for problem in (small.problems if of_patches else problems.found) if problem.failed]
    return Predicted(
        folder / scan_files.COHORT_TABLE,
        batch.table,
        failed=len(batch.errors) + sum(problem.failed for problem in unlisted),
        failures=(*batch.failures, *map(str, unlisted)),
        report=folder / scan_files.REPORT,
        scanned=batch.scanned,
        skipped=batch.skipped,
        methods=batch.methods,
        colours=model.colours,
    )


def _classify_patches(
    model: Model, patches: PatchSet, folder: Path, files: list[str], device: str, precision: Precision
) -> Predicted:
    """Write patches.csv, and the calls on the patches' slides and patients where their tables are among the `files`."""
    predictions = classify(model, patches, device, precision)
    names, valid = patches.table["id"].to_numpy(), predictions.valid
    columns = prediction_columns(model.classes, predictions.probabilities[valid], predictions.unfamiliar[valid])
    table = pd.DataFrame({"path": names[valid], **columns})
    calls: Calls = {}
    if model.slide_head and scan_files.COHORT_TABLE in files:
        calls = call_slides(model.slide_head, model.classes, patches.table[valid], predictions.probabilities[valid])
    with replacing(folder, files) as staging:
        write_csv(staging / scan_files.PATCH_TABLE, table)
        for unit, rows in calls.items():
            write_csv(staging / _CALL_TABLES[unit], rows)
    lost = [f"Left out {name}: its pixels cannot be read." for name in names[~valid]]
    failures = *(problem.message for problem in patches.problems if problem.failed), *lost
    return Predicted(
        folder / scan_files.PATCH_TABLE,
        table,
        patches.failed + len(lost),
        failures,
        methods=cite(describe_model(model)),
        slides=calls.get("slide"),
    )
