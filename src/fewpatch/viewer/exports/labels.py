"""Export labels: a label table, outlines for QuPath, and the `train` command that takes them."""

from pathlib import Path

import pandas as pd

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.patches.sources.annotation_files import match_annotations
from fewpatch.patches.sources.pcam import find_pcam
from fewpatch.patches.tables.writing import make_label_table
from fewpatch.storage.files import fit_name, write_csv
from fewpatch.storage.outputs import replacing
from fewpatch.viewer.exports.written import Written, spell_command, writing
from fewpatch.viewer.labels.snapshot import Snapshot
from fewpatch.viewer.labels.training_data import list_labelled_slides, list_labels, write_outlines
from fewpatch.viewer.session import MODEL, QUPATH, TABLE, Session

SLIDE_TABLE = "slides.csv"
_FLAGS = {"patch_size": "--patch-size", "mpp": "--at-mpp"}


def export_labels(session: Session, now: Snapshot) -> Written:
    """Write every label, the data's own included: a table of patches, and for slides a folder of outlines."""
    table, path, folder = list_labels(now), session.project / TABLE, session.project / QUPATH
    if not now.used:
        raise InputError("Nothing is labelled yet. Label some patches first.")
    if find_pcam(Path(now.pool.table["source"].iat[0])):
        raise InputError("A table cannot name patches inside PCam's files. Save the model instead.")
    rows, data, notes = make_label_table(table, path, now.pool), path, []
    with writing, replacing(session.project, [QUPATH, TABLE]) as staging:
        write_csv(staging / TABLE, rows)
        files = _write_slides(session, now, staging / QUPATH)
        overruled = _find_overruled(staging / QUPATH / SLIDE_TABLE, files) if now.has_shapes else []
        if overruled:
            notes.append(
                f"This command learns from whole tiles only. To learn from the outlines, put each file of {QUPATH} "
                f"beside its slide, in place of any annotations there ({listed(overruled)}), and train on the slides."
            )
        elif now.has_shapes:
            data = folder / SLIDE_TABLE
            slides = now.pool.table.drop_duplicates("slide_key")
            slides = slides[slides["source"].isin(list(map(str, files)))].assign(label="", x=-1)
            listing = pd.concat([table[table["slide_key"] == ""], slides])
            write_csv(staging / QUPATH / SLIDE_TABLE, make_label_table(listing, data, now.pool))
    words: list[object] = ["train", data, "-o", MODEL, *session.launch.flags]
    for key, value in session.trainer.plan(now)[1].items() if len(now.used) > 1 else ():
        if _FLAGS.get(key) not in words:
            words += [_FLAGS[key], value] if key in _FLAGS else ["--set", f"{key}={value}"]
    if session.given:
        notes.append("This command learns from these labels alone. To keep what the given model knows, save the model.")
    return Written([path, folder] if files else [path], spell_command(session, words), notes)


def _write_slides(session: Session, now: Snapshot, folder: Path) -> dict[Path, Path]:
    """Write each labelled slide's outlines, and return their files by the slides' paths."""
    files: dict[Path, Path] = {}
    for drawing in list_labelled_slides(now):
        slide = drawing.canvas.slide
        home = folder
        if session.slide_names[session.slides.index(slide)] != slide.name:  # namesakes keep their names
            parents = [other.path.parent.name.casefold() for other in session.slides if other.name == slide.name]
            home /= slide.path.parent.name if parents.count(slide.path.parent.name.casefold()) == 1 else slide.key[:8]
        files[slide.path] = home / fit_name(slide.name, ".geojson")
        write_outlines(files[slide.path], now, drawing)
    return files


def _find_overruled(table: Path, files: dict[Path, Path]) -> list[str]:
    """The names of the slides for which `train`, given a table of slides there, would not read these files."""
    matched = match_annotations(table, list(files)).matched
    return [slide.name for slide, file in files.items() if matched.get(slide) != file]
