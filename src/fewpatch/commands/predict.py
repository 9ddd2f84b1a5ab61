"""`fewpatch predict`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed, log, progress
from fewpatch.errors import InputError
from fewpatch.executors import Executor, spread
from fewpatch.inference.classify import classify
from fewpatch.inference.devices import pick_device
from fewpatch.inference.runtime import Precision
from fewpatch.maps import scan_files
from fewpatch.maps.cohort import list_cohort, trained_on
from fewpatch.maps.heatmap import prediction_columns
from fewpatch.maps.scan import Scanner, ScanTask, reason
from fewpatch.maps.scan_files import Scan, ScannedSlide, ScanSettings
from fewpatch.maps.scan_report import cohort_table, write_scan_report
from fewpatch.model.model import Model, load_model
from fewpatch.patches.field_of_view import check_mpp, for_model, slide_mpp
from fewpatch.patches.loading import Data, find_slides, load
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.slide_reader import unreadable_rows
from fewpatch.patches.sources.slides import SlideOptions
from fewpatch.reports.fonts import choose_font
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import PathLike, atomic, output_folder, write_csv, write_json

MAX_NAMED_FAILURES = 20

_OWN_PROCESS = Executor()


@dataclass(frozen=True, eq=False)
class Predicted:
    """`table` is what the file `path` holds: patches.csv, or slides.csv. `failures` tells of the bad inputs."""

    path: Path
    table: pd.DataFrame
    failed: int
    failures: tuple[str, ...] = ()
    report: Path | None = None
    scanned: int = 0
    skipped: int = 0

    def summary(self) -> str:
        lines = list(self._of_slides() if self.report else self._of_patches())
        if self.failed:
            lines.append(f"Failed: {counted(self.failed, 'slide' if self.report else 'input')}.")
            lines += [f"  {message}" for message in self.failures[:MAX_NAMED_FAILURES]]
            if len(self.failures) > MAX_NAMED_FAILURES:
                lines.append(f"  and {len(self.failures) - MAX_NAMED_FAILURES:,} more.")
        return "\n".join(lines)

    def _of_patches(self) -> Iterator[str]:
        counts = (f"{label} {count:,}" for label, count in self.table["label"].value_counts().items() if count)
        yield f"Wrote {self.path}: {counted(len(self.table), 'patch')} ({listed(counts, 10)})."
        if unfamiliar := int(self.table["unfamiliar"].sum()):
            yield f"Unlike the training patches, so not to be trusted: {unfamiliar:,}. See the column `unfamiliar`."

    def _of_slides(self) -> Iterator[str]:
        done = self.table[self.table["status"] == "done"]
        earlier = f", and kept {self.skipped:,} finished before" if self.skipped else ""
        yield f"Scanned {counted(self.scanned, 'slide')}{earlier}. Wrote {self.path} and {self.report}."
        if len(unlike := done[done["unlike_training"] == 1]):
            shares = (f"{row.slide} ({row.unfamiliar_share:.0%} of tiles)" for row in unlike.itertuples())
            yield f"Unlike the training tissue, so look before trusting them: {listed(shares)}."
        if len(seen := done["slide"][done["trained_on"] != ""]):
            yield f"The model trained on these slides or their patients, so they flatter it: {listed(seen)}."
        if len(damaged := done[done["unreadable_tiles"] > 0]):
            counts = (f"{row.unreadable_tiles:,} of {row.slide}" for row in damaged.itertuples())
            yield f"Unreadable tiles were left out: {listed(counts)}."


def predict(
    model: PathLike | Model,
    data: Data,
    out: PathLike,
    *,
    mpp: float | None = None,
    stride: int | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    device: str = "auto",
    precision: Precision = "auto",
    executor: Executor = _OWN_PROCESS,
    notice: str | None = None,
) -> Predicted:
    """Classify patches, or scan slides into heatmaps, and write the results in the folder `out`.

    `mpp` is the resolution of files that state none. `stride` is the step between tiles in the model's pixels, by
    default its patch size. `notice` is a line to show on every picture and in the report.
    """
    check_mpp(mpp)
    pick_device(device if executor.kind == "local" else "auto")  # a cluster's devices are not this machine's
    path = None if isinstance(model, Model) else Path(model).absolute()
    model = load_model(model)
    if isinstance(data, PatchSet) or not (paths := find_slides(data)):
        if stride is not None:
            log.warning("--stride is for slides, so it is not used on these patches.")
        with output_folder(out, scan_files.COMMAND, [scan_files.PATCH_TABLE]) as folder:
            patches = load(
                data,
                mpp=mpp,
                size_px=model.size_px,
                at_mpp=model.mpp,
                tiles="all",
                skip_bad=True,
                patients=patients,
                slide_options=slide_options,
            )
            patches = for_model(patches, model.mpp)
            return _classify_patches(model, patches, folder / scan_files.PATCH_TABLE, device, precision)

    method = _method(model, path, stride, slide_options, precision, notice)
    problems = Problems(str(data), skip_bad=True, quiet=True)
    cohort = list_cohort(Path(data).expanduser(), paths, patients, problems)
    names = [scan_files.COHORT_TABLE, scan_files.REPORT, method.marks_file, *cohort["folder"]]
    with output_folder(out, scan_files.COMMAND, names) as folder:
        for summary in (
            scan_files.COHORT_TABLE,
            scan_files.REPORT,
        ):  # a killed run must not leave these to speak for new scans
            (folder / summary).unlink(missing_ok=True)
        with atomic(folder / method.marks_file) as partial:
            np.save(partial, model.seen.marks)
        jobs, errors = _jobs(model, cohort, mpp, folder.absolute())
        todo = [job for job in jobs if not _kept(job, method)]
        sources = dict(zip(cohort["folder"], map(Path, cohort["source"]), strict=True))
        _warn_of_namesakes(todo, folder)
        outdated = [name for name in errors if not _still_holds(folder / name, sources[name], method)]
        for name in (*outdated, *(job.folder.name for job in todo)):
            scan_files.clear(folder / name)
        scanner = Scanner(model, path, method, slide_options, precision)
        errors |= _scan_all(scanner, todo, executor, device, folder)
        failures = {name: reason(sources[name], error) for name, error in errors.items()}
        scans = {name: scan for name, scan in _current(folder, method).items() if name not in errors}
        table = cohort_table(method.classes, scans, failures)
        write_csv(folder / scan_files.COHORT_TABLE, table)
        write_scan_report(folder, method, scans, failures)
    if len(cohort) == 1 and errors:
        raise next(iter(errors.values()))
    return Predicted(
        folder / scan_files.COHORT_TABLE,
        table,
        failed=len(errors) + problems.failed,
        failures=(*failures.values(), *_left_out(problems.messages)),
        report=folder / scan_files.REPORT,
        scanned=sum(job.folder.name not in errors for job in todo),
        skipped=len(jobs) - len(todo),
    )


def _classify_patches(model: Model, patches: PatchSet, path: Path, device: str, precision: Precision) -> Predicted:
    path.unlink(missing_ok=True)
    predictions = classify(model, patches, device, precision)
    columns = prediction_columns(model.classes, predictions.probabilities, predictions.unfamiliar)
    table = pd.DataFrame({"path": patches.table["id"].to_numpy(), **columns})
    unreadable = unreadable_rows(patches)
    lost = [f"Left out {name}: its pixels cannot be read." for name in table["path"].iloc[unreadable]]
    table = table.drop(index=unreadable)
    write_csv(path, table)
    return Predicted(path, table, patches.failed + len(lost), (*_left_out(patches.problems), *lost))


def _left_out(problems: Sequence[str]) -> list[str]:
    return [message for message in problems if "left out" in message.lower()]


def _method(
    model: Model, path: Path | None, stride: int | None, options: SlideOptions, precision: Precision, notice: str | None
) -> ScanSettings:
    mpp = slide_mpp(model.mpp, path or "The model")
    if stride is not None and not 1 <= stride <= model.size_px:
        raise InputError(f"--stride is {stride}. Give 1 to {model.size_px}, the model's patch size in pixels.")
    if spelt := [name for name in model.classes if choose_font(name, 20)[0] != name]:
        log.warning(
            f"No font here has the letters of {listed(spelt)}, so heatmap.png spells them as codes. "
            "The report and the other files keep them. Install a font such as Noto Sans CJK."
        )
    return ScanSettings(
        model=model.key(),
        classes=model.classes,
        size_px=model.size_px,
        mpp=mpp,
        stride_px=stride or model.size_px,
        tissue=options.tissue,
        precision=precision,
        notice=notice,
    )


def _jobs(
    model: Model, cohort: pd.DataFrame, mpp: float | None, out: Path
) -> tuple[list[ScanTask], dict[str, Exception]]:
    """Open every slide first, so that a bad one is named before the long work."""
    slides, errors = {}, dict[str, Exception]()
    with progress("Opening slides", len(cohort)) as advance:
        for row in cohort.itertuples():
            try:
                with Slide(row.source, mpp if math.isnan(row.mpp) else row.mpp) as slide:
                    slides[row.Index] = slide
            except Exception as error:  # whatever one file does to a decoder, the others still run
                errors[row.folder] = error
                if len(cohort) > 1:
                    log.warning(reason(Path(row.source), error))
            advance(1)
    rows = cohort.loc[list(slides)]
    seen = trained_on(model.seen, [slide.key for slide in slides.values()], list(rows["slide"]), list(rows["patient"]))
    jobs = []
    for slide, row, kind in zip(slides.values(), rows.itertuples(), seen.tolist(), strict=True):
        identity = ScannedSlide(file=slide.path.name, id=row.slide, key=slide.key, patient=row.patient, trained_on=kind)
        jobs.append(ScanTask(slide, identity, out / row.folder))
    return jobs, errors


def _kept(job: ScanTask, method: ScanSettings) -> bool:
    """Whether the slide's scan is finished. Its record then takes today's patient, which needs no new scan."""
    scan = job.done(method)
    if scan and scan.slide != job.identity:
        write_json(
            job.folder / scan_files.RECORD, scan.model_copy(update={"slide": job.identity}).model_dump(mode="json")
        )
    return scan is not None


def _still_holds(folder: Path, source: Path, method: ScanSettings) -> bool:
    """Whether a slide that did not open is still the one scanned here. A forgotten --mpp must not cost its results."""
    if (scan := scan_files.finished(folder)) is None or scan.method != method:
        return False
    try:
        with Slide(source, scan.grid.mpp) as slide:
            return slide.key == scan.slide.key
    except (InputError, OSError):
        return False


def _warn_of_namesakes(jobs: Sequence[ScanTask], out: Path) -> None:
    scans = ((job, scan_files.finished(job.folder)) for job in jobs)
    if names := [job.folder.name for job, scan in scans if scan and scan.slide.key != job.slide.key]:
        log.warning(
            f"{out}: replacing the results of {listed(names)}, which came from other files of the same names. "
            "Give each batch its own -o if its slides share names with another's."
        )


def _scan_all(
    scanner: Scanner, jobs: Sequence[ScanTask], executor: Executor, device: str, out: Path
) -> dict[str, Exception]:
    errors = {}
    # Only the outermost bar is drawn, and for one slide the bar of its tiles says more.
    bar = progress("Scanning slides", len(jobs)) if len(jobs) > 1 else nullcontext(lambda count: None)
    with bar as advance, closing(spread(scanner, jobs, executor, device, out)) as results:
        for job, result in results:
            if isinstance(result, Exception):
                errors[job.folder.name] = result
                scan_files.clear(job.folder)
                if len(jobs) > 1:
                    log.warning(reason(job.slide.path, result))
            advance(1)
    return errors


def _current(out: Path, method: ScanSettings) -> dict[str, Scan]:
    """The folder's finished scans by this method, with those of earlier runs on other slides."""
    scans = scan_files.finished_below(out)
    if stale := [name for name, scan in scans.items() if scan.method != method]:
        log.warning(
            f"{out}: {listed(stale)} came from another model or other settings, and {scan_files.COHORT_TABLE} leaves "
            "them out. Scan those slides again, or delete their folders."
        )
    return {name: scan for name, scan in scans.items() if scan.method == method}
