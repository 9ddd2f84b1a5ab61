"""What a user leaves with: a model, a label table, annotations for QuPath, and the commands that take them."""

import os
import shlex
import subprocess
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import NOT_ESTIMATED
from fewpatch.model.model import Model, private_file
from fewpatch.model.token_head import TokenHead
from fewpatch.patches.patchset import UNLABELLED
from fewpatch.patches.sources.annotation_files import match_annotations
from fewpatch.patches.sources.pcam import find_pcam
from fewpatch.patches.tables.writing import make_label_table
from fewpatch.slides.readers.formats import is_slide
from fewpatch.storage.files import fit_name, write_csv
from fewpatch.storage.outputs import replacing
from fewpatch.viewer.labels.snapshot import Snapshot
from fewpatch.viewer.labels.training_data import list_labelled_slides, list_labels, write_outlines
from fewpatch.viewer.learning.given_model import GivenModel
from fewpatch.viewer.learning.trainer import TOO_FEW_CLASSES
from fewpatch.viewer.session import MODEL, QUPATH, TABLE, Session

SAVE_WAIT_S = 120
SLIDE_TABLE = "slides.csv"
CHOSEN_WHILE_LABELLING = "The patches were chosen while labelling, so they are not a fair sample."

_FLAGS = {"patch_size": "--patch-size", "mpp": "--at-mpp"}
_writing = threading.Lock()


@dataclass(frozen=True)
class Written:
    """The files and folders that were written, the `command` to give them to, and `notes` for the user."""

    paths: list[Path]
    command: str
    notes: list[str]


def save_model(session: Session) -> Written:
    """Write the model that `train` would make or, with a given model, that model as the labels have corrected it."""
    notes = []
    if session.given:
        model = _correct_model(session, session.given)
        notes.append(f"It is the given model, corrected by your labels. {NOT_ESTIMATED}")
        if session.given.model.slide_head:
            notes.append("It makes no calls on whole slides, since those were fitted to the uncorrected tiles.")
    else:
        model = session.trainer.finish().model
        estimate = model.provenance["estimate"]
        if estimate and CHOSEN_WHILE_LABELLING not in estimate["caveat"]:
            estimate["caveat"] = f"{estimate['caveat']} {CHOSEN_WHILE_LABELLING}".strip()
    with _writing, replacing(session.project, [private_file(Path(MODEL)).name, MODEL]) as staging:
        model.save(staging / MODEL)
    if model.mpp is None:
        notes.append("The patches' µm/px is unknown, so it cannot map slides. For that, start `view` again with --mpp.")
    path, options = session.project / MODEL, session.launch.options
    data = Path(session.pool.name).absolute()
    words = ["predict", path, data if data.exists() else "DATA", "-o", "predictions"]
    words += ["--mpp", options.fallback_mpp] if options.fallback_mpp else []
    return Written([path], _spell_command(session, words), notes)


def _correct_model(session: Session, given: GivenModel) -> Model:
    now, embedder, old = session.history.now, session.embedder, given.model
    waiting = not embedder.wait_for(now.training, SAVE_WAIT_S) and embedder.running
    if now.used and old.token_head:
        waiting |= session.fine_maps.fetch("saving", session.token_learner.list_missing(now), SAVE_WAIT_S) > 0
    if waiting:
        raise InputError("Some labelled patches are not embedded yet. Try again in a moment.")
    lineup, fit = given.line_up(now), session.learner.fit(now)
    if lineup is None:
        raise InputError(TOO_FEW_CLASSES)
    token_head = None
    if old.token_head:
        tokens = session.token_learner.fit(now)
        assert tokens
        token_head = TokenHead(torch.from_numpy(tokens.weight), torch.from_numpy(tokens.bias))
    patches = now.patches(np.flatnonzero(now.targets != UNLABELLED))
    leakage = old.leakage.including(patches, "labelled")
    if fit and embedder.sample:
        leakage = leakage.including(embedder.sample.patches, "unlabelled")
    corrections = Counter(old.provenance.get("corrections", {})) + Counter(patches.table["label"])
    provenance = old.provenance | {"estimate": None, "corrections": dict(corrections)}
    colours = {now.classes.names[target]: now.colours[target] for target in lineup.targets}
    head = given.build_head(lineup, fit.linear if fit else None)
    return Model(old.encoder, head, token_head, colours, (old.size_px, old.mpp), old.ood, leakage, provenance)


def export_labels(session: Session, now: Snapshot) -> Written:
    """Write every label, the data's own included: a table of patches, and for slides a folder of outlines."""
    table, path, folder = list_labels(now), session.project / TABLE, session.project / QUPATH
    if not now.used:
        raise InputError("Nothing is labelled yet. Label some patches first.")
    if find_pcam(Path(now.pool.table["source"].iat[0])):
        raise InputError("A table cannot name patches inside PCam's files. Save the model instead.")
    rows, data, notes = make_label_table(table, path, now.pool), path, []
    with _writing, replacing(session.project, [QUPATH, TABLE]) as staging:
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
    return Written([path, folder] if files else [path], _spell_command(session, words), notes)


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
    return [slide.name for slide, file in files.items() if matched.get(slide) != file or not is_slide(slide)]


def _spell_command(session: Session, words: list[object]) -> str:
    features = session.launch.options.features
    texts = ["fewpatch", *map(str, words), *(["--features", str(Path(features).absolute())] if features else [])]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)
