"""Scanning a batch of slides into a folder that earlier batches may share. No failure costs a finished scan."""

import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fewpatch.console import listed, log, progress
from fewpatch.executors import Executor, spread
from fewpatch.executors.attempts import describe_error
from fewpatch.maps import scan_files
from fewpatch.maps.cohort import COHORT_RECORD, CohortRecord, assign_folders, find_training_ties
from fewpatch.maps.scan import Scanner, ScanTask
from fewpatch.maps.scan_files import Scan, ScannedSlide, ScanSettings
from fewpatch.maps.scan_report import cohort_table, patient_table, region_table, write_scan_report
from fewpatch.maps.selection import Selection, read_selection
from fewpatch.patches.options import DataOptions
from fewpatch.patches.sources.annotation_files import match_annotations
from fewpatch.patches.sources.slides import open_listed_slide
from fewpatch.patches.tables.writing import relate_path
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import write_csv, write_json
from fewpatch.storage.outputs import claim_names, remember_content, replacing


@dataclass(frozen=True, eq=False)
class BatchResult:
    """`errors` are by slide folder. `scanned` and `skipped` count the slides that were, and had been, finished."""

    table: pd.DataFrame
    errors: dict[str, Exception]
    failures: list[str]
    scanned: int
    skipped: int
    methods: str


def scan_batch(
    scanner: Scanner, data: Path, cohort: pd.DataFrame, options: DataOptions, out: Path, executor: Executor, device: str
) -> BatchResult:
    """Scan the slides of `list_cohort` that the locked folder `out` lacks, and write its table and report."""
    assert scanner.model
    record, settings = CohortRecord.read(out), scanner.settings
    paths, opened = [Path(source) for source in cohort["source"]], _open_slides(data, cohort, options, settings.within)
    keys = [None if isinstance(one, Exception) else one[0].key for one in opened]
    names = assign_folders(out, paths, keys, record)
    claim_names(out, scan_files.COMMAND, [*names, COHORT_RECORD])
    record.sources.update({name: relate_path(path, out) for name, path in zip(names, paths, strict=True)})
    for name in names:
        if not (out / name / scan_files.RECORD).exists():
            record.errors.setdefault(name, f"{name}: its scan was stopped. Run `fewpatch predict` on it again.")
    if scanner.model.path:
        record.models[settings.model] = relate_path(scanner.model.path, out)
    record.write(out)
    (out / settings.digests_file).unlink(missing_ok=True)
    stored = [None if isinstance(one, Exception) else one[0].stored for one in opened]
    features = [tiles.file.key if tiles else "" for tiles in stored]
    known = [key or "" for key in keys], cohort["slide"], cohort["patient"], features
    ties = find_training_ties(scanner.model.leakage, *known)
    tasks, errors = [], {}
    for one, name, row, tie, file in zip(opened, names, cohort.itertuples(), ties, features, strict=True):
        if isinstance(one, Exception):
            errors[name] = one
        else:
            slide, selection = one
            identity = ScannedSlide(
                file=slide.path.name, id=row.slide, key=slide.key, patient=row.patient, trained_on=tie, features=file
            )
            tasks.append(ScanTask(slide, identity, out.absolute() / name, selection, scanner.model.colours))
    todo = [task for task in tasks if not _keep_finished(task, settings, scanner.model.leakage.ids_missing)]
    errors |= _scan_all(scanner, todo, executor, device, out)
    for name, path in zip(names, paths, strict=True):
        record.errors.pop(name, None)
        if name in errors:
            record.errors[name] = _describe_failure(path, errors[name])
    record.write(out)
    scans = _read_current(out, settings)
    table = cohort_table(settings.classes, scans, record.errors)
    with replacing(out, scan_files.COHORT_FILES) as staging:
        write_csv(staging / scan_files.COHORT_TABLE, table)
        for name, tabulate in (scan_files.PATIENT_TABLE, patient_table), (scan_files.REGION_TABLE, region_table):
            rows = tabulate(settings.classes, {name: scan for name, scan in scans.items() if name not in record.errors})
            if len(rows):
                write_csv(staging / name, rows)
        methods = write_scan_report(staging / scan_files.REPORT, out, settings, scans, record.errors)
    scanned = sum(task.folder.name not in errors for task in todo)
    failures = [record.errors[name] for name in errors]
    return BatchResult(table, errors, failures, scanned, len(tasks) - len(todo), methods)


def _open_slides(
    data: Path, cohort: pd.DataFrame, options: DataOptions, within: str | None
) -> list[tuple[Slide, Selection] | Exception]:
    """Open every slide and its annotations first, so that a bad one is named before the long work."""
    opened: list[tuple[Slide, Selection] | Exception] = []
    files = match_annotations(data, [Path(source) for source in cohort["source"]])
    with progress("Opening slides", len(cohort)) as advance:
        for row in cohort.itertuples():
            try:
                slide = open_listed_slide(row.source, row.mpp, options.fallback_mpp, row.features)
                if slide.stored:
                    slide.stored.require_resolution("to measure areas")
                opened.append((slide, read_selection(slide, files, within, options.slides.annotation_offset)))
            except Exception as error:  # whatever one file does to a decoder, the others still run
                opened.append(error)
                if len(cohort) > 1:
                    log.warning(_describe_failure(Path(row.source), error))
            advance(1)
    return opened


def _keep_finished(task: ScanTask, settings: ScanSettings, ids_missing: bool) -> bool:
    """Whether the slide's scan is finished. Its record then takes today's patient, which needs no new scan."""
    scan, path, identity = task.find_finished(settings), task.folder / scan_files.RECORD, task.identity
    if scan and ids_missing:  # a tie that was found with the model's ids still holds without them
        identity = identity.model_copy(update={"trained_on": identity.trained_on or scan.slide.trained_on})
    if scan and scan.slide != identity:
        write_json(path, scan.model_copy(update={"slide": identity}).model_dump(mode="json"))
        remember_content(path)
    return scan is not None


def _scan_all(
    scanner: Scanner, tasks: list[ScanTask], executor: Executor, device: str, out: Path
) -> dict[str, Exception]:
    errors = {}
    # Only the outermost bar is drawn, and for one slide the bar of its tiles says more.
    bar = progress("Scanning slides", len(tasks), bar=len(tasks) > 1)
    with bar as advance, closing(spread(scanner, tasks, executor, device, out)) as results:
        for task, result in results:
            if isinstance(result, Exception):
                errors[task.folder.name] = result
                if not any(task.folder.glob("[!.]*")):
                    shutil.rmtree(task.folder, ignore_errors=True)
                if len(tasks) > 1:
                    log.warning(_describe_failure(task.slide.path, result))
            advance(1)
    return errors


def _describe_failure(path: Path, error: Exception) -> str:
    message = describe_error(error)
    return message if path.name in message else f"{path}: {message}"


def _read_current(out: Path, settings: ScanSettings) -> dict[str, Scan]:
    """The folder's scans with these settings, with those of earlier batches."""
    scans = scan_files.read_scans(out)
    current = {name: scan for name, scan in scans.items() if scan.method == settings and scan.map}
    other = [name for name in scans if name not in current]  # version 1 has no map, and measured areas otherwise
    if other:
        log.warning(
            f"{out}: {listed(other)} came from another model or other settings, or from fewpatch 0.1.0, and "
            f"{scan_files.COHORT_TABLE} leaves out their figures. Scan those slides again, or delete their folders."
        )
    return current
