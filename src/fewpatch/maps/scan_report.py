"""A cohort's scans as one table and one report."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from fewpatch import __version__
from fewpatch.console import counted
from fewpatch.evaluation.slide_calls import describe_call
from fewpatch.maps import scan_files
from fewpatch.maps.measure import Areas, add_areas
from fewpatch.maps.picture import area_text
from fewpatch.maps.scan_files import Scan, ScanSettings
from fewpatch.patches.identity import fold_name
from fewpatch.reports import picture, write_report
from fewpatch.reports.citations import cite

MAX_PICTURED = 100  # slides, which keeps a report to about 20 MB
PICTURE_PX = 640


def cohort_table(classes: Sequence[str], scans: Mapping[str, Scan], failures: Mapping[str, str]) -> pd.DataFrame:
    """What slides.csv holds. A slide that failed has its `error`, and the figures of any earlier scan."""
    counts = ["unlike_training", "tiles", "unreadable_tiles"]
    rows = [
        {
            "slide": name,
            "status": "failed" if name in failures else "done",
            "file": scan.slide.file,
            "patient": scan.slide.patient,
            **_list_areas(classes, scan.areas),
            "tissue_mm2": scan.tissue_mm2,
            "unfamiliar_share": scan.unfamiliar_share,
            "unlike_training": int(scan.unlike_training),
            "trained_on": scan.slide.trained_on,
            "tiles": scan.tiles,
            "unreadable_tiles": scan.unreadable_tiles,
            "mpp": scan.grid.mpp,
            "error": failures.get(name, ""),
            **_call_together([scan]),
        }
        for name, scan in scans.items()
    ]
    failed = {"status": "failed", "trained_on": "", "patient": "", "file": ""}
    rows += [{"slide": name, **failed, "error": message} for name, message in failures.items() if name not in scans]
    areas = [*(f"area_mm2_{name}" for name in classes), "unfamiliar_mm2"]
    shares = [f"share_{name}" for name in classes]
    columns = ["slide", "status", "tissue_mm2", *areas, "unfamiliar_share", *counts, "trained_on"]
    calls = ["label", *(f"prob_{name}" for name in classes)] if any(scan.evidence for scan in scans.values()) else []
    table = pd.DataFrame(rows, columns=[*columns, "patient", "file", "mpp", "error", *shares, *calls]).round(6)
    return table.astype(dict.fromkeys(counts, "Int64")).sort_values("slide", ignore_index=True)


def patient_table(classes: Sequence[str], scans: Mapping[str, Scan]) -> pd.DataFrame:
    """What by-patient.csv holds: each known patient's slides, added up. A copy of a slide counts once."""
    patients: dict[str, dict[str, Scan]] = defaultdict(dict)
    for scan in scans.values():
        if scan.slide.patient:
            patients[fold_name(scan.slide.patient)][scan.slide.key] = scan
    rows = []
    for _, by_content in sorted(patients.items()):
        own = list(by_content.values())
        areas = _list_areas(classes, add_areas([scan.areas for scan in own]))
        rows.append({"patient": own[0].slide.patient, "slides": len(own), **areas, **_call_together(own)})
    return pd.DataFrame(rows).round(6)


def region_table(classes: Sequence[str], scans: Mapping[str, Scan]) -> pd.DataFrame:
    """What by-region.csv holds: a row for each of the user's regions."""
    rows = [
        {"slide": name, "region": one.region, "name": one.name, "patient": scan.slide.patient}
        | _list_areas(classes, one.areas)
        for name, scan in scans.items()
        for one in scan.regions
    ]
    return pd.DataFrame(rows).round(6)


def _call_together(scans: Sequence[Scan]) -> dict[str, Any]:
    """`label` and `prob_<class>` of one slide, or of one patient's slides, if the model calls slides."""
    method, pooled = scans[0].method, [scan for scan in scans if scan.evidence]
    if not (method.slide_head and pooled):
        return {}
    evidence = method.slide_head.pool_slides(np.array([one.evidence for one in pooled]), [one.tiles for one in pooled])
    return describe_call(method.slide_head, method.classes, evidence)


def _describe_methods(method: ScanSettings, scans: Sequence[Scan]) -> str:
    if not scans:
        return ""
    tissue = "the whole image" if method.tissue == "everything" else "the detected tissue"
    tissue = "the tissue" if scans[0].slide.features else tissue
    where = f" inside the regions annotated as {method.within}" if method.within else ""
    shares = "" if math.isinf(method.tile_mm2) else " Shares of rare classes were corrected (Saerens et al., 2002)."
    tiles = "the tiles of its feature files" if scans[0].slide.features else f"tiles taken every {method.stride_px} px"
    return cite(
        describe_patch_model(scans),
        f"With fewpatch {__version__}, {tissue} of {counted(len(scans), 'slide')}{where} was mapped in {tiles}, "
        f"and each class's area was measured on the map.{shares}",
    )


def describe_patch_model(scans: Iterable[Scan]) -> str:
    """The methods of the one model that made these scans. Scans of 0.1.0 do not record them."""
    return max(scan.model_methods for scan in scans) or "These scans do not record how their model was trained."


def _list_areas(classes: Sequence[str], areas: Areas) -> dict[str, float]:
    """Where there is no tissue, there are no shares."""
    return {
        "tissue_mm2": areas.tissue_mm2,
        **{f"area_mm2_{name}": area for name, area in zip(classes, areas.class_mm2, strict=True)},
        "unfamiliar_mm2": areas.unfamiliar_mm2,
        **{
            f"share_{name}": share if areas.tissue_mm2 else math.nan
            for name, share in zip(classes, areas.shares, strict=True)
        },
    }


def shrink_picture(image: Image.Image) -> str:
    """The picture at a report's size, as a data: URI."""
    image.thumbnail((PICTURE_PX, PICTURE_PX))
    return picture(image)


def write_scan_report(
    path: Path, out: Path, method: ScanSettings, scans: Mapping[str, Scan], failures: Mapping[str, str]
) -> str:
    """Write the report of the scans in the folder `out`, and return its methods paragraph."""
    pictures, methods = {}, _describe_methods(method, list(scans.values()))
    for name in sorted(scans, key=lambda name: not scans[name].unlike_training)[:MAX_PICTURED]:
        tissue_path, page_path = out / name / scan_files.THUMBNAIL, out / name / scan_files.PICTURE
        with suppress(OSError), Image.open(tissue_path) as tissue, Image.open(page_path) as page:  # unless deleted
            calls = page.crop((0, 0, *tissue.size))
            pictures[name] = shrink_picture(tissue), shrink_picture(calls)
    write_report(
        path,
        "scans.html",
        notice=method.notice,
        method=method,
        scans=scans,
        failures=failures,
        pictures=pictures,
        calls={name: _call_together([scan]) for name, scan in scans.items()},
        methods=methods,
        tissue_mm2=sum(scan.tissue_mm2 for scan in scans.values()),
        unlike_share=scan_files.UNLIKE_TRAINING_SHARE,
        area=area_text,
    )
    return methods
