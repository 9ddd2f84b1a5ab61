"""A cohort's scans as one table and one report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
from PIL import Image

from fewpatch.maps import scan_files
from fewpatch.maps.picture import area_text
from fewpatch.maps.scan_files import Scan, ScanSettings
from fewpatch.reports import picture, write_report
from fewpatch.slides.colours import class_colours

MAX_PICTURED = 100  # slides, which keeps a report to about 20 MB
PICTURE_PX = 640


def cohort_table(classes: Sequence[str], scans: Mapping[str, Scan], failures: Mapping[str, str]) -> pd.DataFrame:
    """What slides.csv holds. A slide that failed has a row with its `error` and no figures."""
    areas = [*(f"area_mm2_{name}" for name in classes), "unfamiliar_mm2"]
    counts = ["unlike_training", "tiles", "unreadable_tiles"]
    rows = [
        {
            "slide": name,
            "status": "done",
            "file": scan.slide.file,
            "patient": scan.slide.patient,
            "tissue_mm2": sum(scan.areas_mm2),
            **dict(zip(areas, scan.areas_mm2, strict=True)),
            "unfamiliar_share": scan.unfamiliar_share,
            "unlike_training": int(scan.unlike_training),
            "trained_on": scan.slide.trained_on,
            "tiles": scan.tiles,
            "unreadable_tiles": scan.unreadable_tiles,
            "mpp": scan.grid.mpp,
            "error": "",
        }
        for name, scan in scans.items()
    ]
    failed = {"status": "failed", "trained_on": "", "patient": "", "file": ""}
    rows += [{"slide": name, **failed, "error": message} for name, message in failures.items()]
    columns = ["slide", "status", "tissue_mm2", *areas, "unfamiliar_share", *counts, "trained_on"]
    table = pd.DataFrame(rows, columns=[*columns, "patient", "file", "mpp", "error"]).round(6)
    return table.astype(dict.fromkeys(counts, "Int64")).sort_values("slide", ignore_index=True)


def small(image: Image.Image) -> str:
    """The picture at a report's size, as a data: URI."""
    image.thumbnail((PICTURE_PX, PICTURE_PX))
    return picture(image)


def write_scan_report(out: Path, method: ScanSettings, scans: Mapping[str, Scan], failures: Mapping[str, str]) -> None:
    pictures = {}
    for name in sorted(scans, key=lambda name: not scans[name].unlike_training)[:MAX_PICTURED]:
        with (
            Image.open(out / name / scan_files.THUMBNAIL) as tissue,
            Image.open(out / name / scan_files.PICTURE) as page,
        ):
            calls = page.crop((0, 0, *tissue.size))
            pictures[name] = small(tissue), small(calls)
    write_report(
        out / scan_files.REPORT,
        "scans.html",
        notice=method.notice,
        method=method,
        scans=scans,
        failures=failures,
        pictures=pictures,
        colours=class_colours(len(method.classes)),
        tissue_mm2=sum(sum(scan.areas_mm2) for scan in scans.values()),
        unlike_share=scan_files.UNLIKE_TRAINING_SHARE,
        area=area_text,
    )
